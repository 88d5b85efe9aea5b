"""From every cell's scores and boxes to a frame's detections."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torchvision.ops import nms


@dataclass(frozen=True)
class Limits:
    threshold: float
    per_level: int | None = None
    per_frame: int | None = None


SCORING = Limits(threshold=0.05, per_level=1000, per_frame=100)  # The papers' settings.


class Selection(NamedTuple):
    boxes: Tensor
    scores: Tensor
    classes: Tensor


def select(scores: Tensor, boxes: Tensor, counts: Sequence[int], limits: Limits, nms_iou: float) -> Selection:
    """One frame's (N, K) scores and (N, 4) boxes, best first after NMS per class. Levels have `counts` cells."""
    passing = (scores >= limits.threshold) & (boxes[:, 2:] > boxes[:, :2]).all(1, keepdim=True)
    if limits.per_level and passing.sum() > limits.per_level:
        for level, keep in zip((scores * passing).split(counts), passing.split(counts), strict=True):
            keep.view(-1)[level.flatten().argsort(descending=True, stable=True)[limits.per_level :]] = False
    cells, classes = passing.nonzero(as_tuple=True)
    boxes, scores = boxes[cells], scores[cells, classes]
    # Each class gets a region of its own, in float64 so that the shift costs no precision.
    apart = boxes.double() + (classes * 1e5)[:, None]
    kept = nms(apart, scores.double(), nms_iou)[: limits.per_frame]
    return Selection(boxes[kept], scores[kept], classes[kept])


def clipped(boxes: Tensor, extent: Tensor) -> Tensor:
    """(B, N, 4) boxes cut to their pictures. Those that lie in the padding become empty."""
    return torch.minimum(boxes.clamp_min(0), extent.repeat(1, 2)[:, None])
