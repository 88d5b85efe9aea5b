"""Where a model's inference or training step spends its time."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.autograd import DeviceType
from torch.profiler import record_function

from ..data.errors import InputError
from ..data.files import refuse_to_overwrite, write_json
from ..infer.engine import SCORING, Engine
from ..infer.fast import FastEngine
from ..infer.terminal import say, show_table
from ..model.config import ModelConfig
from ..model.detector import Detector
from ..model.speed import Speed
from .cost import PARTS, parts
from .inputs import random_frames, random_model, scene_batches
from .records import environment
from .timing import WARM_UP, wall_time
from .training import still_trainer

TRACE, SUMMARY = "trace.json", "profile.json"
CALLS, LISTED = 3, 20


def name_ranges(model: nn.Module) -> None:
    ranges = ExitStack()
    for name, part in parts(model):

        def enter(*_: Any, name: str = name) -> None:
            ranges.enter_context(record_function(name))

        part.register_forward_pre_hook(enter)
        part.register_forward_hook(lambda *_: ranges.close())


def profile(config: ModelConfig, speed: Speed, batch: int, out: Path, training: bool = False) -> dict[str, Any]:
    if batch < 1:
        raise InputError("--batch must be 1 or more")
    refuse_to_overwrite(out, (TRACE, SUMMARY))
    out.mkdir(parents=True, exist_ok=True)
    model = random_model(config)
    if not speed.compile_mode:
        name_ranges(model)
        speed = replace(speed, replay=False)
    call = _step(model, speed, batch) if training else _search(model, speed, batch)
    for _ in range(WARM_UP):
        call()
    with torch.profiler.profile(record_shapes=True, acc_events=True) as profiler:
        for _ in range(CALLS):
            wall_time(call, speed.device)
    profiler.export_chrome_trace(str(out / TRACE))

    on_gpu = speed.device.type == "cuda"
    names = {part.__name__ for part in PARTS}
    modules, operations = [], []
    for event in profiler.key_averages():
        # On a GPU, modules are charged their kernels' time, and the operations listed are the kernels.
        if event.key in names:
            if event.device_type == DeviceType.CPU:
                modules.append(_row(event, event.device_time_total if on_gpu else event.cpu_time_total))
        elif event.device_type == (DeviceType.CUDA if on_gpu else DeviceType.CPU):
            operations.append(_row(event, event.self_device_time_total if on_gpu else event.self_cpu_time_total))
    total = sum(row["ms"] for row in operations) or 1
    tables = {"modules": modules, "operations": operations}
    for title, rows in tables.items():
        rows[:] = sorted(rows, key=lambda row: -row["ms"])[:LISTED]
        lines = ([x["name"][:70], f"{x['calls']:g}", f"{x['ms']:.3f}", f"{x['ms'] / total:.1%}"] for x in rows)
        if rows:
            show_table(f"The costliest {title}, per batch of {batch}", ["name", "calls", "ms", "share"], lines)
    summary = {"environment": environment(speed.device), "batch": batch, **tables}
    write_json(out / SUMMARY, summary)
    say(f"Open {out / TRACE} in ui.perfetto.dev or chrome://tracing")
    return summary


def _search(model: Detector, speed: Speed, batch: int) -> Callable[[], Any]:
    engine = FastEngine(model, speed, compile=True) if speed.compile_mode else Engine(model, speed)
    return partial(engine.search, random_frames(model.config, batch, speed.device), SCORING)


def _step(model: Detector, speed: Speed, batch: int) -> Callable[[], Any]:
    return partial(still_trainer(model, speed).step, *scene_batches(model.config, batch, 1, speed.device)[0])


def _row(event: Any, microseconds: float) -> dict[str, Any]:
    return {"name": event.key, "calls": event.count / CALLS, "ms": microseconds / 1000 / CALLS}
