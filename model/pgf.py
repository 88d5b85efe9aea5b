"""Prior-informed gated fusion (QA²FDet Eq. 17-22)."""

import torch
from torch import Tensor, nn

from .layers import Concatenate, conv


def quality_weights(q_visible: Tensor, q_thermal: Tensor) -> tuple[Tensor, ...]:
    """Eq. 17, with the extremes of each image over both maps."""
    both = torch.cat([q_visible, q_thermal], 1)
    low, high = both.amin((1, 2, 3), keepdim=True), both.amax((1, 2, 3), keepdim=True)
    return ((both - low) / (high - low + 1e-6)).chunk(2, 1)


class Denoise(nn.Module):
    """Eq. 18: channel attention, then spatial attention, as in CBAM."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden = max(channels // 16, 8)
        self.channel = nn.Sequential(nn.Linear(channels, hidden), nn.ReLU(), nn.Linear(hidden, channels))
        self.spatial = conv(2, 1, 7)

    def forward(self, f: Tensor) -> Tensor:
        f = f * self.channel(torch.stack([f.mean((2, 3)), f.amax((2, 3))])).sum(0).sigmoid()[..., None, None]
        return f * self.spatial(torch.stack([f.mean(1), f.amax(1)], -1).movedim(-1, 1)).sigmoid()


class Gate(nn.Module):
    """One view's gate in [-1, 1] (Eq. 19-21). Either of its two cues may be left out."""

    def __init__(self, channels: int, difference: bool) -> None:
        super().__init__()
        self.phi = conv(2 * channels, channels) if difference else None
        self.mlp = nn.Sequential(conv(channels, channels), nn.ReLU(), conv(channels, channels))

    def forward(self, own: Tensor, other: Tensor, quality: Tensor | None) -> Tensor:
        cue = torch.zeros_like(own) if self.phi is None else self.phi(torch.cat([own, own - other], 1)).sigmoid()
        if quality is not None:
            cue = cue + quality.to(cue.dtype)
        return 2 * self.mlp(cue).sigmoid() - 1


class PGF(nn.Module):
    def __init__(self, channels: int, quality: bool, difference: bool) -> None:
        super().__init__()
        self.uses_quality = quality
        self.denoise = nn.ModuleList(Denoise(channels) if difference else nn.Identity() for _ in range(2))
        self.gates = nn.ModuleList(Gate(channels, difference) for _ in range(2))
        self.merge = Concatenate(channels)

    def forward(self, visible: Tensor, thermal: Tensor, q_visible: Tensor, q_thermal: Tensor) -> Tensor:
        weights = quality_weights(q_visible, q_thermal) if self.uses_quality else (None, None)
        clean = self.denoise[0](visible), self.denoise[1](thermal)
        w_visible, w_thermal = (gate(clean[m], clean[1 - m], weights[m]) for m, gate in enumerate(self.gates))
        return self.merge(visible * w_visible.exp(), thermal * w_thermal.exp())  # Eq. 22
