"""Each operation, forward and backward, against its eager and compiled references."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from .. import kernels
from ..kernels.runtime import ceil_div, use_kernel
from ..model.config import ModelConfig
from . import cases
from .cases import TOLERANCE, Case, error_ratio
from .timing import WARM_UP, Plan, Row, Variant, device_time, interleaved, require_agreement


def kernel_rows(config: ModelConfig, batches: Sequence[int], plan: Plan) -> Iterator[Row]:
    """At the shapes of `config`'s input and finest level. The model gives the DCT float32 images."""
    width, height = config.size
    level = (config.channels, ceil_div(height, config.strides[0]), ceil_div(width, config.strides[0]))
    for make in cases.CASES:
        shape, dtype = ((3, height, width), torch.float32) if make is cases.dct_pool else (level, plan.ours.dtype)
        for batch in batches:
            case = make((batch, *shape), dtype, plan.device)
            for backward in (False, True):
                facts = {"batch": batch, "shape": list(shape), "dtype": str(dtype).removeprefix("torch.")}
                name = make.__name__ + "+backward" * backward
                yield from ({"name": name, **facts, **row} for row in _compare(name, case, backward, plan))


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
    variants: dict[Variant, Callable[[], Any]] = {
        "eager": partial(run, case, "reference"),
        "compiled": partial(run, compiled, "reference"),
        "ours": partial(run, case, plan.ours.backend),
    }
    with kernels.backend(plan.ours.backend):
        has_kernel = use_kernel(case.inputs[0])
    calls: dict[str, Callable[[], Any]] = {v: variants[v] for v in plan.variants if v != "ours" or has_kernel}
    expected = variants["eager"]()
    for variant, call in calls.items():
        require_agreement(name, variant, max(map(error_ratio, call(), expected)), TOLERANCE[case.inputs[0].dtype])
        for _ in range(WARM_UP if plan.device.type == "cuda" else 0):
            call()
    if plan.device.type != "cuda":
        calls.pop("ours", None)  # The interpreter's time is no speed.

    # The least that must move: each input read once and each output written once.
    moved = sum(x.nbytes for x in (*case.inputs, *expected, *(upstream if backward else ())))
    source = torch.randint(256, (2**27,), dtype=torch.uint8, device=plan.device)
    copy = partial(source.clone().copy_, source)
    times = interleaved({**calls, "copy": copy}, replace(plan, seconds=plan.seconds / 25), device_time)
    bandwidth = 2 * source.nbytes / times["copy"]["median_ms"]
    for variant in plan.variants:
        if row := times.get(variant):
            yield {"variant": variant, **row, "bandwidth_share": moved / row["median_ms"] / bandwidth}
        else:
            yield {"variant": variant, "median_ms": None, "p95_ms": None}
