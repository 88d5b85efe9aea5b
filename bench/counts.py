"""Counts of a GPU's launches and bytes for one frame, made on a CPU from Inductor's schedule for Triton."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch._inductor.config
from torch import Tensor
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import TorchDispatchMode

from ..data.errors import InputError
from ..infer.engine import Engine
from ..infer.fast import traced
from ..kernels import HAS_TRITON
from ..model.config import ModelConfig
from ..model.speed import Speed
from .cost import cost
from .inputs import random_frames, random_model
from .timing import Row

CPU = torch.device("cpu")
TWO_LAUNCHES = ("rgbtdet.dct_pool", "rgbtdet.group_norm_relu")


class Scheduled(Exception):
    """Stops the compiler before it generates code."""


class WithoutKernels(TorchDispatchMode):
    """Our operations give zeros of the right shapes, which is all that a count needs."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.namespace != "rgbtdet":
            return function(*args, **(kwargs or {}))
        shapes = function(*map_aggregate(args, lambda x: x.to("meta") if isinstance(x, Tensor) else x))
        return map_aggregate(shapes, lambda x: torch.zeros_like(x, device=CPU))  # type: ignore[arg-type]


def count_rows(name: str, config: ModelConfig) -> Iterator[Row]:
    """From frames to scored boxes, in bfloat16. Each launch counts what it reads and writes once."""
    if not HAS_TRITON:
        raise InputError("counting needs Triton, which is not installed")
    model, frames = random_model(config), random_frames(config, 1, CPU)
    facts = {"name": f"counts/{name}", "batch": 1, "median_ms": None, "p95_ms": None, "gflops": cost(config)["gflops"]}
    compiled = Engine(model, Speed(CPU, torch.bfloat16, "reference", compile_mode="default"))
    yield {**facts, "variant": "compiled", **_schedule(compiled.dense, [frames], freezing=True)}

    engine = Engine(model, Speed(CPU, torch.bfloat16, "triton"))
    with WithoutKernels():
        program = traced(engine, frames, for_gpu=True)
    values = program.constants | dict(zip(program.inputs, frames.tensors, strict=True))
    total: Counter[str] = Counter()
    paths: list[int] = []
    for chain in program.chains:
        inputs = [values[x] for x in chain.inputs]
        own = _schedule(torch.compile(chain.run.forward, fullgraph=True, dynamic=False), inputs, freezing=False)
        total.update(own)
        paths.append(own["launches"] + max((paths[earlier] for earlier in chain.waits), default=0))
        with WithoutKernels():
            values.update(zip(chain.outputs, chain.run(*inputs), strict=True))
    yield {**facts, "variant": "ours", **total, "longest_path": max(paths)}


def _schedule(call: Callable[..., Any], inputs: Sequence[Any], freezing: bool) -> Counter[str]:
    counts: Counter[str] = Counter()

    def note(nodes: list[Any]) -> list[Any]:
        for node in nodes:
            kind = type(node.node).__name__
            if kind not in ("MultiOutput", "ConcatKernel"):
                counts["launches"] += 1 + str(getattr(node.node, "op_overload", "")).startswith(TWO_LAUNCHES)
            counts["bytes"] += node.get_read_write_buffers_sizes()
        raise Scheduled

    options = {"cpu_backend": "triton", "cpp.weight_prepack": False, "_post_fusion_custom_pass": note}
    with torch._inductor.config.patch(options | {"freezing": freezing}), torch.no_grad():
        try:
            call(*inputs)
        except torch._inductor.exc.InductorError as error:
            if not isinstance(error.inner_exception, Scheduled):
                raise
    return counts
