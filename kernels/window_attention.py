"""Local cross-window attention with its residual and LayerNorm (QA²FDet Eq. 12-14).

A program owns one window. It scores the 3x3 neighbouring windows, sums their tokens with those weights, adds
the residual and normalises, with no unfolded copy. The backward pass takes two launches and no atomics: one
by query window, then one by key window.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from .runtime import MAX_REGISTERS, ceil_div, jit, launch, new_map, next_power_of_2, read, tl, use_kernel, widen, write

EPS = 1e-5
# A warp's share of a tile of tokens by channels: one 16-byte access a thread in half precision.
WARP_TILE = 256


def window_attention(
    query: Tensor, key: Tensor, value: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, window: int
) -> Tensor:
    """LayerNorm(residual + the attention-weighted sum of `value` over the 3x3 neighbouring windows).

    `value` and `residual` are (B, C, H, W); `query` and `key` hold one vector per window. Windows outside the
    map are left out of the softmax, and the tokens that a partial window lacks count as zeros.
    """
    batch, channels, height, width = value.shape
    windows = (batch, channels, ceil_div(height, window), ceil_div(width, window))
    expected = [windows, windows, value.shape, (channels,), (channels,)]
    given = [tuple(x.shape) for x in (query, key, residual, weight, bias)]
    if given != expected:
        raise ValueError(f"query, key, residual, weight and bias must have shapes {expected}, not {given}")
    operation = window_attention_op if use_kernel(value) else window_attention_reference
    return operation(query, key, value, residual, weight, bias, window)


def window_attention_reference(
    query: Tensor, key: Tensor, value: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, window: int
) -> Tensor:
    _, channels, height, width = value.shape
    rows, columns = query.shape[-2:]

    def neighbours(x: Tensor) -> list[Tensor]:
        padded = F.pad(x, (0, 0) * (x.ndim - 3) + (1, 1, 1, 1))
        return [padded[:, y : y + rows, x : x + columns] for y in range(3) for x in range(3)]

    q, k = (rearrange(widen(x), "b c h w -> b h w c") for x in (query, key))
    v = F.pad(widen(value), (0, -width % window, 0, -height % window))
    v = rearrange(v, "b c (h i) (w j) -> b h w i j c", i=window, j=window)
    logits = torch.stack([(q * k_j).sum(-1) for k_j in neighbours(k)]) * channels**-0.5
    outside = torch.stack(neighbours(q.new_ones(1, rows, columns))) == 0
    w = logits.masked_fill(outside, -torch.inf).softmax(0)  # Eq. 12
    terms = [w_j[..., None, None, None] * v_j for w_j, v_j in zip(w, neighbours(v), strict=True)]
    attended = sum(terms[1:], terms[0])  # Eq. 13
    attended = rearrange(attended, "b h w i j c -> b (h i) (w j) c")[:, :height, :width]
    summed = rearrange(widen(residual), "b c h w -> b h w c") + attended
    normed = F.layer_norm(summed, (channels,), weight.to(summed.dtype), bias.to(summed.dtype), EPS)  # Eq. 14
    return rearrange(normed, "b h w c -> b c h w").to(value.dtype)


@jit
def _own_window(height: tl.tensor, width: tl.tensor, WINDOW: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's image, window row and window column."""
    rows, columns = (height + WINDOW - 1) // WINDOW, (width + WINDOW - 1) // WINDOW
    index = tl.program_id(0)
    return index // (rows * columns), index // columns % rows, index % columns


@jit
def _inside(y: tl.tensor, x: tl.tensor, height: tl.tensor, width: tl.tensor) -> tl.tensor:
    return (y >= 0) & (y < height) & (x >= 0) & (x < width)


