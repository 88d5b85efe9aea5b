"""How a cell's outputs stand for a box. Both codings start with boxes two strides wide."""

import math

import torch
from torch import Tensor

from .boxes import around
from .grid import ANCHOR_SIDE, Grid

BINS = 17


class Deltas:
    """ATSS deltas from the anchor, with deviations 0.1, 0.1, 0.2 and 0.2."""

    width = 4

    def initial_bias(self) -> Tensor:
        shrink = math.log(2 / ANCHOR_SIDE) / 0.2
        return torch.tensor([0, 0, shrink, shrink])

    def decode(self, regression: Tensor, grid: Grid) -> Tensor:
        side = ANCHOR_SIDE * grid.strides
        growth = (0.2 * regression[..., 2:]).clamp(-8, 4).exp()
        return around(grid.centres + 0.1 * regression[..., :2] * side, side * growth)


class Distributions:
    """GFL: for each side, a distribution over its distance from the cell's centre, 0 to 16 strides."""

    width = 4 * BINS

    def initial_bias(self) -> Tensor:
        # Each bin is half as likely as the one before, which makes the mean 1.
        return (-math.log(2) * torch.arange(BINS)).repeat(4)

    def decode(self, regression: Tensor, grid: Grid) -> Tensor:
        bins = torch.arange(BINS, dtype=regression.dtype, device=regression.device)
        reach = (regression.unflatten(-1, (4, BINS)).softmax(-1) * bins).sum(-1) * grid.strides
        return torch.cat([grid.centres - reach[..., :2], grid.centres + reach[..., 2:]], -1)


type BoxCoding = Deltas | Distributions
