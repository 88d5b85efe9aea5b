"""Cutting a large frame into tiles at the scale that the model knows, and joining their detections."""

import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
import torchvision
from PIL import Image

from ..data.batches import fit_scale
from ..data.pairs import Pair

SHRINKING = 1.4  # A frame is tiled if fitting it would make people more than so many times smaller than in training.
OVERLAP = 64  # At least, in the network's pixels, or a quarter of a smaller input.
EDGE = 1.5  # A box that comes this near to a cut, in the network's pixels, is taken to be cut.


class Tiling(NamedTuple):
    """In the frame's pixels."""

    windows: np.ndarray  # (T, 4): the whole frame, and then its tiles, if it has any.
    overlap: float = 0
    edge: float = 0


def plan(frame: tuple[int, int], size: tuple[int, int], scale: float | None) -> Tiling:
    """`scale` is what training did to its frames, or None for no tiles."""
    whole = (0, 0, *frame)
    if scale is None or fit_scale(frame, size) * SHRINKING >= scale:
        return Tiling(np.array([whole]))
    overlap, spans = min(OVERLAP, min(size) / 4) / scale, []
    for length, room in zip(frame, size, strict=True):
        side = min(int(room / scale), length)
        count = 1 if side == length else math.ceil((length - overlap) / (side - overlap))
        spans.append([(start, start + side) for start in np.linspace(0, length - side, count).round().astype(int)])
    tiles = [(x1, y1, x2, y2) for (y1, y2), (x1, x2) in product(spans[1], spans[0])]
    return Tiling(np.array([whole, *tiles]), overlap, EDGE / scale)


def cut(pair: Pair, window: Sequence[int]) -> Pair:
    def part(view: Image.Image) -> Image.Image:
        x1, y1, x2, y2 = (np.multiply(window, np.tile(np.divide(view.size, pair.size), 2))).tolist()
        if view.size == pair.size:
            return view.crop((x1, y1, x2, y2))
        box = (x1, y1, min(x2, view.width), min(y2, view.height))
        return view.resize((math.ceil(x2 - x1), math.ceil(y2 - y1)), Image.Resampling.BILINEAR, box)

    return pair if tuple(window) == (0, 0, *pair.size) else Pair(*(view and part(view) for view in pair))


def join(tiling: Tiling, found: Sequence[np.ndarray], iou: float) -> np.ndarray:
    """Each window's rows, whose boxes are in the frame's pixels, as one list with the best first.

    Whatever is smaller than the overlap is whole in some tile, so boxes that a tile's side cuts are dropped.
    Larger things are left to the view of the whole frame, which is not asked about the small ones.
    """
    if len(found) == 1:
        return found[0]
    whole, *tiles = tiling.windows
    kept = [found[0][(found[0][:, 2:4] - found[0][:, :2]).max(1) > 0.75 * tiling.overlap]]
    for window, rows in zip(tiles, found[1:], strict=True):
        gaps = np.where(window == whole, np.inf, np.abs(rows[:, :4] - window))
        kept.append(rows[gaps.min(1) > tiling.edge])
    table = np.concatenate(kept)
    # Within a window, the rows have been through this already. Each class gets a region of its own.
    apart = torch.from_numpy(table[:, :4] + 1e6 * table[:, 5:])
    return table[torchvision.ops.nms(apart, torch.from_numpy(table[:, 4]), iou).numpy()]
