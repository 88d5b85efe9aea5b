"""From a run's flags to its data, its first weights, and the settings that a resumed run must repeat."""

import zlib
from dataclasses import asdict, replace
from typing import Any

import torch

from ..data.errors import InputError
from ..data.labels import fold_class
from ..data.registration import load_calibration
from ..data.splits import Split, open_split
from ..infer.terminal import say
from ..model.config import ModelConfig, preset
from ..model.detector import Detector
from .loader import hold_out
from .options import TrainOptions

# These may change when a run is resumed. A data set that has moved is known by its frames.
FREE = ("data", "out", "resume", "device", "compile", "accumulate", "cache_gb", "tensorboard", "json")


def open_splits(options: TrainOptions) -> tuple[Split, Split]:
    views = options.modality and ModelConfig(modality=options.modality).views
    calibration = load_calibration(options.calibration) if options.calibration else None
    training = open_split(options.data, "train", views, calibration)
    if options.holdout:
        return hold_out(training, options.holdout)
    return training, open_split(options.data, "val", training.views, calibration).with_classes(training.classes)


def choose_config(options: TrainOptions, start: Detector | None) -> ModelConfig:
    """The named preset, that of `--init` or `hybrid`."""
    return with_flags(start.config if start and not options.model else preset(options.model or "hybrid"), options)


def with_flags(config: ModelConfig, options: TrainOptions) -> ModelConfig:
    changes: dict[str, Any] = {name: getattr(options, name) for name in ("backbone", "channels", "size")}
    return replace(config, **{name: x for name, x in changes.items() if x is not None})


def for_data(config: ModelConfig, split: Split, options: TrainOptions) -> ModelConfig:
    modality: Any = "both" if len(split.views) == 2 else split.views[0]
    if options.model == "qa2fdet" and split.layout.protocol == "coco":
        config = replace(config, nms_iou=0.6)  # Its setting for VTUAV-det and VTSaR.
    return replace(config, classes=split.classes, modality=modality)


def settings_of(options: TrainOptions, config: ModelConfig, *splits: Split) -> dict[str, Any]:
    flags = {f"--{name}": x for name, x in asdict(options).items() if name not in FREE}
    flags["--init"] = options.init and options.init.name
    flags["--calibration"] = options.calibration and load_calibration(options.calibration).matrix.tolist()
    frames = [frame for split in splits for frame in split.frames]
    files = [[(path.name, path.stat().st_size) for path in x.paths if path] for x in frames]
    labels = [files, [(x.labels.boxes.tolist(), x.labels.classes.tolist(), x.labels.ignored.tolist()) for x in frames]]
    return {**flags, "config": asdict(config), "data": f"{len(frames)} frames, {zlib.crc32(repr(labels).encode()):08x}"}


@torch.no_grad()
def inherit(model: Detector, start: Detector) -> None:
    """Copy each tensor that has its name and shape in `start`. Classes are matched by name."""
    old, known = start.state_dict(), [fold_class(name) for name in start.config.classes]
    shared = [
        (row, known.index(name)) for row, name in enumerate(map(fold_class, model.config.classes)) if name in known
    ]
    same_classes = list(map(fold_class, model.config.classes)) == known
    fresh = []
    for name, x in model.state_dict().items():
        if name in old and ".classify." in name and x.shape[1:] == old[name].shape[1:]:
            for row, source in shared:
                x[row] = old[name][source]
        elif name in old and x.shape == old[name].shape and (same_classes or ".quality." not in name):
            x.copy_(old[name])
        else:
            fresh.append(name)
    if {name for name in model.state_dict() if ".backbone." in name} <= set(fresh):
        theirs = f"{start.config.backbone} on {' and '.join(start.config.views)}"
        raise InputError(f"--init has {theirs}, of which this model can use nothing: choose weights that match")
    say(f"From --init: {len(shared)} of {len(model.config.classes)} classes are known; {len(fresh)} tensors are new")
