"""Timing variants side by side."""

import json
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
import torch

from ..model.speed import Speed

Variant = Literal["eager", "compiled", "ours", "uncompiled"]
Row = dict[str, Any]
MIN_ROUNDS, MAX_ROUNDS = 5, 500
WARM_UP = 3  # CUDA graphs run once eagerly and are recorded on the second call.


@dataclass(frozen=True)
class Plan:
    ours: Speed
    variants: Sequence[Variant] = get_args(Variant)
    seconds: float = 5.0
    best_mode: str = "max-autotune"  # How `compiled` is compiled.
    levels: int | None = None  # How many pyramid levels a kernel is timed at, if not all.
    alone: Callable[[], AbstractContextManager[Any]] = nullcontext  # Holds off other work while timing.

    @property
    def device(self) -> torch.device:
        return self.ours.device

    def speed(self, variant: Variant) -> Speed:
        if variant == "eager":
            return Speed(self.device, backend="reference", channels_last=False)
        if variant == "compiled":
            return replace(self.ours, backend="reference", compile_mode=self.best_mode, replay=False)
        return replace(self.ours, compile_mode=None) if variant == "uncompiled" else self.ours


class Disagreement(RuntimeError):
    """A variant computes something else, so its time would mean nothing."""


def require_agreement(name: str, variant: str, error: float, tolerance: float) -> None:
    if not error <= tolerance:
        raise Disagreement(f"{name}: {variant} differs from the reference by {error:.3g}, over {tolerance:.3g}")


def wall_time(call: Callable[[], Any], device: torch.device) -> float:
    """Milliseconds until the device has finished."""
    wait = torch.get_device_module(device).synchronize
    wait(device)
    start = time.perf_counter()
    call()
    wait(device)
    return 1000 * (time.perf_counter() - start)


def device_time(call: Callable[[], Any], device: torch.device) -> float:
    """Milliseconds on a GPU's own clock, from a cold cache. On a CPU, the wall time."""
    if device.type != "cuda":
        return wall_time(call, device)
    with torch.cuda.device(device):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        # Evicts L2, and keeps the GPU busy for a millisecond or more while the host queues `call`.
        scratch = torch.empty(2**26, dtype=torch.int32, device=device)
        for _ in range(16):
            scratch.zero_()
        start.record()
        call()
        end.record()
        end.synchronize()
        return start.elapsed_time(end)


def interleaved[K](
    calls: Mapping[K, Callable[[], Any]],
    plan: Plan,
    clock: Callable[[Callable[[], Any], torch.device], float] = wall_time,
) -> dict[K, Row]:
    """Time warm calls in turn, so that drift in the machine touches all alike."""
    times: dict[K, list[float]] = {name: [] for name in calls}
    with plan.alone(), torch.compiler.set_stance("fail_on_recompile"):
        end = time.perf_counter() + plan.seconds * len(calls)
        for done in range(MAX_ROUNDS):
            if done >= MIN_ROUNDS and time.perf_counter() > end:
                break
            for name, call in calls.items():
                times[name].append(clock(call, plan.device))
    return {
        name: {"median_ms": float(np.median(x)), "p95_ms": float(np.percentile(x, 95)), "rounds": len(x)}
        for name, x in times.items()
    }


def warm_up(call: Callable[[], Any], model: torch.nn.Module, device: torch.device) -> Row:
    """Make `call` warm. Returns the time to its first result, and the peak of its tensors with the weights."""
    weights = sum(x.nbytes for x in model.state_dict().values())
    if on_gpu := device.type == "cuda":
        torch.cuda.empty_cache()  # What the variants before have cached, other processes may need.
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
    first = wall_time(call, device)
    for _ in range(WARM_UP - 1):
        call()
    peak = torch.cuda.max_memory_allocated(device) - before if on_gpu else _cpu_peak(call)
    return {"first_result_s": first / 1000, "peak_mb": (weights + peak) / 2**20}


def _cpu_peak(call: Callable[[], Any]) -> int:
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profiler:
        call()
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(f"{folder}/trace.json")
        events = json.loads(Path(folder, "trace.json").read_bytes())["traceEvents"]
    changes = sorted((event["ts"], event["args"]["Bytes"]) for event in events if event.get("name") == "[memory]")
    return int(np.cumsum([0, *(change for _, change in changes)]).max())
