"""How a cell's outputs stand for a box. All codings start with boxes two strides wide."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .boxes import around
from .grid import ANCHOR_SIDE, Grid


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


@dataclass(frozen=True)
class Distributions:
    """GFL: for each side, a distribution over its distance from the cell's centre, in strides.

    With bins below 0, a cell can describe a box that does not cover its centre.
    """

    first: int = 0
    count: int = 17

    @property
    def width(self) -> int:
        return 4 * self.count

    def bins(self, like: Tensor) -> Tensor:
        """On a new first axis for `like`: a CPU takes seven times as long over a softmax on so short a last one."""
        values = torch.arange(self.first, self.first + self.count, dtype=like.dtype, device=like.device)
        return values.view(-1, *[1] * like.ndim)

    def initial_bias(self) -> Tensor:
        # Each bin is half as likely as the one before, or as its neighbour towards 1: either makes the mean about 1.
        distances = torch.arange(self.first, self.first + self.count) - int(self.first < 0)
        return (-math.log(2) * distances.abs()).repeat(4)

    def decode(self, regression: Tensor, grid: Grid) -> Tensor:
        chance = regression.unflatten(-1, (4, self.count)).movedim(-1, 0).softmax(0)
        before, after = ((chance * self.bins(regression)).sum(0) * grid.strides).chunk(2, -1)
        return torch.cat([grid.centres - before, grid.centres + after], -1)


type BoxCoding = Deltas | Distributions
CODINGS: dict[str, BoxCoding] = {"delta": Deltas(), "gfl": Distributions(), "signed": Distributions(-2, 12)}
