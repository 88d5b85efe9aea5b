"""The cells of all pyramid levels, as one flat list: finest level first, then row by row."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor

from .boxes import around

ANCHOR_SIDE = 8  # In strides.


class Level(NamedTuple):
    stride: int
    x: Tensor  # The centre of each column, in input pixels.
    y: Tensor  # The centre of each row.


class Grid:
    def __init__(self, maps: Sequence[Tensor], strides: Sequence[int]) -> None:
        self.levels = []
        for f, stride in zip(maps, strides, strict=True):
            y, x = ((torch.arange(n, dtype=torch.float32, device=f.device) + 0.5) * stride for n in f.shape[-2:])
            self.levels.append(Level(stride, x, y))
        self.counts = [len(level.x) * len(level.y) for level in self.levels]
        cells = [torch.stack(torch.meshgrid(x, y, indexing="xy"), -1).flatten(0, 1) for _, x, y in self.levels]
        self.centres = torch.cat(cells)  # (N, 2)
        self.strides = torch.cat([torch.full_like(c[:, :1], s) for c, s in zip(cells, strides, strict=True)])

    @property
    def anchors(self) -> Tensor:
        return around(self.centres, ANCHOR_SIDE * self.strides)

    def covered(self, boxes: Tensor, chosen: Tensor) -> Tensor:
        """(B, N): the cells that any chosen box of (B, G, 4) overlaps."""
        masks = []
        for stride, x, y in self.levels:
            x1, y1, x2, y2 = boxes[..., None].unbind(-2)
            columns = (x + stride / 2 > x1) & (x - stride / 2 < x2) & chosen[..., None]
            rows = (y + stride / 2 > y1) & (y - stride / 2 < y2)
            masks.append((rows.mT.float() @ columns.float()).flatten(1) > 0)
        return torch.cat(masks, 1)

    def nearest(self, points: Tensor, count: int) -> Tensor:
        """(B, G, K): for each point, the `count` nearest cells of every level. Ties go the same way anywhere.

        They lie in the nearest rows and columns, so the cost does not grow with the map's area.
        """
        found, start = [], 0
        for (_, x, y), cells in zip(self.levels, self.counts, strict=True):
            dx, column = (part[..., None, :count] for part in (points[..., :1] - x).square().sort(stable=True))
            dy, row = (part[..., :count, None] for part in (points[..., 1:] - y).square().sort(stable=True))
            order = (dx + dy).flatten(-2).argsort(stable=True)[..., :count]
            found.append(start + (row * len(x) + column).flatten(-2).gather(-1, order))
            start += cells
        return torch.cat(found, -1)


def flatten(maps: Sequence[Tensor]) -> Tensor:
    """(B, N, C) in float32, in the order of the grid's cells."""
    return torch.cat([rearrange(f, "b c h w -> b (h w) c") for f in maps], 1).float()
