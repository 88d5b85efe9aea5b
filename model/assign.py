"""Which cells learn which box (COXNet Eq. 8, on top of ATSS), for a padded batch at once."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..data.batches import Targets
from .boxes import SIMILARITIES, around, centres, contains, iou, siwd
from .config import Rule
from .grid import Grid
from .head import Predictions

CANDIDATES = 9  # Per level.
RANKS = 6  # The cells that a box takes under the `ranked` rule.


class Assignment(NamedTuple):
    """Per cell. `boxes` and `classes` mean something only at positives."""

    positive: Tensor  # (B, N)
    active: Tensor  # (B, N): positives and negatives, but not the cells under ignored boxes.
    boxes: Tensor  # (B, N, 4)
    classes: Tensor  # (B, N)


def assign(
    predictions: Predictions,
    grid: Grid,
    targets: Targets,
    rule: Rule,
    warming_up: Tensor | None = None,
) -> Assignment:
    """`atss` is the stock rule, which judges the anchors alone by IoU.

    It also applies while `warming_up` is true. That is a tensor, so that its change compiles nothing anew.
    """
    batch, cells, _ = predictions.boxes.shape
    image = torch.arange(batch, device=targets.boxes.device)[:, None]
    candidates = grid.nearest(centres(targets.boxes), CANDIDATES)  # (B, G, K)
    truth, anchors = targets.boxes[:, :, None], grid.anchors[candidates]
    quality, inside = iou(anchors, truth), contains(truth, grid.centres[candidates])
    predicted = predictions.boxes.detach()[image[..., None], candidates]
    probability = predictions.logits.detach()[image[..., None], candidates, targets.classes[..., None]].sigmoid()
    if rule == "ranked":
        fields = around(grid.centres, 3 * grid.strides)[candidates]
        quality, good = _ranked(probability**0.2 * (siwd(fields, truth) * siwd(predicted, truth)).sqrt())
    else:
        if rule != "atss":
            similarity = SIMILARITIES[rule](anchors, truth).maximum(SIMILARITIES[rule](predicted, truth))  # Eq. 8
            stock = inside.new_zeros(()) if warming_up is None else warming_up
            quality = torch.where(stock, quality, probability**0.2 * similarity**0.8)
            inside = inside | (contains(truth, centres(predicted)) & ~stock)
        good = inside & (quality >= quality.mean(-1, keepdim=True) + quality.std(-1, keepdim=True))
    claims = torch.where(good & targets.counted[..., None], quality, -1.0).flatten(1)

    # A cell claimed twice goes to the higher quality, and then to the later box.
    claimed = candidates.flatten(1)
    best = claims.new_zeros(batch, cells).scatter_reduce(1, claimed, claims, "amax")
    claimant = torch.arange(claimed.shape[1], device=claimed.device) // candidates.shape[2]
    winners = torch.where(claims >= best.gather(1, claimed), claimant, -1)
    owner = winners.new_full((batch, cells), -1).scatter_reduce(1, claimed, winners, "amax")
    positive, owner = owner >= 0, owner.clamp_min(0)
    active = positive | ~grid.covered(targets.boxes, targets.ignored)
    return Assignment(positive, active, targets.boxes[image, owner], targets.classes[image, owner])


def _ranked(quality: Tensor) -> tuple[Tensor, Tensor]:
    """Ours: a box claims its best cells, inside it or not. Its first choice beats any other box's second."""
    rank = (quality[..., None, :] > quality[..., None]).sum(-1)
    return quality + (rank == 0), rank < RANKS
