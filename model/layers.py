"""Small layers that several stages use."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def conv(inputs: int, outputs: int, size: int = 1, *, dilation: int = 1, bias: bool = True) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, padding=dilation * (size // 2), dilation=dilation, bias=bias)


def depthwise(channels: int, size: int) -> nn.Conv2d:
    return nn.Conv2d(channels, channels, size, padding=size // 2, groups=channels)


def initialised[T: (nn.Conv2d, nn.Linear)](layer: T, std: float, bias: float | Tensor = 0.0) -> T:
    assert layer.bias is not None
    nn.init.normal_(layer.weight, std=std)
    with torch.no_grad():
        layer.bias.copy_(torch.as_tensor(bias))
    return layer


class BatchNorm(nn.BatchNorm2d):
    """Falls back on its running statistics for a single value per channel: one frame, at a 1x1 level."""

    def forward(self, x: Tensor) -> Tensor:
        if x.numel() == self.num_features:
            return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)
        return super().forward(x)


def normed(layer: nn.Conv2d | nn.ConvTranspose2d, *activation: nn.Module) -> nn.Sequential:
    return nn.Sequential(layer, BatchNorm(layer.out_channels), *activation)


def enlarged(x: Tensor, factor: int, like: Tensor, mode: str = "nearest") -> Tensor:
    """Upsampled by a whole factor and then cropped, so that cells stay in register at odd sizes."""
    return cropped(F.interpolate(x, scale_factor=factor, mode=mode), like)


def cropped(x: Tensor, like: Tensor) -> Tensor:
    return x[..., : like.shape[-2], : like.shape[-1]]


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


class Concatenate(nn.Module):
    """The plain fusion: both views side by side, through a 1x1 convolution."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.mix = conv(2 * channels, channels)

    def forward(self, visible: Tensor, thermal: Tensor) -> Tensor:
        return self.mix(torch.cat([visible, thermal], 1))
