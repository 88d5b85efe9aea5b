"""Find tiny people in paired visible and thermal drone images.

>>> detector = rgbtdet.load("best.safetensors")
>>> found = detector(visible="a.jpg", thermal="b.jpg")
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
    weights: str | os.PathLike[str], *, device: str = "auto", precision: Precision = "auto", compile: bool | None = None
) -> Predictor:
    """The detector in a weights file, ready to be called on images.

    By default it runs on a GPU if there is one, and in bfloat16 where that is native. It pauses to compile once it
    has enough frames to repay that. `compile=True` does so in the first call, and `compile=False` never.
    """
    from rgbtdet.infer.fast import FastEngine
    from rgbtdet.infer.predictor import Predictor
    from rgbtdet.model.speed import choose_speed
    from rgbtdet.model.weights import load_weights

    speed = choose_speed(device, precision)
    model, max_scale, _, threshold = load_weights(Path(weights))
    return Predictor(FastEngine(model, speed, compile), max_scale, threshold)
