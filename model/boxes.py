"""Geometry of (x1, y1, x2, y2) boxes, element by element with broadcasting, and the four similarities."""

from collections.abc import Callable

import torch
from torch import Tensor

from .config import Similarity

EPS = 1e-6


def centres(boxes: Tensor) -> Tensor:
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def sides(boxes: Tensor) -> Tensor:
    return (boxes[..., 2:] - boxes[..., :2]).clamp_min(EPS)


def around(centre: Tensor, size: Tensor) -> Tensor:
    return torch.cat([centre - size / 2, centre + size / 2], -1)


def margins(points: Tensor, boxes: Tensor) -> Tensor:
    """Distances to the left, top, right and bottom sides: all are positive inside the box."""
    return torch.cat([points - boxes[..., :2], boxes[..., 2:] - points], -1)


def contains(boxes: Tensor, points: Tensor) -> Tensor:
    return (margins(points, boxes) > 0).all(-1)


def _area(size: Tensor) -> Tensor:
    return size[..., 0] * size[..., 1]  # The gradient of `prod` asks the host whether there are zeros.


def _overlap(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    common = _area((a[..., 2:].minimum(b[..., 2:]) - a[..., :2].maximum(b[..., :2])).clamp_min(0))
    return common, (_area(sides(a)) + _area(sides(b)) - common).clamp_min(EPS)


def iou(a: Tensor, b: Tensor) -> Tensor:
    common, union = _overlap(a, b)
    return common / union


def giou(a: Tensor, b: Tensor) -> Tensor:
    common, union = _overlap(a, b)
    hull = _area(a[..., 2:].maximum(b[..., 2:]) - a[..., :2].minimum(b[..., :2])).clamp_min(EPS)
    return common / union - (hull - union) / hull


def _centre_gap(a: Tensor, b: Tensor) -> Tensor:
    """The squared distance between the centres, in units of the summed sides."""
    return ((centres(a) - centres(b)) / (sides(a) + sides(b))).square().sum(-1)


def siwd(a: Tensor, b: Tensor) -> Tensor:
    """QFDet's scale-invariant Wasserstein similarity."""
    size_gap = ((sides(a) - sides(b)) / (sides(a) + sides(b))).square().sum(-1)
    return torch.exp(-2 * (4 * _centre_gap(a, b) + size_gap).sqrt())


def geoshape(a: Tensor, b: Tensor) -> Tensor:
    """COXNet Eq. 9-10, with gamma = 2 and beta = 1."""
    growth = (sides(a) / sides(b)).log()
    d_c, d_r = _centre_gap(a, b).sqrt(), (growth[..., 0] - growth[..., 1]).abs()
    return torch.exp(-(d_c + 2 * d_r + 1 - iou(a, b)))


SIMILARITIES: dict[Similarity, Callable[[Tensor, Tensor], Tensor]] = {
    "iou": iou,
    "giou": lambda a, b: (giou(a, b) + 1) / 2,
    "siwd": siwd,
    "geoshape": geoshape,
}
