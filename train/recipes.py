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
    schedule: Callable[[int, int], float]  # The factor on the learning rate at a step, in a run of so many.
    max_norm: float
    stock_share: float = 0  # The first part of the run, in which labels are assigned by stock ATSS.


def make_recipe(name: RecipeName, model: Detector, pretrained: bool, rate: float | None = None) -> Recipe:
    """The model must be on its device."""
    recipe = paper(model, rate) if name == "paper" else modern(model, pretrained, rate)
    # The state is made now: a first step that is skipped would leave it unset, and resuming copies into it.
    for group in recipe.optimiser.param_groups:
        for p in group["params"]:
            names = ("momentum_buffer",) if name == "paper" else ("exp_avg", "exp_avg_sq")
            recipe.optimiser.state[p] = {key: torch.zeros_like(p) for key in names}
            if name == "modern":
                recipe.optimiser.state[p]["step"] = p.new_zeros(())
    return recipe


def warm_up(step: int, length: int, start: float) -> float:
    return start + (1 - start) * min(step / length, 1)


def scaled_warm_up(steps: int) -> int:
    return max(min(WARM_UP, int(0.07 * steps)), 1)


def paper(model: Detector, rate: float | None) -> Recipe:
    """QA²FDet's settings for a model with its head, and COXNet's for any other.

    QA²FDet's warm-up keeps its length in a short run too: cut to 26 steps, it lets the focal loss oscillate
    above where it began. COXNet's is stable down to 25 steps.
    """
    delta = model.config.head == "delta"
    default, start = (0.005, 1 / 3) if delta else (0.01, 0.001)
    parameters = [p for p in model.parameters() if p.requires_grad]
    optimiser = torch.optim.SGD(parameters, rate or default, momentum=0.9, weight_decay=1e-4, fused=True)

    def schedule(step: int, steps: int) -> float:
        length = WARM_UP if delta else max(scaled_warm_up(steps), 25)
        return warm_up(step, length, start) * 0.1 ** sum(12 * step >= epoch * steps for epoch in (8, 11))

    return Recipe(optimiser, schedule, max_norm=35)


def modern(model: Detector, pretrained: bool, rate: float | None) -> Recipe:
    """AdamW with cosine decay. Biases and norms do not decay.

    Adam's steps have one size whatever the weights', and pretrained weights differ tenfold in scale with how
    they were trained. So a pretrained backbone's rate is in proportion to its typical weight.
    """
    rate = rate or 5e-4
    inherited = {p for name, p in model.named_parameters() if pretrained and ".backbone." in name and p.ndim > 1}
    typical = statistics.median([p.detach().std().item() for p in inherited] or [0])
    kinds = [(p, p in inherited, p.ndim > 1) for p in model.parameters() if p.requires_grad]
    settings = [
        {"params": group, "lr": rate * 10 * typical if old else rate, "weight_decay": 0.05 * matrix}
        for old, matrix in ((True, True), (False, True), (False, False))
        if (group := [p for p, *kind in kinds if kind == [old, matrix]])
    ]

    def schedule(step: int, steps: int) -> float:
        decay = 0.01 + 0.99 * (1 + math.cos(math.pi * min(step / steps, 1))) / 2
        return warm_up(step, scaled_warm_up(steps), 0.01) * decay

    # GeoShape weighs a prediction's aspect far above its size. Used from the first step, it can hand all tall
    # boxes to a coarse level, and the finest then never learns people: AP50 0.21 for 0.57, by the seed.
    stock_share = 0.25 if model.config.assignment == "geoshape" else 0
    optimiser = torch.optim.AdamW(settings, betas=(0.9, 0.98), fused=True, capturable=kinds[0][0].is_cuda)
    return Recipe(optimiser, schedule, 10, stock_share)
