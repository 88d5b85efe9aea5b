"""Spectrum-spatial decoupled enhancement (QA²FDet Eq. 1-9)."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from einops import rearrange
from timm.layers import LayerNorm2d
from torch import Tensor, nn

from ..kernels import dct_pool
from .config import ModelConfig
from .layers import conv, cropped, depthwise, enlarged, normed

HEADS, WINDOW, EXPANSION = 4, 8, 2


class SDE(nn.Module):
    """Gates one view's two finest levels by the image's detail and by the third level."""

    def __init__(self, config: ModelConfig, image_channels: int, finest_stride: int) -> None:
        super().__init__()
        self.stride, self.sharpness = finest_stride, config.sharpness
        self.gamma_logit = nn.Parameter(torch.zeros(()))
        self.gates = nn.ModuleList(
            DetailGate(image_channels, config.channels, factor, config.sde_semantic) for factor in (4, 2)
        )
        self.refine = nn.ModuleList(
            Refinement(config.channels) if config.sde_refine else nn.Identity() for _ in self.gates
        )

    @property
    def gamma(self) -> Tensor:
        """Eq. 2's threshold, kept in (0, 1)."""
        return self.gamma_logit.sigmoid()

    def forward(self, image: Tensor, levels: Sequence[Tensor]) -> list[Tensor]:
        finest = dct_pool(image, self.gamma, self.stride, self.sharpness)  # Eq. 1-4
        details = finest, F.max_pool2d(finest, 2, ceil_mode=True)
        stages = zip(self.gates, self.refine, details, levels[:2], strict=True)
        return [*(refine(gate(f, detail, levels[2])) for gate, refine, detail, f in stages), *levels[2:]]


class DetailGate(nn.Module):
    """Eq. 5-7."""

    def __init__(self, image_channels: int, channels: int, factor: int, semantic: bool) -> None:
        super().__init__()
        self.factor = factor
        # A 1x1 convolution, as a matrix product: from one channel, a convolution's output would be planar.
        self.lift = nn.Linear(image_channels, channels)
        self.phi = normed(conv(channels, channels, bias=False), nn.ReLU()) if semantic else None

    def forward(self, f: Tensor, detail: Tensor, deep: Tensor) -> Tensor:
        logits = self.lift(detail.movedim(1, -1)).movedim(-1, 1)
        if self.phi is not None:
            logits = logits + enlarged(self.phi(deep), self.factor, f)
        return f * logits.sigmoid()


class Refinement(nn.Module):
    """Eq. 8-9. `expand` is C1 and C2 side by side."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden = EXPANSION * channels
        self.attention = WindowSelfAttention(channels)
        self.norm = LayerNorm2d(channels, eps=1e-5)
        self.expand = conv(channels, 2 * hidden)
        self.depthwise = depthwise(2 * hidden, 3)
        self.compress = conv(hidden, channels)

    def forward(self, f: Tensor) -> Tensor:
        z = self.norm(f + self.attention(f))
        first, second = self.depthwise(self.expand(z)).chunk(2, 1)
        return z + self.compress(first * F.gelu(second))


class WindowSelfAttention(nn.Module):
    """Four heads within 8x8 windows. Padding is never attended to."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.qkv = conv(channels, 3 * channels)
        self.out = conv(channels, channels)

    def forward(self, f: Tensor) -> Tensor:
        batch, _, height, width = f.shape
        padding = (0, -width % WINDOW, 0, -height % WINDOW)
        qkv, real = self.qkv(f), None
        if any(padding):
            qkv = F.pad(qkv, padding)
            real = F.pad(f.new_ones(batch, height, width, dtype=torch.bool), padding)
            real = rearrange(real, "b (h i) (w j) -> (b h w) 1 1 (i j)", i=WINDOW, j=WINDOW)
        q, k, v = rearrange(
            qkv, "b (part n d) (h i) (w j) -> (b h w) (i j) part n d", part=3, n=HEADS, i=WINDOW, j=WINDOW
        ).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, attn_mask=real)
        attended = rearrange(
            attended, "(b h w) n (i j) d -> b (h i) (w j) (n d)", b=batch, h=qkv.shape[2] // WINDOW, i=WINDOW
        )
        return self.out(cropped(attended.permute(0, 3, 1, 2), f))
