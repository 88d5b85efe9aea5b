"""Global shift alignment, which is ours: one translation for each pair, found by correlating its two views."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from einops import einsum
from torch import Tensor, nn

from .aam import sample
from .layers import conv

STRIDE, WIDTH = 8, 32


class Shift(NamedTuple):
    """Where the visible view shows what the thermal one does."""

    logits: Tensor  # (B, n, n): over whole cells of `STRIDE`, by y and then x, with no shift in the middle.
    pixels: Tensor  # (B, 2): the expected x and y.

    def undo(self, visible: Tensor, stride: int) -> Tensor:
        return sample(visible, self.pixels.detach()[:, None, None] / stride)


class GSA(nn.Module):
    """Reads both backbones' stride-8 stages through one projection.

    The backbones start from the same weights, so their features agree on edges before any training.
    """

    def __init__(self, channels: int, reach: int) -> None:
        super().__init__()
        self.radius = reach // STRIDE
        self.project = conv(channels, WIDTH, bias=False)
        self.sharpness = nn.Parameter(torch.zeros(()))

    def forward(self, visible: Tensor, thermal: Tensor) -> Shift:
        scores = correlation(self.describe(visible), self.describe(thermal), self.radius)
        logits = 50 * (10 * self.sharpness).exp() * scores.float()
        chance = logits.flatten(1).softmax(1).view_as(logits)
        steps = STRIDE * torch.arange(-self.radius, self.radius + 1, device=logits.device)
        return Shift(logits, (torch.stack([chance.sum(1), chance.sum(2)], 1) * steps).sum(-1))

    def describe(self, f: Tensor) -> Tensor:
        """A unit vector for how each cell differs from its surroundings: wide even areas match at any shift."""
        f = self.project(f.detach())
        return F.normalize(f[..., 1:-1, 1:-1] - F.avg_pool2d(f, 3, 1), dim=1, eps=1e-2)


def correlation(visible: Tensor, thermal: Tensor, radius: int) -> Tensor:
    """(B, n, n): the mean product of a thermal cell and the visible one at each offset, as matrix products."""
    height, width = thermal.shape[2:]
    padded, count = F.pad(visible, (radius,) * 4), 2 * radius + 1
    rows = torch.stack([padded[:, :, dy : dy + height] for dy in range(count)], 1)
    columns = einsum(thermal / height, rows, "b c y x, b dy c y u -> b dy x u")
    # One more place in each row lines up the diagonals, which are the offsets in x.
    diagonals = F.pad(columns.flatten(2), (0, width)).unflatten(2, (width, -1))[..., :count]
    return diagonals.float().mean(2)