@jit
def _neighbourhood(
    row: tl.tensor, column: tl.tensor, height: tl.tensor, width: tl.tensor, WINDOW: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The nine windows around one, in a column of 16: their slot, row, column and whether they exist."""
    slot = tl.arange(0, 16)[:, None]
    rows, columns = row + slot // 3 - 1, column + slot % 3 - 1
    return slot, rows, columns, (slot < 9) & _inside(rows * WINDOW, columns * WINDOW, height, width)


@jit
def _softmax(q: tl.tensor, keys: tl.tensor, exists: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Eq. 12."""
    logits = tl.where(exists, tl.sum(q * keys, 1, keep_dims=True) * scale, float("-inf"))
    weights = tl.exp(logits - tl.max(logits))
    return weights / tl.sum(weights)


@jit
def _tokens(
    start: tl.tensor, row: tl.tensor, column: tl.tensor, WINDOW: tl.constexpr, TOKENS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    token = start + tl.arange(0, TOKENS)[:, None]
    return row * WINDOW + token // WINDOW, column * WINDOW + token % WINDOW, token < WINDOW * WINDOW


@jit
def _neighbour(source: tl.tuple, at: tl.tuple, size: tl.tuple, j: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    """The same tokens, in neighbouring window j."""
    n, c, y, x, mask = at
    y, x = y + (j // 3 - 1) * WINDOW, x + (j % 3 - 1) * WINDOW
    return read(source, n, c, y, x, mask & _inside(y, x, size[0], size[1]))


@jit
def _mix(source: tl.tuple, weights: tl.tensor, at: tl.tuple, size: tl.tuple, WINDOW: tl.constexpr) -> tl.tensor:
    """The weighted sum over the nine neighbours."""
    slot = tl.arange(0, 16)[:, None]
    total = tl.zeros(at[4].shape, tl.float32)
    for j in tl.static_range(9):
        total += tl.sum(tl.where(slot == j, weights, 0.0)) * _neighbour(source, at, size, j, WINDOW)
    return total


@jit
def _standardise(z: tl.tensor, mask: tl.tensor, eps: tl.tensor, CHANNELS: tl.constexpr) -> tuple[tl.tensor, ...]:
    centred = tl.where(mask, z - tl.sum(z, 1, keep_dims=True) / CHANNELS, 0.0)
    inverse_deviation = tl.rsqrt(tl.sum(centred * centred, 1, keep_dims=True) / CHANNELS + eps)
    return centred * inverse_deviation, inverse_deviation


@jit
def window_attention_kernel(
    query: tl.tuple,
    key: tl.tuple,
    value: tl.tuple,
    residual: tl.tuple,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    scale: tl.tensor,
    eps: tl.tensor,
    CHANNELS: tl.constexpr,
    WINDOW: tl.constexpr,
    TOKENS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    n, row, column = _own_window(height, width, WINDOW)
    c = tl.arange(0, LANES)[None, :]
    channel = c < CHANNELS
    _, rows, columns, exists = _neighbourhood(row, column, height, width, WINDOW)
    keys = read(key, n, c, rows, columns, exists & channel)
    weights = _softmax(read(query, n, c, row, column, channel), keys, exists, scale)
    gain = tl.load(weight + c, mask=channel, other=0.0).to(tl.float32)
    shift = tl.load(bias + c, mask=channel, other=0.0).to(tl.float32)
    for start in range(0, WINDOW * WINDOW, TOKENS):
        y, x, token = _tokens(start, row, column, WINDOW, TOKENS)
        mask = token & _inside(y, x, height, width) & channel
        z = read(residual, n, c, y, x, mask) + _mix(value, weights, (n, c, y, x, mask), (height, width), WINDOW)
        normed, _deviation = _standardise(z, mask, eps, CHANNELS)
        write(out, n, c, y, x, mask, normed * gain + shift)


@jit
def window_attention_query_grad_kernel(
    grad: tl.tuple,
    query: tl.tuple,
    key: tl.tuple,
    value: tl.tuple,
    residual: tl.tuple,
    weight: tl.tensor,
    d_query: tl.tuple,
    d_residual: tl.tuple,
    d_affine: tl.tuple,
    pairs: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    scale: tl.tensor,
    eps: tl.tensor,
    CHANNELS: tl.constexpr,
    WINDOW: tl.constexpr,
    TOKENS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Back through LayerNorm and softmax. `pairs` takes nine weights and nine logit gradients per window."""
    n, row, column = _own_window(height, width, WINDOW)
    c = tl.arange(0, LANES)[None, :]
    channel = c < CHANNELS
    slot, rows, columns, exists = _neighbourhood(row, column, height, width, WINDOW)
    keys = read(key, n, c, rows, columns, exists & channel)
    weights = _softmax(read(query, n, c, row, column, channel), keys, exists, scale)
    gain = tl.load(weight + c, mask=channel, other=0.0).to(tl.float32)
    d_weights = tl.zeros((16, 1), tl.float32)
    d_gain = tl.zeros((TOKENS, LANES), tl.float32)
    d_shift = tl.zeros((TOKENS, LANES), tl.float32)
    for start in range(0, WINDOW * WINDOW, TOKENS):
        y, x, token = _tokens(start, row, column, WINDOW, TOKENS)
        mask = token & _inside(y, x, height, width) & channel
        z = read(residual, n, c, y, x, mask) + _mix(value, weights, (n, c, y, x, mask), (height, width), WINDOW)
        normed, inverse_deviation = _standardise(z, mask, eps, CHANNELS)
        g = read(grad, n, c, y, x, mask)
        d_gain += g * normed
        d_shift += g
        g *= gain
        along = tl.sum(g, 1, keep_dims=True) + normed * tl.sum(g * normed, 1, keep_dims=True)
        dz = tl.where(mask, (g - along / CHANNELS) * inverse_deviation, 0.0)
        for j in range(9):  # Unrolled, it keeps `_mix`'s nine tiles in registers: 254 of them.
            v = _neighbour(value, (n, c, y, x, mask), (height, width), j, WINDOW)
            d_weights += tl.where(slot == j, tl.sum(dz * v), 0.0)
        write(d_residual, n, c, y, x, mask, dz)

    d_logits = weights * (d_weights - tl.sum(weights * d_weights)) * scale
    keys = read(key, n, c, rows, columns, exists & channel)  # Cheaper to read again than to keep in registers.
    write(d_query, n, c, row, column, channel, tl.sum(d_logits * keys, 0, keep_dims=True))
    write(d_affine, n, c, row, column, channel, tl.sum(d_gain, 0, keep_dims=True))
    write(d_affine, n, c + CHANNELS, row, column, channel, tl.sum(d_shift, 0, keep_dims=True))
    write(pairs, n, slot, row, column, slot < 9, weights)
    write(pairs, n, slot + 9, row, column, slot < 9, d_logits)


@jit
def window_attention_key_grad_kernel(
    d_residual: tl.tuple,
    query: tl.tuple,
    pairs: tl.tuple,
    d_key: tl.tuple,
    d_value: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    CHANNELS: tl.constexpr,
    WINDOW: tl.constexpr,
    TOKENS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Gather from the nine windows that attended to this one: to its neighbour j, it is neighbour 8 - j."""
    n, row, column = _own_window(height, width, WINDOW)
    c = tl.arange(0, LANES)[None, :]
    channel = c < CHANNELS
    slot, rows, columns, exists = _neighbourhood(row, column, height, width, WINDOW)
    weights = read(pairs, n, 8 - slot, rows, columns, exists)
    d_logits = read(pairs, n, 17 - slot, rows, columns, exists)
    queries = read(query, n, c, rows, columns, exists & channel)
    write(d_key, n, c, row, column, channel, tl.sum(d_logits * queries, 0, keep_dims=True))
    for start in range(0, WINDOW * WINDOW, TOKENS):
        y, x, token = _tokens(start, row, column, WINDOW, TOKENS)
        mask = token & _inside(y, x, height, width) & channel
        write(d_value, n, c, y, x, mask, _mix(d_residual, weights, (n, c, y, x, mask), (height, width), WINDOW))


def _tiling(channels: int, window: int) -> dict[str, int]:
    lanes = next_power_of_2(channels)
    warps = 4 if lanes <= 256 else 8
    tokens = min(next_power_of_2(window * window), max(warps * WARP_TILE // lanes, 1))
    sizes = {"CHANNELS": channels, "WINDOW": window, "TOKENS": tokens, "LANES": lanes}
    return {**sizes, "num_warps": warps, "maxnreg": MAX_REGISTERS}


@torch.library.custom_op("rgbtdet::window_attention", mutates_args=())
def window_attention_op(
    query: Tensor, key: Tensor, value: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, window: int
) -> Tensor:
    _, channels, height, width = value.shape
    out = new_map(value)
    launch(
        window_attention_kernel,
        query.numel() // channels,
        *(query, key, value, residual, weight.contiguous(), bias.contiguous(), out),
        *(height, width, channels**-0.5, EPS),
        **_tiling(channels, window),
    )
    return out


def _gradients(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, residual: Tensor, weight: Tensor, window: int
) -> list[Tensor]:
    batch, channels, rows, columns = query.shape
    affine = new_map(query, batch, 2 * channels, rows, columns, dtype=torch.float32)
    return [new_map(query), new_map(key), new_map(value), new_map(residual), affine]


@torch.library.custom_op("rgbtdet::window_attention_backward", mutates_args=())
def window_attention_backward_op(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, residual: Tensor, weight: Tensor, window: int
) -> list[Tensor]:
    """Gradients of query, key, value and residual, then each window's share of LayerNorm's."""
    batch, channels, rows, columns = query.shape
    size, programs, tiling = value.shape[-2:], batch * rows * columns, _tiling(channels, window)
    gradients = _gradients(grad, query, key, value, residual, weight, window)
    d_query, d_key, d_value, d_residual, d_affine = gradients
    pairs = new_map(query, batch, 18, rows, columns, dtype=torch.float32)
    launch(
        window_attention_query_grad_kernel,
        programs,
        *(grad, query, key, value, residual, weight.contiguous(), d_query, d_residual, d_affine, pairs),
        *(*size, channels**-0.5, EPS),
        **tiling,
    )
    launch(window_attention_key_grad_kernel, programs, d_residual, query, pairs, d_key, d_value, *size, **tiling)
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.window = inputs[6]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    *maps, d_affine = window_attention_backward_op(grad, *ctx.saved_tensors, ctx.window)
    return *maps, *d_affine.sum((0, 2, 3)).chunk(2), None


window_attention_op.register_fake(lambda query, key, value, *_: new_map(value))
window_attention_op.register_autograd(_backward, setup_context=_save)
window_attention_backward_op.register_fake(_gradients)
