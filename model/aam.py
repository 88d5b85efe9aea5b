"""Adaptive alignment (COXNet Eq. 5-7), and the two rivals of its Table VII."""

import torch
import torch.nn.functional as F
from timm.layers import LayerNorm2d
from torch import Tensor, nn

from .config import ModelConfig
from .layers import channels_last, conv, depthwise, initialised


def positions(like: Tensor) -> Tensor:
    """(H, W, 2): the x and y of each cell, in cells from the map's centre."""
    height, width = like.shape[-2:]
    x, y = (torch.arange(n, dtype=torch.float32, device=like.device) - (n - 1) / 2 for n in (width, height))
    return torch.stack(torch.meshgrid(x, y, indexing="xy"), -1)


def sample(f: Tensor, offsets: Tensor) -> Tensor:
    """Eq. 6: `f` read bilinearly at each cell plus `offsets` (B, H, W, 2), with its border repeated."""
    x, y = (positions(f) + offsets).unbind(-1)
    grid = torch.stack([2 * x / f.shape[-1], 2 * y / f.shape[-2]], -1).nan_to_num()  # A NaN crashes the CPU's backward.
    sampled = F.grid_sample(f.float(), grid, padding_mode="border", align_corners=False)
    return channels_last(sampled.to(f.dtype))


class Offsets(nn.Module):
    """Eq. 5: an offset for every cell."""

    def __init__(self, channels: int, size: int, reach: float) -> None:
        super().__init__()
        self.reach = reach
        self.layers = nn.Sequential(
            conv(2 * channels, channels),
            depthwise(channels, size),
            LayerNorm2d(channels, eps=1e-5),
            nn.GELU(),
            initialised(conv(channels, 2), std=0),
        )

    def forward(self, both: Tensor) -> Tensor:
        return self.reach * self.layers(both).float().tanh().movedim(1, -1)


class SimilarityTransform(nn.Module):
    """One scale, rotation and shift per image; the first two reach about 10% and 6 degrees."""

    def __init__(self, channels: int, reach: float) -> None:
        super().__init__()
        self.reach = reach
        self.layers = nn.Sequential(
            nn.Linear(2 * channels, channels), nn.GELU(), initialised(nn.Linear(channels, 4), std=0)
        )

    def forward(self, both: Tensor) -> Tensor:
        a, b, dx, dy = self.layers(both.mean((2, 3))).float().tanh().T[..., None, None]
        x, y = positions(both).unbind(-1)
        return torch.stack([0.1 * (a * x - b * y) + self.reach * dx, 0.1 * (b * x + a * y) + self.reach * dy], -1)


class FixedGrid(nn.Module):
    """One learned shift, the same for every frame and cell."""

    def __init__(self, reach: float) -> None:
        super().__init__()
        self.reach = reach
        self.shift = nn.Parameter(torch.zeros(2))

    def forward(self, both: Tensor) -> Tensor:
        return self.reach * self.shift.float().tanh().expand(len(both), 1, 1, 2)


class AAM(nn.Module):
    """Moves the visible features onto the thermal ones, which stay in place (Eq. 7)."""

    def __init__(self, config: ModelConfig, level: int) -> None:
        super().__init__()
        self.offsets: nn.Module
        if config.aam == "offsets":
            self.offsets = Offsets(config.channels, max(9 - 2 * level, 1), config.reach)
        elif config.aam == "similarity":
            self.offsets = SimilarityTransform(config.channels, config.reach)
        else:
            self.offsets = FixedGrid(config.reach)

    def forward(self, visible: Tensor, thermal: Tensor) -> Tensor:
        return sample(visible, self.offsets(torch.cat([visible, thermal], 1)))
