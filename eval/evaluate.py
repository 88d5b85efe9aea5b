"""Scoring a model on a split."""

from collections import Counter
from typing import Any

from ..data.batches import prefetch
from ..data.labels import Labels
from ..data.layouts import Frame, Split, report_repairs
from ..infer.engine import SCORING
from ..infer.predictor import Predictor
from ..infer.terminal import tracked
from ..infer.transfer import Prepared
from .protocols import ProtocolName
from .scoring import Found, score, to_xywh


def evaluate(predictor: Predictor, split: Split, protocol: ProtocolName | None = None) -> dict[str, Any]:
    """Scores in the original images' pixels, under the layout's own protocol unless one is named."""
    split = split.with_classes(predictor.classes)

    def load(frame: Frame) -> tuple[tuple[Labels, Counter[str]], Prepared]:
        pair, labels, repairs = frame.load()
        return (labels, repairs), predictor.prepare(pair)

    truth: list[Labels] = []
    found: list[Found] = []
    repaired: Counter[str] = Counter()
    frames = tracked(prefetch(load, split.frames), len(split.frames), "scoring")
    for (labels, repairs), x in predictor.stream(frames, len(split.frames), SCORING):
        found.append(Found(to_xywh(x.boxes), x.scores, x.class_ids))
        truth.append(labels)
        repaired += repairs
    report_repairs(split, repaired)
    return score(truth, found, split.classes, protocol or split.layout.protocol)
