"""Each operation, forward and backward, against its eager and compiled references."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from .. import kernels
from ..infer.engine import SCORING
from ..kernels.runtime import ceil_div, use_kernel
from ..model.config import ModelConfig
from . import cases
from .cases import TOLERANCE, Case, error_ratio
from .inputs import CANDIDATES
from .timing import WARM_UP, Plan, Row, Variant, device_time, interleaved, require_agreement

Calls = dict[Variant, Callable[[], Any]]


def kernel_rows(config: ModelConfig, batches: Sequence[int], plan: Plan) -> Iterator[Row]:
    """At the shapes of `config`'s input and levels. The model gives the DCT float32 images."""
    width, height = config.size
    levels = [(config.channels, ceil_div(height, stride), ceil_div(width, stride)) for stride in config.strides]
    plan = replace(plan, seconds=plan.seconds / 25)
    for batch in batches:
        yield from _nms_rows(batch, [rows * columns for _, rows, columns in levels], config, plan)
        for level, shape in enumerate(levels[: plan.levels]):
            for make in cases.CASES[level > 0 :]:
                size, dtype = (
                    ((3, height, width), torch.float32) if make is cases.dct_pool else (shape, plan.ours.dtype)
                )
                case = make((batch, *size), dtype, plan.device)
                facts = {"batch": batch, "shape": list(size), "dtype": str(dtype).removeprefix("torch.")}
                for backward in (False, True):
                    name = make.__name__ + "+backward" * backward
                    yield from ({"name": name, **facts, **row} for row in _compare(name, case, backward, plan))


def _nms_rows(batch: int, levels: list[int], config: ModelConfig, plan: Plan) -> Iterator[Row]:
    """No compiler takes the reference, whose shapes depend on the scores."""
    scores, boxes = cases.scored_boxes(batch, levels, len(config.classes), plan.device)
    threshold = scores.new_tensor(max(1 - CANDIDATES / scores[0].numel(), 0.5))

    def run(backend: kernels.Backend) -> kernels.Kept:
        with kernels.backend(backend):
            return kernels.nms(scores, boxes, threshold, levels, cases.EXACT_IOU, SCORING.per_level, SCORING.per_frame)

    calls = _wanted({"eager": partial(run, "reference"), "ours": partial(run, plan.ours.backend)}, scores, plan)
    for variant, call in calls.items():
        require_agreement("nms", variant, not cases.same_detections(call(), run("reference")), 0)
    facts = {"name": "nms", "batch": batch, "shape": list(scores.shape[1:]), "dtype": "float32"}
    yield from (facts | row for row in _time(calls, None, plan) if row["variant"] != "compiled")


def _compare(name: str, case: Case, backward: bool, plan: Plan) -> Iterator[Row]:
    torch.compiler.reset()
    with kernels.backend("reference"), torch.no_grad():
        upstream = [torch.randn_like(x) + 1 for x in case()]

    def run(case: Case, backend: kernels.Backend) -> tuple[torch.Tensor, ...]:
        with kernels.backend(backend), torch.set_grad_enabled(backward):
            return case.with_gradients(upstream) if backward else case()

    # Without CUDA graphs, whose copies of the inputs would count against the compiler.
    mode = plan.best_mode.replace("max-autotune", "max-autotune-no-cudagraphs")
    compiled = Case(torch.compile(case.operation, mode=mode, fullgraph=True, dynamic=False), case.inputs)
    variants: Calls = {
        "eager": partial(run, case, "reference"),
        "compiled": partial(run, compiled, "reference"),
        "ours": partial(run, case, plan.ours.backend),
    }
    calls, expected = _wanted(variants, case.inputs[0], plan), variants["eager"]()
    for variant, call in calls.items():
        require_agreement(name, variant, max(map(error_ratio, call(), expected)), TOLERANCE[case.inputs[0].dtype])
    # The least that must move: each input read once and each output written once.
    return _time(calls, sum(x.nbytes for x in (*case.inputs, *expected, *(upstream if backward else ()))), plan)


def _wanted(calls: Calls, sample: torch.Tensor, plan: Plan) -> Calls:
    with kernels.backend(plan.ours.backend):
        return {v: call for v, call in calls.items() if v in plan.variants and (v != "ours" or use_kernel(sample))}


def _time(calls: Calls, moved: int | None, plan: Plan) -> Iterator[Row]:
    on_gpu = plan.device.type == "cuda"
    # The interpreter's time is no speed.
    timed: dict[str, Callable[[], Any]] = {v: call for v, call in calls.items() if on_gpu or v != "ours"}
    for call in [*timed.values()] * (WARM_UP if on_gpu else 0):
        call()
    source = torch.randint(256, (2**27,), dtype=torch.uint8, device=plan.device)
    times = interleaved({**timed, "copy": partial(source.clone().copy_, source)}, plan, device_time)
    bandwidth = 2 * source.nbytes / times["copy"]["median_ms"]
    for variant in plan.variants:
        if row := times.get(variant):
            yield {"variant": variant, **row, "bandwidth_share": moved and moved / row["median_ms"] / bandwidth}
        else:
            yield {"variant": variant, "median_ms": None, "p95_ms": None}
