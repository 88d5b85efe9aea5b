"""A frame's views side by side, with its boxes."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ..data.pairs import Pair
from .predictor import Detections
from .terminal import printable

COLOURS = ("#39ff6a", "#ffd400", "#3fd2ff", "#ff6ad5", "#ff8c3a", "#b59cff")
MIN_WIDTH, MAX_WIDTH, GAP = 640, 2048, 4


class Mark(NamedTuple):
    box: Sequence[float]
    text: str
    colour: str


def draw(pair: Pair, found: Detections, size: tuple[int, int] | None = None) -> Image.Image:
    """`size` is that of the picture that the boxes are for, if not the pair's."""
    boxes = found.boxes * np.tile(np.divide(pair.size, size or pair.size), 2)
    rows = zip(boxes.tolist(), found.scores, found.labels, found.class_ids, strict=True)
    return draw_marks(
        pair, [Mark(box, f"{name} {score:.2f}", COLOURS[i % len(COLOURS)]) for box, score, name, i in rows]
    )


def draw_marks(pair: Pair, marks: Sequence[Mark]) -> Image.Image:
    """Small frames are enlarged, and boxes stand just clear of what they mark, so that tiny people stay in sight."""
    scale = min(max(1, MIN_WIDTH // max(pair.size)), MAX_WIDTH / max(pair.size))
    width, height = (max(round(side * scale), 1) for side in pair.size)
    views = [image for image in pair if image]
    sheet = Image.new("RGB", ((width + GAP) * len(views) - GAP, height), "white")
    for number, view in enumerate(views):
        panel = view.resize((width, height), Image.Resampling.BILINEAR).convert("RGB")
        pen = ImageDraw.Draw(panel)
        for box, label, colour in marks:
            x1, y1, x2, y2 = (side * scale + gap for side, gap in zip(box, (-2, -2, 1, 1), strict=True))
            text = printable(label)
            pen.rectangle((x1, y1, x2, y2), outline=colour)
            if text:
                tag = _tag(text, colour)
                panel.paste(
                    tag, (round(max(min(x1, width - tag.width), 0)), round(y1 - 15 if y1 >= 15 else y2 + 1)), tag
                )
        sheet.paste(panel, (number * (width + GAP), 0))
    return sheet


@lru_cache(1024)  # Outlined text takes longer than all the rest of a picture.
def _tag(text: str, colour: str) -> Image.Image:
    font = ImageFont.load_default(12)
    tag = Image.new("RGBA", (int(font.getlength(text)) + 3, 16))
    ImageDraw.Draw(tag).text((1, 0), text, colour, font, stroke_width=1, stroke_fill="black")
    return tag
