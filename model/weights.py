"""Weights files: safetensors that carry all that is needed to rebuild and use the model."""

import json
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
from safetensors import SafetensorError, safe_open

from ..data.errors import InputError
from ..data.files import write_atomically
from .config import ModelConfig
from .detector import Detector

FORMAT_VERSION = 1
KEY = "rgbtdet"


class Weights(NamedTuple):
    model: Detector
    max_scale: float  # The most that training enlarged a frame; at least 1.
    training: dict[str, Any]  # How the weights came about. Nothing depends on it.


def save_weights(path: Path, weights: Weights) -> None:
    if not _is_finite(weights.model):
        raise InputError(f"the weights stopped being finite, so {path} is left as it was: lower --lr")
    header = {
        "format_version": FORMAT_VERSION,
        "config": asdict(weights.model.config),
        "max_scale": weights.max_scale,
        "training": weights.training,
    }
    # A copy of each: some backbones share a tensor between names, which safetensors refuses.
    tensors = {name: x.to("cpu", copy=True).contiguous() for name, x in weights.model.state_dict().items()}
    write_atomically(path, safetensors.torch.save(tensors, {KEY: json.dumps(header)}))


def load_weights(path: Path) -> Weights:
    """The model on the CPU, in evaluation mode. No code is run from the file, and no network is used."""
    remedy = "give a best.safetensors or last.safetensors from `rgbtdet train`"
    if not path.is_file():
        raise InputError(f"{path} {'is not a file' if path.exists() else 'does not exist'}: {remedy}")
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
    except SafetensorError as error:
        raise InputError(f"{path} is not a safetensors file, or is cut short: {remedy}") from error
    if KEY not in metadata:
        raise InputError(f"{path} holds weights that are not rgbtdet's: {remedy}")
    try:
        header = json.loads(metadata[KEY])
        if (version := header["format_version"]) > FORMAT_VERSION:
            raise InputError(f"it has format version {version}, newer than {FORMAT_VERSION}: upgrade rgbtdet")
        fields: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in header["config"].items()}
        model = Detector(ModelConfig(**fields))
        model.load_state_dict(safetensors.torch.load_file(path))
        weights = Weights(model.eval(), float(header["max_scale"]), dict(header["training"]))
    except InputError as error:
        raise InputError(f"{path} cannot be loaded: {error}") from error
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged, for its tensors and its header disagree: {remedy}") from error
    if not 1 <= weights.max_scale < math.inf or not _is_finite(model):
        raise InputError(f"{path} is damaged, for it holds impossible values: {remedy}")
    return weights


def _is_finite(model: Detector) -> bool:
    return all(x.sum().isfinite() for x in model.state_dict().values())
