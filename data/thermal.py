"""Deep thermal data: repairing dead pixels, and the one rule that takes it to 8 bits."""

import numpy as np

NEIGHBOURS = np.array([(y, x) for y in (-1, 0, 1) for x in (-1, 0, 1) if y or x]).T


def eight_bit(values: np.ndarray) -> np.ndarray:
    """(H, W, ...) repaired and windowed, unless the values are 8-bit already or were only divided by 255."""
    if values.dtype.kind == "f" and values.min() >= 0 and values.max() <= 1:
        levels = np.rint(values * 255)
        if np.allclose(levels, values * 255, rtol=0, atol=0.01):
            return levels.astype(np.uint8)
    return values if values.dtype == np.uint8 else window(repaired(values))


def repaired(values: np.ndarray) -> np.ndarray:
    """As floats, with each dead pixel replaced by the median of its live neighbours, or by NaN if it has none.

    Dead are those that hold no measurement, those far colder than the scene, and lone ones that are far hotter
    than a person could be: by 100 degrees, or by half of the scene's counts.
    """
    counts, x = values.dtype.kind != "f", values.astype(np.float32)
    dead = ~np.isfinite(x) | (x < -273.15) & (not counts)
    if counts and x[x != 0].min(initial=np.inf) > x.max() / 4:  # Zero is no measurement where all else is far from it.
        dead |= x == 0
    if not (sample := x[::3, ::3][~dead[::3, ::3]]).size:
        return np.where(dead, np.nan, x)
    low, high = np.percentile(sample, [1, 99])
    dead |= x < low - max(3 * (high - low), low / 2 if counts else 100)
    hot = x > high + (max(high / 2, 1000) if counts else max(high / 2, 100))
    if 0 < np.count_nonzero(hot) < x.size / 20:
        places = np.nonzero(hot)
        dead[places] |= _around(hot, places).sum(1) < 3
    x[dead] = np.nan
    if 0 < np.count_nonzero(dead) < x.size / 20:
        places = np.nonzero(dead)
        near = np.sort(_around(x, places))  # NaN sorts last.
        x[places] = near[np.arange(len(near)), np.isfinite(near).sum(1) // 2]
    return x


def _around(x: np.ndarray, places: tuple[np.ndarray, ...]) -> np.ndarray:
    """(N, 8), mirrored at the picture's edges."""
    mirrored = (np.pad(np.arange(length), 1, "reflect") for length in x.shape[:2])
    y, u = (indices[places[axis][:, None] + 1 + NEIGHBOURS[axis]] for axis, indices in enumerate(mirrored))
    return x[y, u, *(rest[:, None] for rest in places[2:])]


def window(values: np.ndarray) -> np.ndarray:
    """As uint8, by the one rule that training and prediction share.

    Black is the 0.1th percentile. White is the maximum, so a few warm pixels in a cold scene keep their
    contrast, but at most four times as far from black as the 99.9th percentile, so a fire does not flatten
    everything else. Values that are not finite become black.
    """
    values = values.astype(np.float32, copy=False)
    finite = np.isfinite(values)
    if not finite.any():
        return np.zeros(values.shape, np.uint8)
    ordered = np.sort(values[finite])  # Several times faster than `percentile`.
    black, bulk, top = (float(ordered[round(share * (len(ordered) - 1))]) for share in (0.001, 0.999, 1))
    span = min(top - black, 4 * (bulk - black)) or top - black or 1.0
    return np.rint(np.clip((np.where(finite, values, black) - black) * (255 / span), 0, 255)).astype(np.uint8)
