"""A detector: two streams, the fusion stages of each level, and one head."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..data.batches import Frames
from ..data.errors import InputError
from ..kernels.runtime import ceil_div
from .aam import AAM
from .ccm import CCM
from .clfm import CLFM
from .coding import BoxCoding
from .config import ModelConfig
from .dsr import DSR
from .grid import Grid
from .gsa import GSA, STRIDE, Shift
from .head import Head, Maps, Predictions, collect
from .layers import Concatenate
from .pgf import PGF
from .qpe import QPE
from .sde import SDE
from .streams import DEEPEST_STAGE, FPN, Backbone
from .trust import Trust

# ImageNet's mean and deviation; the thermal view takes their averages.
STATISTICS = {"visible": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)), "thermal": ((0.449,), (0.226,))}


class Output(NamedTuple):
    head: Predictions
    grid: Grid
    priors: list[Predictions]  # QPE's, one for each view that was given.
    fused: list[Tensor]
    thermal: list[Tensor] | None
    shift: Shift | None = None


class Pyramid(NamedTuple):
    levels: list[Tensor]
    stages: dict[int, Tensor]  # The backbone's, by stride.


class Stream(nn.Module):
    """One view, from uint8 canvases to its enhanced pyramid."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, config: ModelConfig, view: str, pretrained: bool) -> None:
        super().__init__()
        for name, values in zip(("mean", "deviation"), STATISTICS[view], strict=True):
            self.register_buffer(name, 255 * torch.tensor(values).view(-1, 1, 1), persistent=False)
        strides = config.visible_strides if view == "visible" else config.strides
        stages = [stride for stride in strides if stride <= DEEPEST_STAGE]
        self.backbone = Backbone(config.backbone, len(self.mean), stages, padded(*config.size), pretrained)
        self.fpn = FPN(self.backbone.widths, config.channels, len(strides), config.fpn_norm)
        self.sde = SDE(config, len(self.mean), strides[0]) if config.sde else None
        self.skips_black = config.trust and config.fuses

    def forward(self, canvas: Tensor, extent: Tensor) -> Pyramid:
        image = self.normalise(canvas, extent)
        stages = self.backbone(image)
        levels = self.fpn(stages)
        levels = levels if self.sde is None else self.sde(image, levels)
        if self.skips_black:  # A black picture counts as a missing one, so that dropping a view trains for both.
            lit = (canvas * self.inside(canvas, extent)).amax((1, 2, 3), keepdim=True) > 0
            levels = [f * lit for f in levels]
        return Pyramid(levels, dict(zip(self.backbone.strides, stages, strict=True)))

    @staticmethod
    def inside(canvas: Tensor, extent: Tensor) -> Tensor:
        y, x = (torch.arange(length, device=canvas.device) for length in canvas.shape[-2:])
        return (x < extent[:, 0, None, None, None]) & (y[:, None] < extent[:, 1, None, None, None])

    def normalise(self, canvas: Tensor, extent: Tensor) -> Tensor:
        """Standardised, with zeros outside each picture and on to a size that every stage divides."""
        height, width = canvas.shape[-2:]
        image = (canvas - self.mean) / self.deviation * self.inside(canvas, extent)
        full_width, full_height = padded(width, height)
        return F.pad(image, (0, full_width - width, 0, full_height - height))


def padded(width: int, height: int) -> tuple[int, int]:
    return width + -width % DEEPEST_STAGE, height + -height % DEEPEST_STAGE


