"""Average precision under either protocol."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..data.labels import Labels
from .matching import Found, Matching, match
from .protocols import PROTOCOLS, ProtocolName

RECALLS = np.linspace(0, 1, 101)


class Curve(NamedTuple):
    """One class's hits and false alarms under one setting, best first, and the number of boxes to find."""

    scores: np.ndarray
    hits: np.ndarray
    total: int

    @property
    def precision(self) -> np.ndarray:
        return self.hits.cumsum() / np.arange(1, len(self.hits) + 1)

    @property
    def recall(self) -> np.ndarray:
        return self.hits.cumsum() / max(self.total, 1)

    @property
    def average_precision(self) -> float | None:
        """The mean, over 101 recalls, of the best precision at that recall or beyond."""
        envelope = np.maximum.accumulate(np.pad(self.precision[self.hits], (0, 1))[::-1])[::-1]
        return float(envelope[np.searchsorted(self.recall[self.hits], RECALLS)].mean()) if self.total else None


class Verdict(NamedTuple):
    """One frame's boxes, as x1, y1, x2, y2."""

    hit: np.ndarray
    false: np.ndarray
    missed: np.ndarray


def score(
    labels: Sequence[Labels], found: Sequence[Found], classes: Sequence[str], name: ProtocolName
) -> dict[str, Any]:
    """Each metric as a fraction, or None where no box is in its range; and the same under `per_class`."""
    protocol = PROTOCOLS[name]
    settings = sorted({(t, *metric.areas) for metric in protocol.metrics.values() for t in metric.thresholds})
    matching = match(labels, found, np.array(settings), protocol)
    per_class = {}
    for label, class_name in enumerate(classes):
        by_setting = {x: c.average_precision for x, c in zip(settings, _curves(matching, label), strict=True)}
        per_class[class_name] = {
            key: _mean([by_setting[t, *metric.areas] for t in metric.thresholds])
            for key, metric in protocol.metrics.items()
        }
    overall = {key: _mean([row[key] for row in per_class.values()]) for key in protocol.metrics}
    return {**overall, "per_class": per_class}


def curves(labels: Sequence[Labels], found: Sequence[Found], classes: int, name: ProtocolName) -> list[Curve]:
    """Each class's, as AP50 counts."""
    matching = _match_as_ap50(labels, found, name)
    return [_curves(matching, label)[0] for label in range(classes)]


def best_threshold(per_class: Sequence[Curve]) -> float | None:
    """The score with the best F1 over all classes, halfway to the next one down. None if nothing was found."""
    scores, hits = np.concatenate([x.scores for x in per_class]), np.concatenate([x.hits for x in per_class])
    if not hits.any():
        return None
    levels, level = np.unique(-scores, return_inverse=True)
    f1 = np.bincount(level, hits).cumsum() / (np.bincount(level).cumsum() + sum(x.total for x in per_class))
    return float(-levels[f1.argmax() :][:2].mean())


def verdicts(labels: Sequence[Labels], found: Sequence[Found], threshold: float, name: ProtocolName) -> list[Verdict]:
    """What each frame gets right and wrong at one threshold, as AP50 counts."""
    m = _match_as_ap50(labels, [Found(*(part[x.scores >= threshold] for part in x)) for x in found], name)
    kinds = ((m.found, m.hit[:, 0]), (m.found, m.false[:, 0]), (m.truth, m.counted[:, 0] & m.free[:, 0]))
    return [Verdict(*(x.corners[chosen & (x.frames == i)] for x, chosen in kinds)) for i in range(len(labels))]


def _match_as_ap50(labels: Sequence[Labels], found: Sequence[Found], name: ProtocolName) -> Matching:
    return match(labels, found, np.array([(0.5, *PROTOCOLS[name].metrics["AP50"].areas)]), PROTOCOLS[name])


def _curves(m: Matching, label: int) -> list[Curve]:
    """One for each setting."""
    own = m.found.classes == label
    scores, hits, judged = m.scores[own], m.hit[own].T.copy(), (m.hit | m.false)[own].T.copy()
    totals = m.counted[m.truth.classes == label].sum(0).tolist()
    return [Curve(scores[kept], hit[kept], total) for hit, kept, total in zip(hits, judged, totals, strict=True)]


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None
