"""Matching a visible picture with a thermal one. They share edges, but not which side of an edge is the bright one."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageFilter

from .pairs import Pair

WIDTH = 320  # At which offsets are estimated.


def edges(image: Image.Image) -> np.ndarray:
    """A complex map: its angle is twice the gradient's, and its size nears 1 at any edge stronger than most."""
    smooth = np.asarray(image.convert("L").filter(ImageFilter.GaussianBlur(0.8)), np.float32)
    dy, dx = np.gradient(smooth)
    power = dx**2 + dy**2
    field = ((dx + 1j * dy) ** 2 / (power + power.mean() + 1)).astype(np.complex64)
    field[:2] = field[-2:] = field[:, :2] = field[:, -2:] = 0
    return field - field.mean()


def correlated(large: np.ndarray, small: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Summed over maps (..., N, H, W): at [y, x], the agreement with `small` placed that far in, modulo `shape`."""
    return np.fft.ifft2((np.fft.fft2(large, shape) * np.fft.fft2(small, shape).conj()).sum(-3)).real


def peak(surface: np.ndarray) -> np.ndarray:
    """The x and y of the maximum, refined by a parabola along each axis."""
    y, x = np.unravel_index(surface.argmax(), surface.shape)
    found = []
    for line, place in ((surface[y], x), (surface[:, x], y)):
        before, top, after = line.take([place - 1, place, place + 1], mode="clip")
        found.append(place + (after - before) / (2 * (2 * top - before - after) + 1e-9))
    return np.array(found)


def offsets(pairs: Sequence[Pair]) -> np.ndarray:
    """(N, 2): how far right and down the visible view shows things, in thermal pixels, for the pairs that tell."""
    found = []
    for pair in pairs:
        assert pair.visible and pair.thermal
        scale = min(WIDTH / max(pair.size), 1)
        size = (max(round(scale * pair.size[0]), 16), max(round(scale * pair.size[1]), 16))
        visible, thermal = (
            edges(x.resize(size, Image.Resampling.BILINEAR))[None] for x in (pair.visible, pair.thermal)
        )
        surface, reach = correlated(visible, thermal, size[::-1]), min(size) // 6
        near = np.roll(surface, (reach, reach), (0, 1))[: 2 * reach + 1, : 2 * reach + 1]
        if near.max() > 5 * surface.std():
            found.append((peak(near) - reach) / scale)
    return np.reshape(found, (-1, 2))