class Fusion(nn.Module):
    """One level's stages, in the order they run. Those that the config leaves out are None."""

    def __init__(self, config: ModelConfig, level: int, coding: BoxCoding) -> None:
        super().__init__()
        c = config.channels
        self.clfm = CLFM(config) if config.clfm != "none" else None
        self.qpe = nn.ModuleDict({view: QPE(c, len(config.classes), coding) for view in config.views if config.qpe})
        self.ccm = CCM(c, config.ccm_window) if config.ccm else None
        self.aam = AAM(config, level) if config.aam != "none" else None
        self.merge: nn.Module
        if config.pgf != "none":
            self.merge = PGF(c, quality=config.pgf != "difference", difference=config.pgf != "quality")
        else:
            self.merge = Trust(c) if config.trust else Concatenate(c)
        self.dsr = DSR(c) if config.dsr else None

    def forward(self, visible: Tensor, thermal: Tensor, views: list[str]) -> tuple[Tensor, dict[str, Maps]]:
        if self.clfm is not None:
            visible = self.clfm(visible, thermal)
        features = {"visible": visible, "thermal": thermal}
        priors = {view: qpe(features[view]) for view, qpe in self.qpe.items() if view in views}
        if self.ccm is not None:
            visible = self.ccm(visible, thermal)
        if self.aam is not None:
            visible = self.aam(visible, thermal)
        if isinstance(self.merge, PGF):
            unseen = torch.zeros_like(thermal[:, :1], dtype=torch.float32)
            fused = self.merge(visible, thermal, *(priors[v].quality if v in priors else unseen for v in features))
        else:
            fused = self.merge(visible, thermal)
        return (fused if self.dsr is None else self.dsr(fused)), priors


class Detector(nn.Module):
    def __init__(self, config: ModelConfig, pretrained: bool = False) -> None:
        super().__init__()
        self.config = config
        self.streams = nn.ModuleDict({view: Stream(config, view, pretrained) for view in config.views})
        head = Head(config)
        self.gsa = None
        if config.gsa and config.modality == "both":
            backbone: Any = self.streams["thermal"].backbone
            self.gsa = GSA(backbone.widths[backbone.strides.index(STRIDE)], config.gsa)
        fused = range(len(config.strides) * config.fuses)
        self.fusion = nn.ModuleList(Fusion(config, level, head.coding) for level in fused)
        self.head = head

    def freeze(self, pretrained: bool, learn_statistics: bool = False) -> None:
        """Before training: pretrained backbones keep their statistics, and the visible one its first stage."""
        for view, stream in self.streams.items():
            assert isinstance(stream, Stream)
            stream.backbone.freeze(
                statistics=pretrained and not learn_statistics, stem=pretrained and view == "visible"
            )

    def forward(self, frames: Frames) -> Output:
        canvases = {"visible": frames.visible, "thermal": frames.thermal}
        given = {view: x for view, x in canvases.items() if x is not None and view in self.streams}
        if not given:
            raise InputError(f"this model needs the {self.config.modality} view")
        results = {view: self.streams[view](canvas, frames.extent) for view, canvas in given.items()}
        pyramids, shift = {view: x.levels for view, x in results.items()}, None
        if self.gsa is not None and len(given) == 2:
            shift = self.gsa(*(x.stages[STRIDE] for x in results.values()))
            pyramids["visible"] = list(map(shift.undo, pyramids["visible"], self.config.visible_strides))
        views = list(pyramids)
        if self.config.fuses:
            visible = pyramids.get("visible") or self.blank(frames.thermal, pyramids, self.config.visible_strides)
            thermal = pyramids.get("thermal") or self.blank(frames.visible, pyramids, self.config.strides)
            levels = [fusion(v, t, views) for fusion, v, t in zip(self.fusion, visible, thermal, strict=True)]
        else:
            levels = [(f, {}) for f in pyramids[views[0]]]
        fused = [f for f, _ in levels]
        grid, coding = Grid(fused, self.config.strides), self.head.coding
        supervised = levels[0][1] if self.training else {}
        priors = [collect([maps[view] for _, maps in levels], coding, grid) for view in supervised]
        return Output(collect(self.head(fused), coding, grid), grid, priors, fused, pyramids.get("thermal"), shift)

    @staticmethod
    def blank(canvas: Tensor | None, pyramids: dict[str, list[Tensor]], strides: tuple[int, ...]) -> list[Tensor]:
        """The zeros that stand for a missing view, given the other view's canvas and pyramid."""
        assert canvas is not None
        like = next(iter(pyramids.values()))[-1]
        width, height = padded(canvas.shape[-1], canvas.shape[-2])
        shapes = [(len(like), ceil_div(height, s), ceil_div(width, s), like.shape[1]) for s in strides]
        return [like.new_zeros(shape).permute(0, 3, 1, 2) for shape in shapes]
