"""Devices, precision and compilation: all that makes a model fast is applied from here."""

from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
import torch._functorch.config
from torch import Tensor, nn

from .. import kernels
from ..data.errors import InputError
from .config import Precision

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Speed:
    device: torch.device
    dtype: torch.dtype = torch.float32
    backend: kernels.Backend = "auto"
    channels_last: bool = True
    compile_mode: str | None = None  # A mode of torch.compile, or None to run eagerly.
    compiler: str = "inductor"
    replay: bool = False  # Whether a training step is recorded, optimiser and all, as one CUDA graph.


def choose_speed(device: str = "auto", precision: Precision = "auto", compile: bool | None = None) -> Speed:
    """The defaults: a GPU if there is one, bfloat16 where it is native, and compilation on a GPU."""
    place = choose_device(device)
    on_gpu = place.type == "cuda"
    if precision == "auto":
        if on_gpu:
            precision = "bf16" if torch.cuda.get_device_capability(place) >= (8, 0) else "fp16"
        else:
            precision = "bf16" if torch.cpu.get_capabilities().get("avx512_bf16") else "fp32"
    if precision not in DTYPES:
        raise InputError(f"there is no precision '{precision}': choose from auto, {', '.join(DTYPES)}")
    if compile is None:
        compile = on_gpu and kernels.HAS_TRITON
    return Speed(place, DTYPES[precision], compile_mode="default" if compile else None, replay=on_gpu)


def choose_device(name: str = "auto") -> torch.device:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    known = ["auto", "cpu", *["cuda"] * (gpus > 0), *(f"cuda:{index}" for index in range(gpus))]
    if name not in known:
        raise InputError(f"there is no device '{name}' here: choose from {', '.join(known)}")
    return torch.device(("cuda" if gpus else "cpu") if name == "auto" else name)


def widen_depthwise(model: nn.Module) -> None:
    """Learn large and strided depthwise convolutions in float32. oneDNN has no fast bfloat16 gradient for them."""
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d) and layer.groups > 1 and (layer.kernel_size[0] > 3 or layer.stride[0] > 1):
            layer.forward = MethodType(_learning_in_float32, layer)  # type: ignore[method-assign]


def _learning_in_float32(layer: nn.Conv2d, x: Tensor) -> Tensor:
    if not (layer.training and x.dtype == torch.bfloat16):
        return type(layer).forward(layer, x)
    with torch.autocast("cpu", enabled=False):
        return type(layer).forward(layer, x.float()).to(x.dtype)


def accelerate(model: nn.Module, run: Callable[..., Any], speed: Speed) -> Callable[..., Any]:
    """Move `model`, and return `run`, which calls it, under the precision, kernels and compiler of `speed`.

    Under CUDA graphs, what a call returns is valid only until the next call.
    """
    layout = torch.channels_last if speed.channels_last else torch.contiguous_format
    model.to(speed.device, memory_format=layout)  # type: ignore[call-overload]
    half = speed.dtype != torch.float32
    if speed.compile_mode:
        run = torch.compile(run, backend=speed.compiler, mode=speed.compile_mode, dynamic=False)

    def call(*arguments: Any) -> Any:
        if speed.compile_mode:
            torch.compiler.cudagraph_mark_step_begin()
        with (
            kernels.backend(speed.backend),
            torch.autocast(speed.device.type, speed.dtype if half else None, half),
            # Backward passes run outside autocast, and the compiler assumes the opposite unless told.
            torch._functorch.config.patch(backward_pass_autocast="off"),
        ):
            return run(*arguments)

    return call
