"""What all operations share: the choice between reference and kernel, launching, and strided access."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any, Literal

import torch
from torch import Tensor

HAS_TRITON = find_spec("triton") is not None

if HAS_TRITON:
    import triton.language as tl
    from triton import jit
else:
    tl = None

    def jit(function: Callable[..., Any]) -> Callable[..., Any]:
        return function


# For `maxnreg`. Given no limit, ptxas picks a lower one of its own and spills a few registers to meet it.
MAX_REGISTERS = 255

Backend = Literal["auto", "reference", "triton"]
_backend: Backend = "auto"


@contextmanager
def backend(choice: Backend) -> Iterator[None]:
    """Choose how operations run, for the whole process, until the block ends.

    `auto` uses the kernels on CUDA tensors. `triton` uses them on any tensor, which on a CPU needs
    `TRITON_INTERPRET=1` to be set before Triton is imported.
    """
    global _backend
    if choice == "triton" and not HAS_TRITON:
        raise RuntimeError("the triton backend needs Triton, which is not installed")
    previous, _backend = _backend, choice
    try:
        yield
    finally:
        _backend = previous


def use_kernel(x: Tensor) -> bool:
    if _backend == "auto":
        return HAS_TRITON and x.is_cuda and x.dtype != torch.float64
    return _backend == "triton"


def widen(x: Tensor) -> Tensor:
    """References compute in float32, as the kernels do, or in float64 when they serve as oracles."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def ceil_div(size: int, step: int) -> int:
    return (size + step - 1) // step


def next_power_of_2(size: int) -> int:
    return 1 << (size - 1).bit_length()


def new_map(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """An unfilled channels-last map, of the shape of `like` unless one is given."""
    return torch.empty(
        shape or like.shape, dtype=dtype or like.dtype, device=like.device, memory_format=torch.channels_last
    )


def launch(kernel: Any, programs: int, *arguments: Any, **constants: Any) -> None:
    """Run `kernel` on a flat grid. A 4-D tensor arrives as (pointer, four strides), so none is copied."""
    if programs:
        packed = [_with_strides(a) if isinstance(a, Tensor) and a.ndim == 4 else a for a in arguments]
        with torch.cuda.device_of(arguments[0]):
            kernel[(programs,)](*packed, **constants, enable_fp_fusion=True)


def _with_strides(x: Tensor) -> tuple[Any, ...]:
    reach = sum((size - 1) * stride for size, stride in zip(x.shape[1:], x.stride()[1:], strict=True))
    if reach >= 2**31:
        raise ValueError(f"one image of a {tuple(x.shape)} map spans 2^31 elements or more")
    return (x, *x.stride())


@jit
def address(view: tl.tuple, n: tl.tensor, c: tl.tensor, y: tl.tensor, x: tl.tensor) -> tl.tensor:
    # Only the batch offset can pass 2^31: `launch` has checked the rest.
    return view[0] + n.to(tl.int64) * view[1] + (c * view[2] + y * view[3] + x * view[4])


@jit
def read(view: tl.tuple, n: tl.tensor, c: tl.tensor, y: tl.tensor, x: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(address(view, n, c, y, x), mask=mask, other=0.0).to(tl.float32)


@jit
def write(
    view: tl.tuple, n: tl.tensor, c: tl.tensor, y: tl.tensor, x: tl.tensor, mask: tl.tensor, value: tl.tensor
) -> None:
    tl.store(address(view, n, c, y, x), value, mask=mask)
