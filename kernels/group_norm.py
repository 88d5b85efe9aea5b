"""GroupNorm with its ReLU, on channels-last maps.

An image is cut into runs of cells. One launch sums each run by group; a second adds those sums up and applies
the norm, so there are no atomics and no transposed copy. The backward pass has the same two steps.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .runtime import MAX_REGISTERS, ceil_div, jit, launch, new_map, next_power_of_2, read, tl, use_kernel, write

EPS = 1e-5
MAX_RUNS = 64  # Of one image. It does not depend on the batch, so neither does the result.
VALUES = 4096  # In a tile: with eight warps, two 16-byte accesses a thread in half precision.


def group_norm_relu(x: Tensor, weight: Tensor, bias: Tensor, groups: int) -> Tensor:
    if x.shape[1] % groups or not weight.shape == bias.shape == x.shape[1:2]:
        raise ValueError(f"{groups} groups and weights of {tuple(weight.shape)} do not fit a map of {tuple(x.shape)}")
    if use_kernel(x):
        return group_norm_relu_op(x, weight, bias, groups)[0]
    return group_norm_relu_reference(x, weight, bias, groups)


def group_norm_relu_reference(x: Tensor, weight: Tensor, bias: Tensor, groups: int) -> Tensor:
    wide = torch.promote_types(x.dtype, torch.float32)
    # Only a CPU takes a half-precision map with float32 weights.
    return F.group_norm(x if x.is_cpu else x.to(wide), groups, weight.to(wide), bias.to(wide), EPS).relu().to(x.dtype)


@jit
def _own_run(
    cells: tl.tensor, span: tl.tensor, GROUPS: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """This program's image and run; then, for tiles of cells by groups by members, the channels that exist."""
    runs = (cells + span - 1) // span
    group = tl.arange(0, TILE[1])[None, :, None]
    member = tl.arange(0, TILE[2])[None, None, :]
    real = (group < GROUPS) & (member < SIZE)
    return tl.program_id(0) // runs, tl.program_id(0) % runs, runs, group, group * SIZE + member, real


