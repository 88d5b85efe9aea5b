"""Dynamic scale refinement (COXNet, section III-B)."""

import torch
from einops import rearrange
from torch import Tensor, nn

from .layers import conv

WIDTH, DILATIONS = 16, (1, 2, 3)


class DSR(nn.Module):
    """Adds a mix of three dilated convolutions, weighted per image and channel from their global means."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.branches = nn.ModuleList(conv(channels, WIDTH, 3, dilation=dilation) for dilation in DILATIONS)
        self.gate = nn.Linear(len(DILATIONS) * WIDTH, len(DILATIONS) * WIDTH)
        self.out = conv(WIDTH, channels)

    def forward(self, y: Tensor) -> Tensor:
        branches = [branch(y) for branch in self.branches]
        logits = self.gate(torch.cat([x.mean((2, 3)) for x in branches], 1))
        weights = rearrange(logits, "b (branch c) -> branch b c 1 1", c=WIDTH).softmax(0)
        return y + self.out(sum(x * weight for x, weight in zip(branches, weights, strict=True)))
