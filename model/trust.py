"""Trust-weighted fusion, which is ours: each cell takes more from the view that shows it better."""

from torch import Tensor, nn

from .layers import conv, initialised


class Trust(nn.Module):
    """Each view rates its own features. The visible one starts with an eighth of the weight, and earns the rest."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.rate_visible = initialised(conv(channels, 1, 3), std=0.001, bias=-1)
        self.rate_thermal = initialised(conv(channels, 1, 3), std=0.001, bias=1)

    def share(self, visible: Tensor, thermal: Tensor) -> Tensor:
        """The visible view's weight in each cell."""
        return (self.rate_visible(visible) - self.rate_thermal(thermal)).sigmoid()

    def forward(self, visible: Tensor, thermal: Tensor) -> Tensor:
        return thermal + self.share(visible, thermal) * (visible - thermal)
