"""The training losses of both papers, in float32, with static shapes."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from ..data.batches import Targets
from .assign import Assignment, assign
from .boxes import around, centres, giou, iou, margins, sides
from .coding import CODINGS, Distributions
from .config import ModelConfig
from .detector import Output
from .grid import Grid, flatten
from .gsa import STRIDE, Shift
from .head import Predictions


def focal(logits: Tensor, target: Tensor, alpha: float = 0.25) -> Tensor:
    """Focal loss with gamma = 2, for targets of 0 or 1."""
    return (alpha * target + (1 - alpha) * (1 - target)) * quality_focal(logits, target)


def quality_focal(logits: Tensor, target: Tensor) -> Tensor:
    """GFL's quality focal loss with beta = 2, for targets from 0 to 1."""
    return (logits.sigmoid() - target).square() * F.binary_cross_entropy_with_logits(logits, target, reduction="none")


def _nearness(value: Tensor, bins: Tensor) -> Tensor:
    """Weights on the two bins around each value, whose mean is that value."""
    return (1 - (value - bins).abs()).clamp_min(0)


def distribution_focal(logits: Tensor, distance: Tensor, coding: Distributions) -> Tensor:
    """GFL's DFL: cross-entropy with the two bins around `distance`, each weighted by its nearness."""
    target = _nearness(distance.clamp(coding.first, coding.first + coding.count - 1.1), coding.bins(distance))
    return -(target * logits.movedim(-1, 0).log_softmax(0)).sum(0)


def shift_loss(shift: Shift, known: Tensor) -> Tensor:
    """The same in two dimensions, for the `known` (B, 2) pixels by which augmentation moved the visible view."""
    radius = shift.logits.shape[-1] // 2
    bins = torch.arange(-radius, radius + 1, device=known.device)
    x, y = _nearness((known[..., None] / STRIDE).clamp(-radius, radius), bins).unbind(1)
    return -((y[:, :, None] * x[:, None]).flatten(1) * shift.logits.flatten(1).log_softmax(1)).sum(1).mean()


def centerness_target(points: Tensor, boxes: Tensor) -> Tensor:
    """0.5 at the box's centre, and 0 for a cell well outside it."""
    gaps, size = margins(points, boxes), sides(boxes)
    centrality = gaps[..., :2].minimum(gaps[..., 2:]).sum(-1) / size.sum(-1)
    return (centrality * torch.exp(-((points - centres(boxes)) / size).square().sum(-1) / 2)).clamp(0, 1)


def consistency(fused: list[Tensor], thermal: list[Tensor], grid: Grid, targets: Targets) -> Tensor:
    """COXNet's L_KL: the mean of both KL divergences over channels, inside boxes enlarged 1.5 times."""
    log_p, log_q = flatten(fused).log_softmax(-1), flatten(thermal).log_softmax(-1)
    divergence = ((log_p.exp() - log_q.exp()) * (log_p - log_q)).sum(-1) / 2
    region = grid.covered(around(centres(targets.boxes), 1.5 * sides(targets.boxes)), targets.counted)
    return (divergence * region).sum() / (log_p.shape[0] * log_p.shape[2])


def _pooled(total: Tensor, floor: float) -> Tensor:
    """A normaliser over the batches of all ranks, as a share for each: their gradients are then averaged."""
    if not (dist.is_available() and dist.is_initialized()):
        return total.clamp_min(floor)
    dist.all_reduce(total)
    return total.clamp_min(floor) / dist.get_world_size()


def _per_positive(loss: Tensor, match: Assignment) -> Tensor:
    return loss.sum() / _pooled(match.positive.sum(), 1)


def _one_hot(predictions: Predictions, match: Assignment) -> Tensor:
    classes = torch.arange(predictions.logits.shape[-1], device=match.classes.device)
    return ((match.classes[..., None] == classes) & match.positive[..., None]).float()


def achieved_iou(predictions: Predictions, match: Assignment) -> Tensor:
    return (iou(predictions.boxes.detach(), match.boxes) * match.positive)[..., None]


def focal_and_giou(predictions: Predictions, match: Assignment) -> dict[str, Tensor]:
    """QA²FDet Eq. 24, and one view's part of Eq. 26-27."""
    classification = focal(predictions.logits, _one_hot(predictions, match)) * match.active[..., None]
    regression = (1 - giou(predictions.boxes, match.boxes)) * match.positive
    return {"class": _per_positive(classification, match), "box": _per_positive(regression, match)}


def generalised_focal(
    predictions: Predictions, match: Assignment, grid: Grid, coding: Distributions
) -> dict[str, Tensor]:
    """COXNet Eq. 11's L_cls and L_reg."""
    target = _one_hot(predictions, match) * achieved_iou(predictions, match)
    weight = predictions.logits.detach().amax(-1).sigmoid() * match.positive
    weight = weight / _pooled(weight.sum(), 1e-6)
    distances = margins(grid.centres, match.boxes) / grid.strides
    spread = distribution_focal(predictions.regression.unflatten(-1, (4, -1)), distances, coding).mean(-1)
    return {
        "class": _per_positive(quality_focal(predictions.logits, target) * match.active[..., None], match),
        "box": 2 * (weight * (1 - giou(predictions.boxes, match.boxes))).sum(),
        "dfl": 0.25 * (weight * spread).sum(),
    }


def prior_losses(prior: Predictions, match: Assignment, grid: Grid) -> dict[str, Tensor]:
    """One view's part of QA²FDet Eq. 25-28. The squared error is a mean per level, summed over levels."""
    assert prior.quality is not None
    error = (prior.quality - achieved_iou(prior, match)).square() * match.active[..., None]
    quality = torch.stack([level.mean() for level in error.split(grid.counts, 1)]).sum()
    return {**focal_and_giou(prior, match), "quality": quality}


def losses(
    output: Output, targets: Targets, config: ModelConfig, warming_up: Tensor | None = None
) -> dict[str, Tensor]:
    """The weighted terms, whose sum is the loss (QA²FDet Eq. 23, COXNet Eq. 11)."""
    head, grid, coding = output.head, output.grid, CODINGS[config.head]
    match = assign(head, grid, targets, config.assignment, warming_up)
    if isinstance(coding, Distributions):
        terms = generalised_focal(head, match, grid, coding)
    else:
        terms = focal_and_giou(head, match)
    if head.quality is not None:
        target = centerness_target(grid.centres, match.boxes)
        error = F.binary_cross_entropy_with_logits(head.quality[..., 0], target, reduction="none")
        terms["centerness"] = _per_positive(error * match.positive, match)
    for prior in output.priors:
        match = assign(prior, grid, targets, config.assignment, warming_up)
        for name, term in prior_losses(prior, match, grid).items():
            terms[f"qpe_{name}"] = terms.get(f"qpe_{name}", 0) + term
    if config.kl_weight and output.thermal is not None:
        terms["kl"] = config.kl_weight * consistency(output.fused, output.thermal, grid, targets)
    if output.shift is not None:
        terms["shift"] = 0.2 * shift_loss(output.shift, targets.shift)
    return terms
