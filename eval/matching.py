"""Greedy matching of detections to labelled boxes, for all frames, classes and settings at once."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ..data.labels import Labels
from .protocols import Protocol

PAIRS = 2**20  # Of boxes whose overlap is held at once.


class Found(NamedTuple):
    """One frame's detections. Boxes are x, y, width, height."""

    boxes: np.ndarray
    scores: np.ndarray
    classes: np.ndarray


class Boxes(NamedTuple):
    """Those of all frames, as x, y, width, height."""

    boxes: np.ndarray
    classes: np.ndarray
    frames: np.ndarray

    @property
    def groups(self) -> np.ndarray:
        """Only boxes of one frame and class can match."""
        return self.frames << 32 | self.classes

    @property
    def corners(self) -> np.ndarray:
        return np.c_[self.boxes[:, :2], self.boxes[:, :2] + self.boxes[:, 2:]]


class Matching(NamedTuple):
    """Detections are best first. The masks have a column for each setting."""

    found: Boxes
    scores: np.ndarray
    hit: np.ndarray
    false: np.ndarray  # A detection that is neither is excused, or out of range.
    truth: Boxes
    counted: np.ndarray
    free: np.ndarray


def to_xywh(boxes: np.ndarray) -> np.ndarray:
    boxes = boxes.astype(np.float64)
    return np.c_[boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]


def match(labels: Sequence[Labels], found: Sequence[Found], settings: np.ndarray, protocol: Protocol) -> Matching:
    """A row of `settings` is an IoU threshold, a least area and a greatest area."""
    thresholds, least, greatest = settings.T
    truth, detections, scores = _gathered(labels), _gathered(found), _joined(found, "scores")
    truth = truth._replace(boxes=to_xywh(truth.boxes))
    order = np.argsort(-scores, kind="stable")
    order = order[_ranks(detections.groups[order]) < protocol.max_detections]
    detections, scores = Boxes(*(x[order] for x in detections)), scores[order]

    flagged = _joined(labels, "ignored" if protocol.ignored_are_regions else "crowd")[:, None] > 0
    areas = _joined(labels, "areas")[:, None]
    counted = ~flagged & (areas >= least) & (areas <= greatest)
    regions = ~counted if protocol.ignored_are_regions else np.broadcast_to(flagged, counted.shape)
    free = np.ones_like(counted)
    hit, matched = np.zeros((2, len(scores), len(settings)), bool)

    # Detections of different groups share no box, so each group's best goes first, then each one's second...
    d, t, iou, within = _overlaps(detections, truth, thresholds.min(), regions.any(1))
    contenders, which = np.unique(d, return_inverse=True)
    turns = _ranks(detections.groups[contenders])[which]
    by_turn = np.argsort(turns, kind="stable")
    for start, end in pairwise([0, *np.bincount(turns).cumsum()]):
        pairs = by_turn[start:end]
        own, first, owner = np.unique(d[pairs], return_index=True, return_inverse=True)
        box = t[pairs]
        overlap = np.where(regions[box], within[pairs, None], iou[pairs, None])
        possible = (overlap >= thresholds) & (free[box] | regions[box])
        matched[own], hit[own] = (np.logical_or.reduceat(x, first) for x in (possible, possible & counted[box]))
        # A counted box comes before any other, then the greater overlap, then the later box, as in pycocotools.
        overlap = overlap * (possible & (counted[box] == hit[own][owner]))
        best = np.maximum.reduceat(
            np.where(overlap == np.maximum.reduceat(overlap, first)[owner], box[:, None], -1), first
        )
        free[best[matched[own]], matched[own].nonzero()[1]] = False
    area = detections.boxes[:, 2:].prod(1, keepdims=True)
    return Matching(detections, scores, hit, ~matched & (area >= least) & (area <= greatest), truth, counted, free)


def _joined(frames: Sequence[Labels] | Sequence[Found], field: str) -> np.ndarray:
    return np.concatenate([np.zeros(0), *(getattr(x, field).ravel() for x in frames)])


def _gathered(frames: Sequence[Labels] | Sequence[Found]) -> Boxes:
    numbers = np.arange(len(frames), dtype=np.int64).repeat([len(x.classes) for x in frames])
    return Boxes(_joined(frames, "boxes").reshape(-1, 4), _joined(frames, "classes").astype(np.int64), numbers)


def _ranks(groups: np.ndarray) -> np.ndarray:
    """How many of its own group stand before each."""
    order, ranks = np.argsort(groups, kind="stable"), np.empty_like(groups)
    ranks[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return ranks


def _overlaps(found: Boxes, truth: Boxes, floor: float, can_contain: np.ndarray) -> list[np.ndarray]:
    """The pairs that could match, by detection: both indices, their IoU, and the detection's share within the box."""
    order = np.argsort(truth.groups, kind="stable")
    starts, ends = (np.searchsorted(truth.groups[order], found.groups, side) for side in ("left", "right"))
    counts, a, b = ends - starts, found.corners.T.copy(), truth.corners.T.copy()
    own, other = found.boxes[:, 2:].prod(1), truth.boxes[:, 2:].prod(1)
    kept = []
    for chunk in np.array_split(np.arange(len(counts)), counts.sum() // PAIRS + 1):
        d = chunk.repeat(counts[chunk])
        t = order[np.arange(len(d)) + (ends[chunk] - counts[chunk].cumsum()).repeat(counts[chunk])]
        common = np.ones(len(d))
        for axis in (0, 1):
            side = np.minimum(a[axis + 2, d], b[axis + 2, t]) - np.maximum(a[axis, d], b[axis, t])
            d, t, common = d[side > 0], t[side > 0], (common * side)[side > 0]
        iou, within = common / (own[d] + other[t] - common), common / own[d]
        near = np.where(can_contain[t], within, iou) >= floor
        kept.append([x[near] for x in (d, t, iou, within)])
    return [np.concatenate(parts) for parts in zip(*kept, strict=True)]