@jit
def _tile(
    start: tl.tensor, cells: tl.tensor, width: tl.tensor, real: tl.tensor, CELLS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    cell = start + tl.arange(0, CELLS)[:, None, None]
    return cell // width, cell % width, real & (cell < cells)


@jit
def _by_group(x: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(x, 2, keep_dims=True), 0, keep_dims=True)


@jit
def _totals(
    sums: tl.tuple, n: tl.tensor, group: tl.tensor, runs: tl.tensor, GROUPS: tl.constexpr, RUNS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Both of each group's sums, over all runs."""
    run = tl.arange(0, RUNS)[:, None, None]
    mask = (run < runs) & (group < GROUPS)
    return _by_group(read(sums, n, group, run, 0, mask)), _by_group(read(sums, n, group, run, 1, mask))


@jit
def _pivot(x: tl.tuple, n: tl.tensor, group: tl.tensor, GROUPS: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    """Each group's first value. Sums are taken about it, or a large mean would cancel the variance."""
    return read(x, n, group * SIZE, 0, 0, group < GROUPS)


@jit
def _affine(weight: tl.tensor, bias: tl.tensor, c: tl.tensor, real: tl.tensor) -> tuple[tl.tensor, ...]:
    return tl.load(weight + c, real, 0.0).to(tl.float32), tl.load(bias + c, real, 0.0).to(tl.float32)


@jit
def group_sums_kernel(
    x: tl.tuple,
    sums: tl.tuple,
    cells: tl.tensor,
    width: tl.tensor,
    span: tl.tensor,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    n, run, _, group, c, real = _own_run(cells, span, GROUPS, SIZE, TILE)
    pivot = _pivot(x, n, group, GROUPS, SIZE)
    first = tl.zeros((TILE[0], TILE[1], 1), tl.float32)
    second = tl.zeros_like(first)
    start = 0
    while start < span:
        row, column, mask = _tile(run * span + start, cells, width, real, TILE[0])
        value = tl.where(mask, read(x, n, c, row, column, mask) - pivot, 0.0)
        first += tl.sum(value, 2, keep_dims=True)
        second += tl.sum(value * value, 2, keep_dims=True)
        start += TILE[0]
    write(sums, n, group, run, 0, group < GROUPS, _by_group(first))
    write(sums, n, group, run, 1, group < GROUPS, _by_group(second))


@jit
def group_norm_relu_kernel(
    x: tl.tuple,
    sums: tl.tuple,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tuple,
    moments: tl.tuple,
    eps: tl.tensor,
    cells: tl.tensor,
    width: tl.tensor,
    span: tl.tensor,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    RUNS: tl.constexpr,
) -> None:
    n, run, runs, group, c, real = _own_run(cells, span, GROUPS, SIZE, TILE)
    first, second = _totals(sums, n, group, runs, GROUPS, RUNS)
    offset = first / cells / SIZE
    mean = _pivot(x, n, group, GROUPS, SIZE) + offset
    inverse_deviation = tl.rsqrt(tl.maximum(second / cells / SIZE - offset * offset, 0.0) + eps)
    if run == 0:
        write(moments, n, group, 0, 0, group < GROUPS, mean)
        write(moments, n, group, 0, 1, group < GROUPS, inverse_deviation)
    gain, shift = _affine(weight, bias, c, real)
    start = 0
    while start < span:
        row, column, mask = _tile(run * span + start, cells, width, real, TILE[0])
        value = (read(x, n, c, row, column, mask) - mean) * inverse_deviation * gain + shift
        write(out, n, c, row, column, mask, tl.maximum(value, 0.0, propagate_nan=tl.PropagateNan.ALL))
        start += TILE[0]


@jit
def group_norm_relu_grad_kernel(
    grad: tl.tuple,
    x: tl.tuple,
    moments: tl.tuple,
    weight: tl.tensor,
    bias: tl.tensor,
    sums: tl.tuple,
    d_affine: tl.tuple,
    d_x: tl.tuple,
    cells: tl.tensor,
    width: tl.tensor,
    span: tl.tensor,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    RUNS: tl.constexpr,
    SUMMING: tl.constexpr,
) -> None:
    """The first launch fills `sums` and `d_affine`, and the second `d_x`."""
    n, run, runs, group, c, real = _own_run(cells, span, GROUPS, SIZE, TILE)
    mean = read(moments, n, group, 0, 0, group < GROUPS)
    inverse_deviation = read(moments, n, group, 0, 1, group < GROUPS)
    gain, shift = _affine(weight, bias, c, real)
    if SUMMING:
        d_gain = tl.zeros((TILE[0], TILE[1], TILE[2]), tl.float32)
        d_shift = tl.zeros_like(d_gain)
    else:
        first, second = _totals(sums, n, group, runs, GROUPS, RUNS)
        first, second = first / cells / SIZE, second / cells / SIZE
    start = 0
    while start < span:
        row, column, mask = _tile(run * span + start, cells, width, real, TILE[0])
        normed = (read(x, n, c, row, column, mask) - mean) * inverse_deviation
        g = tl.where(normed * gain + shift > 0, read(grad, n, c, row, column, mask), 0.0)
        if SUMMING:
            d_gain += g * normed
            d_shift += g
        else:
            write(d_x, n, c, row, column, mask, (g * gain - first - normed * second) * inverse_deviation)
        start += TILE[0]
    if SUMMING:
        by_gain, by_shift = tl.sum(d_gain, 0, keep_dims=True), tl.sum(d_shift, 0, keep_dims=True)
        write(d_affine, n, c, run, 0, real, by_gain)
        write(d_affine, n, c, run, 1, real, by_shift)
        write(sums, n, group, run, 0, group < GROUPS, _by_group(by_shift * gain))
        write(sums, n, group, run, 1, group < GROUPS, _by_group(by_gain * gain))


def _runs(x: Tensor, groups: int) -> tuple[int, dict[str, Any]]:
    """The number of runs in an image, and the arguments that every kernel takes."""
    _, channels, height, width = x.shape
    cells, size = height * width, channels // groups
    lanes = next_power_of_2(groups), next_power_of_2(size)
    step = max(VALUES // lanes[0] // lanes[1], 1)
    span = step * ceil_div(cells, MAX_RUNS * step)
    tile = tuple(map(tl.constexpr, (step, *lanes)))
    sizes = {"cells": cells, "width": width, "span": span, "GROUPS": groups, "SIZE": size, "TILE": tile}
    return ceil_div(cells, span), {**sizes, "num_warps": 8, "maxnreg": MAX_REGISTERS}


def _pairs(x: Tensor, channels: int, runs: int) -> Tensor:
    return new_map(x, len(x), channels, runs, 2, dtype=torch.float32)


def _outputs(x: Tensor, weight: Tensor, bias: Tensor, groups: int) -> tuple[Tensor, Tensor]:
    return new_map(x), _pairs(x, groups, 1)


@torch.library.custom_op("rgbtdet::group_norm_relu", mutates_args=())
def group_norm_relu_op(x: Tensor, weight: Tensor, bias: Tensor, groups: int) -> tuple[Tensor, Tensor]:
    """The result, and each group's mean and inverse deviation."""
    outputs, (runs, tiling) = _outputs(x, weight, bias, groups), _runs(x, groups)
    sums, affine = _pairs(x, groups, runs), (weight.contiguous(), bias.contiguous())
    launch(group_sums_kernel, len(x) * runs, x, sums, **tiling)
    launch(group_norm_relu_kernel, len(x) * runs, x, sums, *affine, *outputs, EPS, RUNS=MAX_RUNS, **tiling)
    return outputs


def _gradients(grad: Tensor, x: Tensor, moments: Tensor, weight: Tensor, bias: Tensor) -> list[Tensor]:
    return [_pairs(x, x.shape[1], _runs(x, moments.shape[1])[0]), new_map(x)]


@torch.library.custom_op("rgbtdet::group_norm_relu_backward", mutates_args=())
def group_norm_relu_backward_op(grad: Tensor, x: Tensor, moments: Tensor, weight: Tensor, bias: Tensor) -> list[Tensor]:
    """Each run's share of the gradients of weight and bias, then that of `x`."""
    groups = moments.shape[1]
    gradients, (runs, tiling) = _gradients(grad, x, moments, weight, bias), _runs(x, groups)
    maps = (grad, x, moments, weight.contiguous(), bias.contiguous(), _pairs(x, groups, runs), *gradients)
    for summing in (True, False):
        launch(group_norm_relu_grad_kernel, len(x) * runs, *maps, RUNS=MAX_RUNS, SUMMING=summing, **tiling)
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(inputs[0], output[1], *inputs[1:3])
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    d_affine, d_x = group_norm_relu_backward_op(grad, *ctx.saved_tensors)
    return d_x, *d_affine.sum((0, 2)).T.contiguous(), None


group_norm_relu_op.register_fake(_outputs)
group_norm_relu_op.register_autograd(_backward, setup_context=_save)
group_norm_relu_backward_op.register_fake(_gradients)
