"""Weights files: safetensors that carry all that is needed to rebuild and use the model."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from ..data.errors import InputError
from ..data.tensor_files import read_tensors, write_tensors
from .config import ModelConfig
from .detector import Detector

FORMAT_VERSION = 1
KEY = "rgbtdet"
STARTER = Path(__file__).with_name("starter.safetensors")


class Weights(NamedTuple):
    model: Detector
    max_scale: float  # The most that training enlarged a frame; at least 1.
    training: dict[str, Any]  # How the weights came about. Nothing depends on it.
    threshold: float | None = None  # The score with the best F1 in validation, if anything was found there.
    min_scale: float = 1.0  # The most that training reduced a frame; at most 1. Larger frames are tiled at this.


def save_weights(path: Path, weights: Weights) -> None:
    if not _is_finite(weights.model):
        raise InputError(f"the weights stopped being finite, so {path} is left as it was: lower --lr")
    header = {
        "format_version": FORMAT_VERSION,
        "config": asdict(weights.model.config),
        "max_scale": weights.max_scale,
        "min_scale": weights.min_scale,
        "training": weights.training,
        "threshold": weights.threshold,
    }
    write_tensors(path, weights.model.state_dict(), KEY, header)


def load_weights(path: Path) -> Weights:
    """The model on the CPU, in evaluation mode. No code is run from the file, and no network is used."""
    remedy = "give a best.safetensors or last.safetensors from `rgbtdet train`"
    header, tensors = read_tensors(path, KEY, FORMAT_VERSION, remedy)
    try:
        fields: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in header["config"].items()}
        model = Detector(ModelConfig(**fields))
        model.load_state_dict(tensors)
        low, high, threshold = float(header.get("min_scale", 1)), float(header["max_scale"]), header.get("threshold")
        weights = Weights(model.eval(), high, dict(header["training"]), threshold, low)
        possible = 0 < low <= 1 <= high < math.inf and 0 <= (threshold or 0) <= 1
    except InputError as error:
        raise InputError(f"{path} cannot be loaded: {error}") from error
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged, for its tensors and its header disagree: {remedy}") from error
    if not possible or not _is_finite(model):
        raise InputError(f"{path} is damaged, for it holds impossible values: {remedy}")
    return weights


def _is_finite(model: Detector) -> bool:
    return all(x.sum().isfinite() for x in model.state_dict().values())
