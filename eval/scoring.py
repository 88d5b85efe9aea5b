"""Average precision under either protocol."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask

from ..data.labels import Labels
from .protocols import PROTOCOLS, Protocol, ProtocolName

RECALLS = np.linspace(0, 1, 101)


class Found(NamedTuple):
    """One frame's detections. Boxes are x, y, width, height."""

    boxes: np.ndarray
    scores: np.ndarray
    classes: np.ndarray


def to_xywh(boxes: np.ndarray) -> np.ndarray:
    boxes = boxes.astype(np.float64)
    return np.c_[boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]


def score(
    labels: Sequence[Labels], found: Sequence[Found], classes: Sequence[str], name: ProtocolName
) -> dict[str, Any]:
    """Each metric as a fraction, or None where no box is in its range; and the same under `per_class`."""
    protocol = PROTOCOLS[name]
    settings = sorted({(t, *metric.areas) for metric in protocol.metrics.values() for t in metric.thresholds})
    per_class = {}
    for label, class_name in enumerate(classes):
        precisions = _average_precisions(labels, found, label, np.array(settings), protocol)
        by_setting = dict(zip(settings, precisions, strict=True))
        per_class[class_name] = {
            key: _mean([by_setting[t, *metric.areas] for t in metric.thresholds])
            for key, metric in protocol.metrics.items()
        }
    overall = {key: _mean([row[key] for row in per_class.values()]) for key in protocol.metrics}
    return {**overall, "per_class": per_class}


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None


def _average_precisions(
    labels: Sequence[Labels], found: Sequence[Found], label: int, settings: np.ndarray, protocol: Protocol
) -> list[float | None]:
    """One class's AP for each row of `settings`: IoU threshold, least area, greatest area."""
    thresholds, least, greatest = settings.T[..., None]
    nothing = np.zeros((len(settings), 0), bool)
    scores, hits, misses = [np.zeros(0)], [nothing], [nothing]
    totals = np.zeros(len(settings), int)
    for truth, detections in zip(labels, found, strict=True):
        own, mine = truth.classes == label, np.flatnonzero(detections.classes == label)
        mine = mine[np.argsort(-detections.scores[mine], kind="stable")[: protocol.max_detections]]
        flagged = (truth.ignored if protocol.ignored_are_regions else truth.crowd)[own]
        counted = ~flagged & (truth.areas[own] >= least) & (truth.areas[own] <= greatest)
        totals += counted.sum(1)
        if len(mine):
            boxes = detections.boxes[mine]
            regions = ~counted if protocol.ignored_are_regions else np.broadcast_to(flagged, counted.shape)
            hit, excused = _match(boxes, to_xywh(truth.boxes[own]), counted, regions, thresholds)
            area = boxes[:, 2] * boxes[:, 3]
            scores.append(detections.scores[mine])
            hits.append(hit)
            misses.append(~hit & ~excused & (area >= least) & (area <= greatest))
    order = np.argsort(-np.concatenate(scores), kind="stable")
    rows = zip(np.hstack(hits), np.hstack(misses), totals, strict=True)
    return [_interpolated(hit[order], miss[order], total) if total else None for hit, miss, total in rows]


def _match(
    boxes: np.ndarray, truth: np.ndarray, counted: np.ndarray, regions: np.ndarray, thresholds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Greedy matching of detections, best first, under all settings at once.

    Returns two (settings, detections) masks: matched to a counted box, and excused by another box.
    """
    hit, excused = np.zeros((2, len(counted), len(boxes)), bool)
    if not len(truth):
        return hit, excused
    # Reversed, so that argmax gives a tie to the later box, as pycocotools does.
    truth, counted, regions = np.ascontiguousarray(truth[::-1]), counted[:, ::-1], regions[:, ::-1]
    iou, within = (mask.iou(boxes, truth, [crowd] * len(truth)) for crowd in (0, 1))
    free, setting = np.ones_like(counted), np.arange(len(counted))
    for d in np.flatnonzero(within.max(1) >= thresholds.min()):
        overlap = np.where(regions, within[d], iou[d])
        possible = (overlap >= thresholds) & (free | regions)
        matched, hit[:, d] = possible.any(1), (possible & counted).any(1)
        excused[:, d] = matched & ~hit[:, d]
        best = (overlap * (possible & (counted == hit[:, d, None]))).argmax(1)
        free[setting, best] &= ~matched
    return hit, excused


def _interpolated(hit: np.ndarray, miss: np.ndarray, total: int) -> float:
    """The mean, over 101 recalls, of the best precision at that recall or beyond."""
    true = np.arange(1, hit.sum() + 1)
    precision = np.append(true / (true + miss.cumsum()[hit]), 0)
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    return float(envelope[np.searchsorted(true / total, RECALLS)].mean())
