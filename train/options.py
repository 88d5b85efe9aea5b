"""The settings of a training run, which are also the flags of `rgbtdet train`."""

import math
import os
from dataclasses import astuple, dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

import psutil

from ..data.errors import InputError
from ..model.config import Modality, Precision

RecipeName = Literal["modern", "paper"]


@dataclass(frozen=True)
class Augmentation:
    """Half of the frames are always mirrored, as in the papers. `--recipe modern` adds these."""

    zoom: float = 1.0
    """The most that a frame is enlarged, and then cropped, or reduced."""
    light: float = 0.0
    """The most that the logarithm of a view's gamma or gain changes."""
    shift: float = 0.0
    """The most that the visible view moves on its own, in input widths, and never over 32 px."""
    drop: float = 0.0
    """The share of frames with a black visible view. Half as many have a black thermal one."""
    paste: float = 0.0
    """The share of frames that get the tiny boxes of another."""
    invert: float = 0.0
    """The share of frames whose thermal view becomes black-hot."""
    sensor: float = 0.0
    """The share of thermal views that are blurred or sharpened, windowed anew, and given noise and stripes."""
    crop: float = 1.0
    """Learn from a window of this share of each side, mostly placed on a box. 0.5 makes a step four times as cheap."""


MODERN = Augmentation(shift=0.05, drop=0.1)


@dataclass(frozen=True)
class TrainOptions:
    """Train a detector, scoring it after each epoch."""

    data: Path
    """A data set's folder, as downloaded, or a .toml file that describes one."""
    out: Path
    """The run's folder. One that holds an earlier run is refused, unless it is resumed."""
    model: str | None = None
    """baseline, qa2fdet, coxnet, coxnet-p2, hybrid or hybrid-lite. By default hybrid, or the model of --init."""
    backbone: str | None = None
    """Any timm backbone with a feature pyramid. By default resnet50, but for hybrid-lite."""
    channels: int | None = None
    """Width of the pyramid and the head. The papers have 256, and hybrid 128."""
    size: tuple[int, int] | None = None
    """Width and height of the input. The presets have 640 512."""
    epochs: int | None = None
    """By default 12."""
    minutes: float | None = None
    """Fit the whole schedule into this time, in place of --epochs."""
    score_every: int = 1
    """Score and save after so many epochs, and at the end."""
    recipe: RecipeName = "modern"
    """modern: AdamW with cosine decay. paper: the papers' SGD schedule."""
    batch: int = 8
    """Frames in a step, over all processes."""
    accumulate: int = 1
    """Take each step in this many parts, to save memory."""
    seed: int = 0
    modality: Modality | None = None
    """The views to learn from. By default, those that the data set has."""
    calibration: Path | None = None
    """From `rgbtdet calibrate`, for views that do not show the same field of view."""
    pretrained: bool = True
    """Start the backbones from ImageNet weights, which are downloaded once."""
    learn_statistics: bool = False
    """Let the batch norms of pretrained backbones follow the data. The papers freeze them."""
    init: Path | None = None
    """Start from these weights. Their classes may differ."""
    resume: bool = False
    """Go on with the run in --out, if there is one."""
    lr: float | None = None
    """Peak learning rate, in place of the recipe's."""
    augment: Augmentation = MODERN
    average: float = 0.0
    """Score and save an average of the weights over about this share of the steps so far."""
    holdout: float = 0.0
    """Pick `best` on this fraction of train, held out, and not on val. QA²FDet uses 0.1."""
    device: str = "auto"
    """auto, cpu, cuda or cuda:N."""
    precision: Precision = "auto"
    """auto is bf16 where it is native; else fp16 on a GPU and fp32 on a CPU."""
    compile: bool | None = None
    """Use torch.compile. By default, on a GPU."""
    cache_gb: float | None = None
    """Memory for decoded frames, in each process. By default they share a quarter of the machine's."""
    tensorboard: bool = False
    """Also log to TensorBoard, which is the extra of that name."""

    @property
    def augmentation(self) -> Augmentation:
        return Augmentation() if self.recipe == "paper" else self.augment

    @property
    def cache_bytes(self) -> float:
        share = psutil.virtual_memory().total / 4 / int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        return share if self.cache_gb is None else self.cache_gb * 2**30

    def check(self) -> None:
        rules = {
            "--epochs must be 1 or more": self.epochs is None or self.epochs >= 1,
            "--minutes must be above 0": self.minutes is None or 0 < self.minutes < math.inf,
            "give --epochs or --minutes, not both": self.epochs is None or self.minutes is None,
            "--score-every must be 1 or more": self.score_every >= 1,
            "--accumulate must be 1 or more": self.accumulate >= 1,
            "--cache-gb must be 0 or more": self.cache_gb is None or self.cache_gb >= 0,
            "--tensorboard needs `pip install tensorboard`": not self.tensorboard or find_spec("tensorboard"),
            "--batch must be 1 or more": self.batch >= 1,
            "--seed must be from 0 to 2^63 - 1": 0 <= self.seed < 2**63,
            "--lr must be above 0": self.lr is None or 0 < self.lr < math.inf,
            "--augment.zoom must be from 1 to 4": 1 <= self.augment.zoom <= 4,
            "--augment.crop must be from 0.25 to 1": 0.25 <= self.augment.crop <= 1,
            "--augment.drop must be from 0 to 0.5": 0 <= self.augment.drop <= 0.5,
            "--average, --augment.light, .shift, .paste, .invert and .sensor must be from 0 to 1": all(
                0 <= x <= 1 for x in (self.average, *astuple(self.augment)[1:])
            ),
            "--recipe paper only mirrors: leave out --augment": self.recipe != "paper" or self.augment == MODERN,
            "--holdout must be a fraction below 1": 0 <= self.holdout < 1,
        }
        if broken := [rule for rule, holds in rules.items() if not holds]:
            raise InputError("; ".join(broken))
