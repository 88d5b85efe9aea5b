"""Cross-modal correspondence mining (QA²FDet Eq. 10-14)."""

import torch.nn.functional as F
from torch import Tensor, nn

from ..kernels import window_attention
from .layers import conv


class CCM(nn.Module):
    """Each thermal window draws visible features from the 3x3 windows around it."""

    def __init__(self, channels: int, window: int) -> None:
        super().__init__()
        self.window = window
        self.adapt_visible = nn.Sequential(conv(channels, channels), nn.GELU())
        self.adapt_thermal = nn.Sequential(conv(channels, channels), nn.GELU())
        self.query = conv(channels, channels)
        self.key = conv(channels, channels, bias=False)  # A bias would cancel in the softmax.
        self.value = conv(channels, channels)
        self.norm = nn.LayerNorm(channels)

    def forward(self, visible: Tensor, thermal: Tensor) -> Tensor:
        x_v, x_t = self.adapt_visible(visible), self.adapt_thermal(thermal)
        # Eq. 11's mean commutes with Eq. 10's projections, so it comes first.
        q, k = self.query(self.window_mean(x_t)), self.key(self.window_mean(x_v))
        return window_attention(q, k, self.value(x_v), x_v, self.norm.weight, self.norm.bias, self.window)

    def window_mean(self, x: Tensor) -> Tensor:
        """A partial window is averaged over the cells that it has.

        Not by `ceil_mode`: once compiled, its gradient is wrong in partial windows (torch 2.16).
        """
        padding = (0, -x.shape[-1] % self.window, 0, -x.shape[-2] % self.window)
        if not any(padding):
            return F.avg_pool2d(x, self.window)
        filled = F.avg_pool2d(F.pad(x.new_ones(1, 1, *x.shape[-2:]), padding), self.window)
        return F.avg_pool2d(F.pad(x, padding), self.window) / filled
