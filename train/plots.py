"""What a person wants to look at in a run, each as the bytes of an image file."""

import io
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from ..data.batches import Frames, Targets
from ..data.pairs import Pair
from ..data.splits import Example, Split
from ..eval.evaluate import Searched
from ..eval.scoring import Curve, verdicts
from ..infer.pictures import Mark, draw_marks
from ..infer.terminal import printable

GREEN, RED, YELLOW, GREY = "#39ff6a", "#ff4040", "#ffd400", "#b0b0b0"
SHOWN = 8  # Frames on a sheet.


def curves(history: list[dict[str, Any]]) -> bytes:
    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    epochs, last = [epoch["epoch"] for epoch in history], history[-1]
    for name in last["losses"]:
        left.plot(epochs, [epoch["losses"][name] for epoch in history], ".-", label=name)
    right.plot(epochs, [math.nan if x["AP50"] is None else x["AP50"] for x in history], ".-")
    left.set(xlabel="epoch", title="training loss", ylim=(0, None))
    right.set(xlabel="epoch", title=f"AP50 on {last['split']}", ylim=(0, 1))
    left.legend()
    return png(figure)


def precision(per_class: Sequence[Curve], classes: Sequence[str], threshold: float) -> bytes:
    figure = Figure(figsize=(5, 4), layout="constrained")
    axes = figure.subplots()
    lines = []
    for curve in per_class:
        chosen = np.flatnonzero(curve.scores >= threshold)[-1:].tolist()
        lines += axes.plot(curve.recall, curve.precision, "o-", markevery=chosen)
    axes.set(xlabel="recall", ylabel="precision", xlim=(0, 1), ylim=(0, 1.02))
    axes.set_title(f"IoU 0.5; the dots are at a score of {threshold:.2f}")
    for text in axes.legend(lines, map(printable, classes)).get_texts():
        text.set_parse_math(False)
    return png(figure)


def batch(frames: Frames, targets: Targets, classes: Sequence[str]) -> bytes:
    """Frames as the model is given them. Ignored boxes are grey."""
    pictures = []
    for index, (width, height) in enumerate(frames.extent[:SHOWN].tolist()):
        views = (x if x is None else x[index, :, :height, :width].movedim(0, -1).squeeze(-1) for x in frames[:2])
        pair = Pair(*(x if x is None else Image.fromarray(x.numpy(force=True)) for x in views))
        rows = zip(*(x[index].tolist() for x in targets[:4]), strict=True)
        marks = [
            Mark(box, classes[c], GREEN if counted else GREY) for box, c, counted, ignored in rows if counted or ignored
        ]
        pictures.append(draw_marks(pair, marks))
    return _sheet(pictures)


def labelled(examples: Sequence[Example], classes: Sequence[str]) -> bytes:
    pictures = []
    for pair, labels, _ in examples[:SHOWN]:
        rows = zip(labels.boxes, labels.classes, labels.ignored, strict=True)
        pictures.append(
            draw_marks(pair, [Mark(box, classes[c], GREY if ignored else GREEN) for box, c, ignored in rows])
        )
    return _sheet(pictures)


def worst_frames(split: Split, searched: Searched, threshold: float) -> bytes:
    """The frames with most mistakes: misses are red, false alarms yellow and hits green."""
    judged = verdicts(*searched, threshold, split.layout.protocol)
    pictures = []
    for index in np.argsort([-len(x.missed) - len(x.false) for x in judged], kind="stable")[:SHOWN].tolist():
        kinds = zip(judged[index], ("", "false", "missed"), (GREEN, YELLOW, RED), strict=True)
        marks = [Mark(box, text, colour) for boxes, text, colour in kinds for box in boxes]
        pictures.append(draw_marks(split.frames[index].load().pair, marks))
    return _sheet(pictures)


def png(figure: Figure) -> bytes:
    figure.savefig(file := io.BytesIO(), format="png")
    return file.getvalue()


def _sheet(pictures: Sequence[Image.Image]) -> bytes:
    width, height = (8 + max(sides) for sides in zip(*(x.size for x in pictures), strict=True))
    sheet = Image.new("RGB", (2 * width, math.ceil(len(pictures) / 2) * height), "white")
    for index, picture in enumerate(pictures):
        sheet.paste(picture, (index % 2 * width, index // 2 * height))
    sheet.save(file := io.BytesIO(), "JPEG", quality=90, subsampling=0)
    return file.getvalue()
