"""Cross-layer fusion (COXNet Eq. 1-4)."""

from torch import Tensor, nn

from ..kernels import haar_merge, haar_split
from .config import ModelConfig
from .layers import conv, cropped, enlarged, normed


class CLFM(nn.Module):
    """Brings a coarser visible level up to a thermal one, and replaces its low band by a mix of both."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        c = config.channels
        self.source, self.wavelet = config.clfm_source, config.clfm == "wavelet"
        if self.source == "deconv":
            self.deconv = normed(nn.ConvTranspose2d(c, c, 2, 2, bias=False), nn.ReLU())
        if self.wavelet:
            self.low = normed(conv(2 * c, c, 3, dilation=2, bias=False), nn.ReLU())
            self.gate = normed(conv(2 * c, c, 3, bias=False))

    def forward(self, visible: Tensor, thermal: Tensor) -> Tensor:
        if self.source == "deconv":
            visible = cropped(self.deconv(visible), thermal)
        elif self.source == "bilinear":
            visible = enlarged(visible, 2, thermal, "bilinear")
        if not self.wavelet:
            return visible + thermal
        low, edges = haar_split(visible, thermal)  # Eq. 1-2
        return haar_merge(visible, self.low(low), self.gate(edges))  # Eq. 3-4
