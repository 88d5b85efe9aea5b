"""Scoring a model on a split."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from ..data.labels import Labels
from ..data.splits import Example, Split, report_repairs
from ..data.threads import prefetch
from ..infer.engine import SCORING
from ..infer.predictor import Predictor, Ready
from ..infer.terminal import tracked
from .matching import Found, to_xywh
from .protocols import ProtocolName
from .scoring import score


class Loadable(Protocol):
    def load(self) -> Example: ...


class Searched(NamedTuple):
    """For each frame, in the original image's pixels."""

    truth: list[Labels]
    found: list[Found]


def evaluate(
    predictor: Predictor, split: Split, protocol: ProtocolName | None = None
) -> tuple[dict[str, Any], Split, Searched]:
    """Scores under the layout's own protocol, unless one is named; the split in the model's classes; what was found."""
    split = split.with_classes(predictor.classes)
    searched, repairs = search(predictor, split.frames)
    report_repairs(split, repairs)
    return score(*searched, split.classes, protocol or split.layout.protocol), split, searched


def search(predictor: Predictor, frames: Sequence[Loadable]) -> tuple[Searched, Counter[str]]:
    def load(frame: Loadable) -> tuple[tuple[Labels, Counter[str]], Ready]:
        pair, labels, repairs = frame.load()
        return (labels, repairs), predictor.prepare(pair)

    searched = Searched([], [])
    repaired: Counter[str] = Counter()
    loaded = tracked(prefetch(load, frames), len(frames), "scoring")
    for (labels, repairs), x in predictor.stream(loaded, len(frames), SCORING):
        searched.truth.append(labels)
        searched.found.append(Found(to_xywh(x.boxes), x.scores, x.class_ids))
        repaired += repairs
    return searched, repaired
