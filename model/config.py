"""What a detector is made of. Every preset, and every ablation row of the papers, is a `ModelConfig`."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Literal, get_args, get_origin, get_type_hints

from ..data.errors import InputError

Modality = Literal["both", "thermal", "visible"]
Similarity = Literal["iou", "giou", "siwd", "geoshape"]
Rule = Literal["atss", "ranked", Similarity]
Precision = Literal["auto", "fp32", "fp16", "bf16"]
MIN_SIDE, MAX_SIDE = 64, 4096


@dataclass(frozen=True)
class ModelConfig:
    """The defaults are the `baseline` preset."""

    classes: tuple[str, ...] = ("person", "rider", "crowd")
    size: tuple[int, int] = (640, 512)  # Width and height of the input.
    modality: Modality = "both"
    backbone: str = "resnet50"
    channels: int = 256
    strides: tuple[int, ...] = (8, 16, 32, 64)

    # QA²FDet's stages.
    sde: bool = False
    sde_semantic: bool = True
    sde_refine: bool = True
    sharpness: float = 1.0
    ccm: bool = False
    ccm_window: int = 4
    qpe: bool = False
    pgf: Literal["none", "quality", "difference", "both"] = "none"

    # COXNet's stages.
    clfm: Literal["none", "add", "wavelet"] = "none"
    clfm_source: Literal["same", "bilinear", "deconv"] = "deconv"  # All but `same` read the level above.
    aam: Literal["none", "offsets", "similarity", "fixed"] = "none"
    reach: float = 1.0
    dsr: bool = False

    # Ours.
    fpn_norm: bool = False
    gsa: int = 0  # How far the visible view may be moved as a whole, in pixels.
    trust: bool = False  # In place of PGF or concatenation. A model of one view then has no fusion at all.

    head: Literal["gfl", "delta", "signed"] = "gfl"
    tower: Literal["two", "one"] = "two"
    tower_depth: int = 4
    assignment: Rule = "atss"
    centerness: bool = True
    kl_weight: float = 0.0
    nms_iou: float = 0.3

    def __post_init__(self) -> None:
        for name, kind in get_type_hints(ModelConfig).items():
            if get_origin(kind) is Literal and getattr(self, name) not in get_args(kind):
                raise InputError(f"{name} is {getattr(self, name)!r}: choose from {', '.join(get_args(kind))}")
        doubling = all(coarse == 2 * fine for fine, coarse in pairwise(self.strides))
        rules = {
            "classes must name at least one class": len(self.classes) > 0,
            f"size must be {MIN_SIDE} to {MAX_SIDE} pixels a side, not {self.size}": (
                len(self.size) == 2 and all(MIN_SIDE <= side <= MAX_SIDE for side in self.size)
            ),
            f"channels must be a multiple of 8 from 8 to 1024, not {self.channels}": (
                self.channels in range(8, 1025, 8)
            ),
            f"strides must be 3 to 6 values that double from 4 or 8, not {self.strides}": (
                len(self.strides) in range(3, 7) and self.strides[0] in (4, 8) and doubling
            ),
            "gsa must be a multiple of 8 from 0 to 128": self.gsa in range(0, 129, 8),
            "gsa needs the visible view at stride 8": not self.gsa or self.visible_strides[0] <= 8,
            "trust takes the place of pgf: choose one": not self.trust or self.pgf == "none",
            "ccm_window must be 1 to 32": self.ccm_window in range(1, 33),
            "tower_depth must be 0 to 16": self.tower_depth in range(17),
            "nms_iou must be between 0 and 1": 0 < self.nms_iou <= 1,
            "pgf needs qpe for its quality weights": self.qpe or self.pgf in ("none", "difference"),
        }
        for rule, holds in rules.items():
            if not holds:
                raise InputError(rule)

    @property
    def views(self) -> tuple[str, ...]:
        return ("visible", "thermal") if self.modality == "both" else (self.modality,)

    @property
    def fuses(self) -> bool:
        return self.modality == "both" or not self.trust

    @property
    def visible_strides(self) -> tuple[int, ...]:
        cross_layer = self.fuses and self.clfm != "none" and self.clfm_source != "same"
        return tuple(2 * stride for stride in self.strides) if cross_layer else self.strides


BASELINE = ModelConfig()
QA2FDET = ModelConfig(
    strides=(8, 16, 32, 64, 128),
    sde=True,
    ccm=True,
    qpe=True,
    pgf="both",
    head="delta",
    assignment="siwd",
    centerness=False,
)
COXNET = ModelConfig(clfm="wavelet", aam="offsets", dsr=True, assignment="geoshape", kl_weight=0.1)
HYBRID = ModelConfig(
    channels=128,
    strides=(4, 8, 16, 32),
    sde=True,
    sde_refine=False,
    fpn_norm=True,
    gsa=32,
    clfm="wavelet",
    ccm=True,
    trust=True,
    head="signed",
    tower="one",
    tower_depth=2,
    assignment="ranked",
    centerness=False,
    nms_iou=0.5,
)

PRESETS = {
    "baseline": BASELINE,
    "qa2fdet": QA2FDET,
    "coxnet": COXNET,
    "coxnet-p2": replace(COXNET, strides=(4, 8, 16, 32, 64)),
    "hybrid": HYBRID,
    "hybrid-lite": replace(HYBRID, backbone="mobilenetv4_conv_small", channels=48),
}


def preset(name: str, **changes: Any) -> ModelConfig:
    """A preset with the changes that are not None."""
    if name not in PRESETS:
        raise InputError(f"there is no preset '{name}': choose from {', '.join(PRESETS)}")
    return replace(PRESETS[name], **{key: value for key, value in changes.items() if value is not None})


def miniature(config: ModelConfig) -> ModelConfig:
    """The same stages at a size for tests and rehearsals."""
    strides = config.strides[:3] if config.gsa else (8, 16, 32)
    return replace(config, backbone="test_resnet", channels=16, size=(96, 64), strides=strides, tower_depth=1)
