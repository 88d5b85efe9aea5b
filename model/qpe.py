"""Quality prior estimator (QA²FDet Eq. 15-16)."""

import torch
from torch import Tensor, nn

from .coding import BoxCoding
from .head import Maps, output_layers
from .layers import conv, initialised


class QPE(nn.Module):
    """A detector without towers on one view's level, and from its outputs a map of how well it localises."""

    def __init__(self, channels: int, classes: int, coding: BoxCoding) -> None:
        super().__init__()
        self.classify, self.regress = output_layers(channels, classes, coding)
        self.quality = initialised(conv(coding.width + classes, 1, 3), std=0.001, bias=-3)  # Nearly every target is 0.

    def forward(self, f: Tensor) -> Maps:
        logits, regression = self.classify(f), self.regress(f)  # Eq. 15
        quality = self.quality(torch.cat([regression, logits], 1)).float().sigmoid()  # Eq. 16
        return Maps(logits, regression, quality)
