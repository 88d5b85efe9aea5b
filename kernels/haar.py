"""Haar wavelet fusion (COXNet Eq. 1-4), in the two steps that its convolutions stand between.

`haar_split` writes the convolutions' inputs, already concatenated. `haar_merge` uses that the inverse
transform with a new LL band is exactly `visible + upsample(new LL - old LL) / 2`, so HH is never formed.
A 2x2 quad is named a, b (top) and c, d (bottom). Odd sizes are padded by replication.
"""

from __future__ import annotations

from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from .runtime import ceil_div, jit, launch, new_map, next_power_of_2, read, tl, use_kernel, widen, write

# Quads by channels in one program: with four warps, one 16-byte access a thread in half precision.
TILE = 1024


def haar_split(visible: Tensor, thermal: Tensor) -> tuple[Tensor, Tensor]:
    """[LL of thermal, LL of visible] and [LH, HL of visible], each with 2C channels at half the size."""
    if visible.shape != thermal.shape:
        raise ValueError(f"the maps differ in shape: {tuple(visible.shape)} and {tuple(thermal.shape)}")
    return (haar_split_op if use_kernel(visible) else haar_split_reference)(visible, thermal)


def haar_merge(visible: Tensor, low: Tensor, gate: Tensor) -> Tensor:
    """`visible` with its LL band replaced by `low + low * sigmoid(gate)`."""
    if not low.shape == gate.shape == _band_shape(visible):
        raise ValueError(f"low and gate must be {_band_shape(visible)}, not {low.shape} and {gate.shape}")
    return (haar_merge_op if use_kernel(visible) else haar_merge_reference)(visible, low, gate)


