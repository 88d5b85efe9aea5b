"""Find tiny people in paired visible and thermal drone images.

>>> detector = rgbtdet.load()  # Or rgbtdet.load("best.safetensors"), which may take visible= too.
>>> found = detector(thermal="b.jpg")
>>> found.boxes, found.scores, found.labels
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from rgbtdet.data.errors import InputError, InputNotice

if TYPE_CHECKING:
    from rgbtdet.infer.predictor import Predictor
    from rgbtdet.model.config import Precision

__all__ = ["InputError", "InputNotice", "load"]


def load(
    weights: str | os.PathLike[str] | None = None,
    *,
    device: str = "auto",
    precision: Precision = "auto",
    compile: bool | None = None,
    calibration: str | os.PathLike[str] | None = None,
    tile: bool = True,
) -> Predictor:
    """The detector in a weights file, ready to be called on images. By default, the thermal-only starter weights.

    It runs on a GPU if there is one, and in bfloat16 where that is native. It pauses to compile once it has enough
    frames to repay that: `compile=True` does so in the first call, and `compile=False` never. `calibration` is a
    file from `rgbtdet calibrate`. Without `tile`, a large frame is shrunk to the model's input.
    """
    from rgbtdet.data.registration import load_calibration
    from rgbtdet.infer.fast import FastEngine
    from rgbtdet.infer.predictor import Predictor
    from rgbtdet.model.speed import choose_speed
    from rgbtdet.model.weights import STARTER, load_weights

    speed = choose_speed(device, precision)
    cameras = None if calibration is None else load_calibration(Path(calibration))
    model, max_scale, _, threshold, min_scale = load_weights(STARTER if weights is None else Path(weights))
    return Predictor(FastEngine(model, speed, compile), max_scale, threshold, min_scale if tile else None, cameras)
