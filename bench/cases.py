"""Random inputs for each operation and its comparison with the reference, for `doctor`, benchmarks and tests."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from .. import kernels
from ..kernels.runtime import ceil_div

# The largest error ratio that rounding explains. Triton's interpreter truncates to bfloat16 where a GPU rounds.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 2e-2}
EXACT_IOU = 0.3125  # Exact in binary, as the boxes of `scored_boxes` are, so that rounding decides nothing.
Shape = tuple[int, int, int, int]


@dataclass(frozen=True)
class Case:
    """An operation with its inputs. Those that have a gradient require one."""

    operation: Callable[..., Tensor | tuple[Tensor, ...]]
    inputs: list[Tensor]

    def __call__(self) -> tuple[Tensor, ...]:
        outputs = self.operation(*self.inputs)
        return outputs if isinstance(outputs, tuple) else (outputs,)

    def with_gradients(self, upstream: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """The outputs, followed by the inputs' gradients."""
        outputs = self()
        return *outputs, *torch.autograd.grad(outputs, [x for x in self.inputs if x.requires_grad], upstream)


def _random(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.randn(shape, device=device).to(dtype, memory_format=torch.channels_last).requires_grad_()


def dct_pool(shape: Shape, dtype: torch.dtype, device: torch.device, stride: int = 8) -> Case:
    gamma = torch.tensor(0.43, device=device, requires_grad=True)
    return Case(partial(kernels.dct_pool, stride=stride), [_random(shape, dtype, device).detach(), gamma])


def window_attention(shape: Shape, dtype: torch.dtype, device: torch.device, window: int = 4) -> Case:
    windows = (*shape[:2], ceil_div(shape[2], window), ceil_div(shape[3], window))
    maps = [_random(size, dtype, device) for size in (windows, windows, shape, shape)]
    affine = [torch.randn(shape[1], device=device, requires_grad=True) for _ in range(2)]
    return Case(partial(kernels.window_attention, window=window), maps + affine)


def haar_split(shape: Shape, dtype: torch.dtype, device: torch.device) -> Case:
    return Case(kernels.haar_split, [_random(shape, dtype, device) for _ in range(2)])


def haar_merge(shape: Shape, dtype: torch.dtype, device: torch.device) -> Case:
    band = (*shape[:2], ceil_div(shape[2], 2), ceil_div(shape[3], 2))
    return Case(kernels.haar_merge, [_random(size, dtype, device) for size in (shape, band, band)])


def group_norm_relu(shape: Shape, dtype: torch.dtype, device: torch.device, groups: int | None = None) -> Case:
    affine = [torch.randn(shape[1], device=device, requires_grad=True) for _ in range(2)]
    operation = partial(kernels.group_norm_relu, groups=groups or max(shape[1] // 8, 1))
    return Case(operation, [_random(shape, dtype, device), *affine])


CASES: tuple[Callable[[Shape, torch.dtype, torch.device], Case], ...] = (
    dct_pool,
    window_attention,
    haar_split,
    haar_merge,
    group_norm_relu,
)


def scored_boxes(batch: int, levels: Sequence[int], classes: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Scores from 0 to 1 with many ties, and boxes that crowd a frame. Some boxes are empty."""
    cells = sum(levels)
    scores = torch.randint(1025, (batch, cells, classes), device=device) / 1024
    corners = torch.randint(int(4 * cells**0.5), (batch, cells, 2), device=device) / 2
    return scores, torch.cat([corners, corners + torch.randint_like(corners, 40) / 2], -1)


def same_detections(actual: kernels.Kept, expected: kernels.Kept) -> bool:
    return all(a.equal(b) for a, b in zip(actual.frames(), expected.frames(), strict=True))


def error_ratio(actual: Tensor, expected: Tensor) -> float:
    """The norm of the difference over the norm of `expected`; infinite for a NaN or another shape."""
    if actual.shape != expected.shape:
        return torch.inf
    actual, expected = actual.detach().double(), expected.detach().double()
    ratio = (actual - expected).norm() / expected.norm().clamp_min(1e-30)
    return ratio.nan_to_num(torch.inf, torch.inf).item()


def kernel_error(case: Case) -> float:
    """The kernel's worst error ratio against the float64 reference, over outputs and gradients."""
    with kernels.backend("triton"), torch.no_grad():
        inferred = case()
    # Not centred on zero, so that a scalar's gradient does not cancel to rounding noise.
    upstream = [torch.randn_like(x) + 1 for x in inferred]
    with kernels.backend("triton"):
        actual = case.with_gradients(upstream)
    oracle = Case(case.operation, [x.detach().double().requires_grad_(x.requires_grad) for x in case.inputs])
    with kernels.backend("reference"):
        expected = oracle.with_gradients([x.double() for x in upstream])
    return max(*map(error_ratio, actual, expected), *map(error_ratio, inferred, expected))