def dwt(x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The orthonormal Haar bands LL, LH, HL and HH."""
    x = widen(x)
    for axis in (-2, -1):
        if x.shape[axis] % 2:  # Not F.pad: torch 2.11 cannot compile its channels-last backward.
            x = torch.cat([x, x.narrow(axis, -1, 1)], axis)
    a, b, c, d = rearrange(x / 2, "b c (h i) (w j) -> (i j) b h w c", i=2, j=2).movedim(-1, 2)
    return a + b + c + d, a + b - c - d, a - b + c - d, a - b - c + d


def haar_split_reference(visible: Tensor, thermal: Tensor) -> tuple[Tensor, Tensor]:
    ll, lh, hl, _ = dwt(visible)  # Eq. 1
    low = torch.cat([dwt(thermal)[0], ll], 1)  # Eq. 2
    return low.to(visible.dtype), torch.cat([lh, hl], 1).to(visible.dtype)


def haar_merge_reference(visible: Tensor, low: Tensor, gate: Tensor) -> Tensor:
    _, lh, hl, hh = dwt(visible)
    ll = widen(low) * (1 + widen(gate).sigmoid())  # Eq. 3
    quads = [ll + lh + hl + hh, ll + lh - hl - hh, ll - lh + hl - hh, ll - lh - hl + hh]  # Eq. 4
    merged = rearrange([x.movedim(1, -1) for x in quads], "(i j) b h w c -> b (h i) (w j) c", i=2) / 2
    return merged.movedim(-1, 1)[..., : visible.shape[-2], : visible.shape[-1]].to(visible.dtype)


@jit
def _own_quads(
    height: tl.tensor, width: tl.tensor, CHANNELS: tl.constexpr, QUADS: tl.constexpr, LANES: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """This program's image, channels, quad rows and quad columns, and which of them exist."""
    GROUPS: tl.constexpr = (CHANNELS + LANES - 1) // LANES
    columns = (width + 1) // 2
    quads = columns * ((height + 1) // 2)
    runs = (quads + QUADS - 1) // QUADS
    index = tl.program_id(0) // GROUPS
    c = tl.program_id(0) % GROUPS * LANES + tl.arange(0, LANES)[None, :]
    quad = index % runs * QUADS + tl.arange(0, QUADS)[:, None]
    return index // runs, c, quad // columns, quad % columns, (quad < quads) & (c < CHANNELS)


@jit
def _read_quads(
    view: tl.tuple, at: tl.tuple, height: tl.tensor, width: tl.tensor, REPLICATE: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """A pixel past the edge is a copy of its neighbour, or else zero."""
    n, c, row, column, mask = at
    top, left = 2 * row, 2 * column
    bottom, right = top + 1, left + 1
    if REPLICATE:
        bottom, right = tl.minimum(bottom, height - 1), tl.minimum(right, width - 1)
    return (
        read(view, n, c, top, left, mask),
        read(view, n, c, top, right, mask & (right < width)),
        read(view, n, c, bottom, left, mask & (bottom < height)),
        read(view, n, c, bottom, right, mask & (bottom < height) & (right < width)),
    )


@jit
def _write_quads(view: tl.tuple, at: tl.tuple, height: tl.tensor, width: tl.tensor, quad: tl.tuple) -> None:
    n, c, row, column, mask = at
    for i in tl.static_range(4):
        y, x = 2 * row + i // 2, 2 * column + i % 2
        write(view, n, c, y, x, mask & (y < height) & (x < width), quad[i])


@jit
def _fold(at: tl.tuple, height: tl.tensor, width: tl.tensor, quad: tl.tuple) -> tuple[tl.tensor, ...]:
    """Hand the gradients of replicated pixels to the pixels they copy."""
    a, b, c, d = quad
    no_bottom, no_right = 2 * at[2] + 1 >= height, 2 * at[3] + 1 >= width
    a, b = tl.where(no_bottom, a + c, a), tl.where(no_bottom, b + d, b)
    return tl.where(no_right, a + b, a), b, tl.where(no_right, c + d, c), d


@jit
def haar_split_kernel(
    visible: tl.tuple,
    thermal: tl.tuple,
    low: tl.tuple,
    edges: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    CHANNELS: tl.constexpr,
    QUADS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    at = _own_quads(height, width, CHANNELS, QUADS, LANES)
    n, channel, row, column, mask = at
    a, b, c, d = _read_quads(visible, at, height, width, True)
    t = _read_quads(thermal, at, height, width, True)
    write(low, n, channel, row, column, mask, (t[0] + t[1] + t[2] + t[3]) * 0.5)
    write(low, n, channel + CHANNELS, row, column, mask, (a + b + c + d) * 0.5)
    write(edges, n, channel, row, column, mask, (a + b - c - d) * 0.5)
    write(edges, n, channel + CHANNELS, row, column, mask, (a - b + c - d) * 0.5)


@jit
def haar_split_grad_kernel(
    d_low: tl.tuple,
    d_edges: tl.tuple,
    d_visible: tl.tuple,
    d_thermal: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    CHANNELS: tl.constexpr,
    QUADS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    at = _own_quads(height, width, CHANNELS, QUADS, LANES)
    n, channel, row, column, mask = at
    t = read(d_low, n, channel, row, column, mask) * 0.5
    ll = read(d_low, n, channel + CHANNELS, row, column, mask) * 0.5
    lh = read(d_edges, n, channel, row, column, mask) * 0.5
    hl = read(d_edges, n, channel + CHANNELS, row, column, mask) * 0.5
    quad = (ll + lh + hl, ll + lh - hl, ll - lh + hl, ll - lh - hl)
    _write_quads(d_visible, at, height, width, _fold(at, height, width, quad))
    _write_quads(d_thermal, at, height, width, _fold(at, height, width, (t, t, t, t)))


@jit
def haar_merge_kernel(
    visible: tl.tuple,
    low: tl.tuple,
    gate: tl.tuple,
    out: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    CHANNELS: tl.constexpr,
    QUADS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    at = _own_quads(height, width, CHANNELS, QUADS, LANES)
    n, channel, row, column, mask = at
    a, b, c, d = _read_quads(visible, at, height, width, True)
    gain = 1 + tl.sigmoid(read(gate, n, channel, row, column, mask))
    step = read(low, n, channel, row, column, mask) * gain * 0.5 - (a + b + c + d) * 0.25
    _write_quads(out, at, height, width, (a + step, b + step, c + step, d + step))


@jit
def haar_merge_grad_kernel(
    grad: tl.tuple,
    low: tl.tuple,
    gate: tl.tuple,
    d_visible: tl.tuple,
    d_low: tl.tuple,
    d_gate: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    CHANNELS: tl.constexpr,
    QUADS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    at = _own_quads(height, width, CHANNELS, QUADS, LANES)
    n, channel, row, column, mask = at
    a, b, c, d = _read_quads(grad, at, height, width, False)
    opening = tl.sigmoid(read(gate, n, channel, row, column, mask))
    band = read(low, n, channel, row, column, mask)
    mean = (a + b + c + d) * 0.25
    write(d_low, n, channel, row, column, mask, 2 * mean * (1 + opening))
    write(d_gate, n, channel, row, column, mask, 2 * mean * band * opening * (1 - opening))
    _write_quads(d_visible, at, height, width, _fold(at, height, width, (a - mean, b - mean, c - mean, d - mean)))


def _band_shape(x: Tensor, bands: int = 1) -> tuple[int, ...]:
    batch, channels, height, width = x.shape
    return batch, bands * channels, ceil_div(height, 2), ceil_div(width, 2)


def _launch(kernel: Any, full: Tensor, *maps: Tensor) -> None:
    """Run `kernel` over the quads of a map shaped as `full`."""
    batch, channels, rows, columns = _band_shape(full)
    lanes = min(next_power_of_2(channels), 128)
    programs = batch * ceil_div(rows * columns, TILE // lanes) * ceil_div(channels, lanes)
    launch(kernel, programs, *maps, *full.shape[-2:], CHANNELS=channels, QUADS=TILE // lanes, LANES=lanes)


def _bands(visible: Tensor, thermal: Tensor) -> tuple[Tensor, Tensor]:
    return new_map(visible, *_band_shape(visible, 2)), new_map(visible, *_band_shape(visible, 2))


@torch.library.custom_op("rgbtdet::haar_split", mutates_args=())
def haar_split_op(visible: Tensor, thermal: Tensor) -> tuple[Tensor, Tensor]:
    bands = _bands(visible, thermal)
    _launch(haar_split_kernel, visible, visible, thermal, *bands)
    return bands


def _split_gradients(d_low: Tensor, d_edges: Tensor, shape: list[int], thermal: torch.dtype) -> list[Tensor]:
    return [new_map(d_low, *shape), new_map(d_low, *shape, dtype=thermal)]


@torch.library.custom_op("rgbtdet::haar_split_backward", mutates_args=())
def haar_split_backward_op(d_low: Tensor, d_edges: Tensor, shape: list[int], thermal: torch.dtype) -> list[Tensor]:
    gradients = _split_gradients(d_low, d_edges, shape, thermal)
    _launch(haar_split_grad_kernel, gradients[0], d_low, d_edges, *gradients)
    return gradients


@torch.library.custom_op("rgbtdet::haar_merge", mutates_args=())
def haar_merge_op(visible: Tensor, low: Tensor, gate: Tensor) -> Tensor:
    out = new_map(visible)
    _launch(haar_merge_kernel, visible, visible, low, gate, out)
    return out


def _merge_gradients(grad: Tensor, low: Tensor, gate: Tensor) -> list[Tensor]:
    return [new_map(grad), new_map(low), new_map(gate)]


@torch.library.custom_op("rgbtdet::haar_merge_backward", mutates_args=())
def haar_merge_backward_op(grad: Tensor, low: Tensor, gate: Tensor) -> list[Tensor]:
    gradients = _merge_gradients(grad, low, gate)
    _launch(haar_merge_grad_kernel, grad, grad, low, gate, *gradients)
    return gradients


def _save_split(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.thermal = list(inputs[1].shape), inputs[1].dtype


def _save_merge(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:])


haar_split_op.register_fake(_bands)
haar_split_op.register_autograd(
    lambda ctx, *grads: tuple(haar_split_backward_op(*grads, *ctx.thermal)), setup_context=_save_split
)
haar_split_backward_op.register_fake(_split_gradients)
haar_merge_op.register_fake(lambda visible, low, gate: new_map(visible))
haar_merge_op.register_autograd(
    lambda ctx, grad: tuple(haar_merge_backward_op(grad, *ctx.saved_tensors)), setup_context=_save_merge
)
haar_merge_backward_op.register_fake(_merge_gradients)
