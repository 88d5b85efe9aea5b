"""The detection head that all levels share, and the form of its predictions."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..kernels import group_norm_relu
from .coding import CODINGS, BoxCoding
from .config import ModelConfig
from .grid import Grid, flatten
from .layers import BatchNorm, conv, initialised

CLASS_PRIOR = 0.01


class Maps(NamedTuple):
    """One level's outputs, each (B, C, H, W)."""

    logits: Tensor
    regression: Tensor
    quality: Tensor | None  # The head's centerness logit, or QPE's quality.


class Predictions(NamedTuple):
    """The outputs of all levels, each (B, N, C) in float32."""

    logits: Tensor
    regression: Tensor
    boxes: Tensor
    quality: Tensor | None


def collect(levels: Sequence[Maps], coding: BoxCoding, grid: Grid) -> Predictions:
    regression = flatten([level.regression for level in levels])
    quality = [level.quality for level in levels if level.quality is not None]
    logits = flatten([level.logits for level in levels])
    return Predictions(logits, regression, coding.decode(regression, grid), flatten(quality) if quality else None)


def output_layers(channels: int, classes: int, coding: BoxCoding, size: int = 3) -> tuple[nn.Conv2d, nn.Conv2d]:
    classify = initialised(conv(channels, classes, size), std=0.01, bias=math.log(CLASS_PRIOR / (1 - CLASS_PRIOR)))
    return classify, initialised(conv(channels, coding.width, size), std=0.01, bias=coding.initial_bias())


class GroupNormReLU(nn.GroupNorm):
    def forward(self, x: Tensor) -> Tensor:
        return group_norm_relu(x, self.weight, self.bias, self.num_groups)


def tower(channels: int, depth: int) -> nn.Sequential:
    groups = next(count for count in range(min(32, channels // 8), 0, -1) if channels % count == 0)
    layers = nn.Sequential()
    for index in range(0, 3 * depth, 3):  # Weights files number the ReLU too.
        layer = conv(channels, channels, 3, bias=False)
        nn.init.normal_(layer.weight, std=0.01)
        layers.add_module(str(index), layer)
        layers.add_module(str(index + 1), GroupNormReLU(groups, channels))
    return layers


class SharedTower(nn.Module):
    """Ours: one tower for classes and boxes. Each level has batch norms of its own, which inference folds away."""

    def __init__(self, channels: int, depth: int, levels: int) -> None:
        super().__init__()
        self.convs = nn.ModuleList(conv(channels, channels, 3, bias=False) for _ in range(depth))
        self.norms = nn.ModuleList(BatchNorm(channels) for _ in range(depth * levels))

    def forward(self, f: Tensor, level: int) -> Tensor:
        for index, layer in enumerate(self.convs, level * len(self.convs)):
            f = self.norms[index](layer(f)).relu()
        return f


class Head(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        c, depth, levels, two = config.channels, config.tower_depth, len(config.strides), config.tower == "two"
        self.coding = CODINGS[config.head]
        self.shared = None if two else SharedTower(c, depth, levels)
        self.class_tower, self.box_tower = tower(c, depth * two), tower(c, depth * two)
        self.classify, self.regress = output_layers(c, len(config.classes), self.coding, 3 if two else 1)
        self.centerness = initialised(conv(c, 1, 3), std=0.01) if config.centerness else None
        self.scales = nn.Parameter(torch.ones(levels))

    def forward(self, levels: Sequence[Tensor]) -> list[Maps]:
        outputs = []
        for level, (f, scale) in enumerate(zip(levels, self.scales.unbind(), strict=True)):
            f = f if self.shared is None else self.shared(f, level)
            for_boxes = self.box_tower(f)
            centerness = self.centerness(for_boxes) if self.centerness is not None and self.training else None
            outputs.append(
                Maps(self.classify(self.class_tower(f)), self.regress(for_boxes).float() * scale, centerness)
            )
        return outputs
