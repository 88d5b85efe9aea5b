"""Block-DCT high-pass filtering with its max-pool (QA²FDet Eq. 1-4).

Transform, mask and inverse are together one 64x64 matrix on a block's pixels. One small program builds that
matrix and its derivative in gamma; the image then takes a single pass that writes only the pooled map. The
derivative at each maximum is pooled along with it, so the backward pass never reads the image.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from .runtime import MAX_REGISTERS, ceil_div, jit, launch, new_map, read, tl, use_kernel, widen, write

BLOCK = 8
BLOCKS_PER_PROGRAM = 64


def dct_pool(image: Tensor, gamma: Tensor, stride: int, sharpness: float = 1.0) -> Tensor:
    """The maximum of the filtered image (B, C, H, W) over each `stride` x `stride` cell.

    `gamma` is a scalar tensor and `stride` is 2, 4 or a multiple of 8. Partial blocks are filled with zeros,
    and the filling takes no part in the maximum.
    """
    if stride not in (2, 4) and (stride <= 0 or stride % BLOCK):
        raise ValueError(f"stride must be 2, 4 or a multiple of {BLOCK}, not {stride}")
    # The kernel has no gradient for the image, which only tools such as saliency maps ask for.
    if not use_kernel(image) or (image.requires_grad and torch.is_grad_enabled()):
        return dct_pool_reference(image, gamma, stride, sharpness)
    with_slope = gamma.requires_grad and torch.is_grad_enabled()
    pooled, _ = dct_pool_op(image, gamma, min(stride, BLOCK), sharpness, with_slope)
    if stride > BLOCK:
        pooled = F.max_pool2d(pooled, stride // BLOCK, ceil_mode=True)
    return pooled


def basis_and_radius(like: Tensor) -> tuple[Tensor, Tensor]:
    """The orthonormal DCT-II matrix, and each coefficient's frequency from 0 to 1 (Eq. 1)."""
    u = torch.arange(BLOCK, dtype=like.dtype, device=like.device)
    basis = F.normalize(torch.cos(math.pi / BLOCK * u[:, None] * (u + 0.5)), dim=1)
    return basis, (u[:, None] ** 2 + u**2).sqrt() / math.hypot(7, 7)


def dct_pool_reference(image: Tensor, gamma: Tensor, stride: int, sharpness: float = 1.0) -> Tensor:
    height, width = image.shape[-2:]
    x = F.pad(widen(image), (0, -width % BLOCK, 0, -height % BLOCK))
    with torch.autocast("cpu" if image.is_meta else image.device.type, enabled=False):
        basis, rho = basis_and_radius(x)
        mask = torch.sigmoid(sharpness * (rho - gamma))  # Eq. 2
        blocks = rearrange(x, "b c (h i) (w j) -> b c h w i j", i=BLOCK, j=BLOCK)
        blocks = basis.T @ (mask * (basis @ blocks @ basis.T)) @ basis  # Eq. 3
        detail = rearrange(blocks, "b c h w i j -> b c (h i) (w j)")[..., :height, :width]
        return F.max_pool2d(detail, stride, ceil_mode=True).to(image.dtype)  # Eq. 4


@jit
def _basis(frequency: tl.tensor, position: tl.tensor) -> tl.tensor:
    """An entry of the orthonormal 8-point DCT-II."""
    angle = (frequency * (2 * position + 1) % 32 - 16).to(tl.float32) * (3.141592653589793 / 16)
    # Taylor's series on [-pi, pi]: tl.cos brings a stack frame, for large angles that never occur here.
    cosine = 1.0
    for k in tl.static_range(10, 0, -1):
        cosine = 1 - cosine * angle * angle * (1 / (2 * k * (2 * k - 1)))
    return tl.where(frequency == 0, 0.3535533905932738, -0.5 * cosine)


