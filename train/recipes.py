"""Optimisers and learning-rate schedules."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass

import torch

from ..model.detector import Detector
from .options import RecipeName

WARM_UP = 500  # Steps, in both papers.


@dataclass(frozen=True)
class Recipe:
    optimiser: torch.optim.Optimizer
    schedule: Callable[[int], float]  # The factor on the learning rate at each step.
    max_norm: float
    stock_steps: int = 0  # The first steps, in which labels are assigned by stock ATSS.


def make_recipe(name: RecipeName, model: Detector, steps: int, pretrained: bool, rate: float | None = None) -> Recipe:
    """For a run of `steps` steps. The model must be on its device."""
    return paper(model, steps, rate) if name == "paper" else modern(model, steps, pretrained, rate)


def warm_up(step: int, length: int, start: float) -> float:
    return start + (1 - start) * min(step / length, 1)


def scaled_warm_up(steps: int) -> int:
    return max(min(WARM_UP, int(0.07 * steps)), 1)


def paper(model: Detector, steps: int, rate: float | None) -> Recipe:
    """QA²FDet's settings for a model with its head, and COXNet's for any other.

    QA²FDet's warm-up keeps its length in a short run too: cut to 26 steps, it lets the focal loss oscillate
    above where it began. COXNet's is stable down to 25 steps.
    """
    delta = model.config.head == "delta"
    default, start, length = (0.005, 1 / 3, WARM_UP) if delta else (0.01, 0.001, max(scaled_warm_up(steps), 25))
    parameters = [p for p in model.parameters() if p.requires_grad]
    optimiser = torch.optim.SGD(parameters, rate or default, momentum=0.9, weight_decay=1e-4, fused=True)

    def schedule(step: int) -> float:
        return warm_up(step, length, start) * 0.1 ** sum(12 * step >= epoch * steps for epoch in (8, 11))

    return Recipe(optimiser, schedule, max_norm=35)


def modern(model: Detector, steps: int, pretrained: bool, rate: float | None) -> Recipe:
    """AdamW with cosine decay. Biases and norms do not decay.

    Adam's steps have one size whatever the weights', and pretrained weights differ tenfold in scale with how
    they were trained. So a pretrained backbone's rate is in proportion to its typical weight.
    """
    rate = rate or 5e-4
    inherited = {p for name, p in model.named_parameters() if pretrained and ".backbone." in name and p.ndim > 1}
    typical = statistics.median([p.detach().std().item() for p in inherited] or [0])
    groups: dict[tuple[float, float], list[torch.Tensor]] = {}
    for p in model.parameters():
        if p.requires_grad:
            lr = rate * 10 * typical if p in inherited else rate
            groups.setdefault((lr, 0.05 if p.ndim > 1 else 0), []).append(p)
    settings = [{"params": group, "lr": lr, "weight_decay": decay} for (lr, decay), group in groups.items()]

    def schedule(step: int) -> float:
        decay = 0.01 + 0.99 * (1 + math.cos(math.pi * step / steps)) / 2
        return warm_up(step, scaled_warm_up(steps), 0.01) * decay

    # GeoShape weighs a prediction's aspect far above its size. Used from the first step, it can hand all tall
    # boxes to a coarse level, and the finest then never learns people: AP50 0.21 for 0.57, by the seed.
    stock_steps = steps // 4 if model.config.assignment == "geoshape" else 0
    return Recipe(torch.optim.AdamW(settings, betas=(0.9, 0.98), fused=True), schedule, 10, stock_steps)
