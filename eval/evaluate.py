"""Scoring a model on a split."""

from collections import Counter
from itertools import batched
from typing import Any

from ..data.batches import prefetch
from ..data.labels import Labels
from ..data.layouts import Frame, Split, report_repairs
from ..infer.predictor import Predictor, Prepared
from ..infer.select import SCORING
from ..infer.terminal import tracked
from .protocols import ProtocolName
from .scoring import Found, score, to_xywh


def evaluate(predictor: Predictor, split: Split, protocol: ProtocolName | None = None) -> dict[str, Any]:
    """Scores in the original images' pixels, under the layout's own protocol unless one is named."""
    split = split.with_classes(predictor.classes)

    def load(frame: Frame) -> tuple[Prepared, Labels, Counter[str]]:
        pair, labels, repairs = frame.load()
        return predictor.prepare(pair), labels, repairs

    truth: list[Labels] = []
    found: list[Found] = []
    repaired: Counter[str] = Counter()
    for batch in batched(tracked(prefetch(load, split.frames), len(split.frames), "scoring"), predictor.batch):
        frames, labels, repairs = zip(*batch, strict=True)
        found += [Found(to_xywh(x.boxes), x.scores, x.class_ids) for x in predictor.detect(frames, SCORING)]
        truth += labels
        repaired = sum(repairs, repaired)
    report_repairs(split, repaired)
    return score(truth, found, split.classes, protocol or split.layout.protocol)