@jit
def _pixel_by_cell(index: tl.tensor, STRIDE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Row and column of a block's pixel, in an order that keeps each pooling cell together."""
    cell, inner = index // (STRIDE * STRIDE), index % (STRIDE * STRIDE)
    return cell // (8 // STRIDE) * STRIDE + inner // STRIDE, cell % (8 // STRIDE) * STRIDE + inner % STRIDE


@jit
def dct_filter_kernel(gamma: tl.tensor, filters: tl.tensor, sharpness: tl.tensor, STRIDE: tl.constexpr) -> None:
    """Programs 0 to 3 each write 16 rows of the filter, and programs 4 to 7 those of its derivative."""
    row = tl.program_id(0) * 16 + tl.arange(0, 16)[:, None]
    index = tl.arange(0, 64)
    u, v = index // 8, index % 8
    rho = tl.sqrt((u * u + v * v).to(tl.float32) / 98)
    mask = tl.sigmoid(sharpness * (rho - tl.load(gamma).to(tl.float32)))
    gain = tl.where(row < 64, mask[None, :], (-sharpness * mask * (1 - mask))[None, :])
    y, x = _pixel_by_cell(index[None, :], STRIDE)
    forward = _basis(u[None, :], row % 64 // 8) * _basis(v[None, :], row % 8)
    inverse = _basis(u[:, None], y) * _basis(v[:, None], x)
    tl.store(filters + row * 64 + index[None, :], tl.dot(forward * gain, inverse, input_precision="ieee"))


@jit
def dct_pool_kernel(
    image: tl.tuple,
    filters: tl.tensor,
    pooled: tl.tuple,
    slope: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    CHANNELS: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCKS: tl.constexpr,
    WITH_SLOPE: tl.constexpr,
) -> None:
    """A program filters `BLOCKS` consecutive blocks of one channel.

    Channels change fastest along the grid, so interleaved channels are read while their lines are in L2.
    The products keep float32's accuracy: rounding can move a maximum to a pixel with an unrelated derivative.
    """
    SIDE: tl.constexpr = 8 // STRIDE
    columns = (width + 7) // 8
    runs = (columns * ((height + 7) // 8) + BLOCKS - 1) // BLOCKS
    c = tl.program_id(0) % CHANNELS
    n, run = tl.program_id(0) // CHANNELS // runs, tl.program_id(0) // CHANNELS % runs
    block = run * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    top, left = block // columns * 8, block % columns * 8
    index = tl.arange(0, 64)[None, :]
    detail = tl.zeros((BLOCKS, 64), tl.float32)
    change = tl.zeros((BLOCKS, 64), tl.float32)
    for start in range(0, 64, 16):  # Two rows of each block at a time: all eight at once spill registers.
        pixel = start + tl.arange(0, 16)
        y, x = top + pixel[None, :] // 8, left + pixel[None, :] % 8
        pixels = read(image, n, c, y, x, (y < height) & (x < width))
        matrix = filters + pixel[:, None] * 64 + index
        detail = tl.dot(pixels, tl.load(matrix), detail, input_precision="tf32x3")
        if WITH_SLOPE:
            change = tl.dot(pixels, tl.load(matrix + 64 * 64), change, input_precision="tf32x3")

    dy, dx = _pixel_by_cell(index, STRIDE)
    detail = tl.where((top + dy < height) & (left + dx < width), detail, float("-inf"))
    detail = tl.reshape(detail, (BLOCKS, SIDE * SIDE, STRIDE * STRIDE))
    best = tl.max(detail, 2)

    cell = tl.arange(0, SIDE * SIDE)[None, :]
    row, column = top // STRIDE + cell // SIDE, left // STRIDE + cell % SIDE
    inside = (row * STRIDE < height) & (column * STRIDE < width)
    write(pooled, n, c, row, column, inside, best)
    if WITH_SLOPE:
        change = tl.reshape(change, (BLOCKS, SIDE * SIDE, STRIDE * STRIDE))
        at_best = tl.max(tl.where(detail == best[:, :, None], change, float("-inf")), 2)
        write(slope, n, c, row, column, inside, at_best)


def _outputs(image: Tensor, gamma: Tensor, stride: int, sharpness: float, with_slope: bool) -> tuple[Tensor, Tensor]:
    batch, channels, height, width = image.shape
    shape = (channels, ceil_div(height, stride), ceil_div(width, stride))
    return new_map(image, batch, *shape), new_map(image, batch if with_slope else 0, *shape, dtype=torch.float32)


@torch.library.custom_op("rgbtdet::dct_pool", mutates_args=())
def dct_pool_op(image: Tensor, gamma: Tensor, stride: int, sharpness: float, with_slope: bool) -> tuple[Tensor, Tensor]:
    """The pooled map and, if asked for, its derivative in gamma."""
    batch, channels, height, width = image.shape
    pooled, slope = _outputs(image, gamma, stride, sharpness, with_slope)
    filters = torch.empty(2, 64, 64, dtype=torch.float32, device=image.device)
    launch(dct_filter_kernel, 8 if with_slope else 4, gamma, filters, sharpness, STRIDE=stride)
    runs = ceil_div(ceil_div(height, BLOCK) * ceil_div(width, BLOCK), BLOCKS_PER_PROGRAM)
    launch(
        dct_pool_kernel,
        batch * runs * channels,
        *(image, filters, pooled, slope, height, width),
        CHANNELS=channels,
        STRIDE=stride,
        BLOCKS=BLOCKS_PER_PROGRAM,
        WITH_SLOPE=with_slope,
        maxnreg=MAX_REGISTERS,
        num_stages=1,  # Pipelining four short iterations only costs registers.
    )
    return pooled, slope


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(inputs[1], output[1])
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    gamma, slope = ctx.saved_tensors
    return None, (grad * slope).sum().to(gamma.dtype).view_as(gamma), None, None, None


dct_pool_op.register_fake(_outputs)
dct_pool_op.register_autograd(_backward, setup_context=_save)
