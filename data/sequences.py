"""Telling the sequences of a split apart. File names carry no sequence id, so the pictures have to."""

import re
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image, ImageFilter

from .splits import Frame
from .threads import prefetch

THUMBNAIL, REACH = (48, 36), 4
SAME_SCENE = 0.7  # Across the 41 cuts in a split of HIT-UAV, the likeness reaches 0.63.


def sequences(frames: Sequence[Frame]) -> list[list[Frame]]:
    """In the order of the numbers in their names, and cut wherever the folder, the size or the scene changes."""
    ordered = sorted(frames, key=lambda x: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(x.paths.main)))
    found = [ordered[:1]]
    for frame, (before, now) in zip(ordered[1:], pairwise(prefetch(_look, ordered)), strict=True):
        if before[0] != now[0] or likeness(before[1], now[1]) < SAME_SCENE:
            found.append([])
        found[-1].append(frame)
    return found


def _look(frame: Frame) -> tuple[object, np.ndarray]:
    """Detail alone: every street has its sky at the top, and every camera its vignette."""
    pair = frame.load().pair
    small = pair.main.convert("L").resize(THUMBNAIL, Image.Resampling.BOX)
    detail = np.asarray(small, float) - np.asarray(small.filter(ImageFilter.GaussianBlur(2)))
    return (frame.paths.main.parent, pair.size), detail


def likeness(first: np.ndarray, second: np.ndarray) -> float:
    """The best correlation of the first's middle with any part of the second."""
    middle = first[REACH:-REACH, REACH:-REACH]
    parts = sliding_window_view(second, middle.shape)
    energy = np.einsum("yxij,yxij->yx", parts, parts) * (middle**2).sum()
    return float((np.einsum("yxij,ij->yx", parts, middle) / np.sqrt(energy + 1e-9)).max())
