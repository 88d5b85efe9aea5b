"""A training step under the papers' recipe: forward, losses, backward and the optimiser."""

from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from itertools import cycle
from typing import Any

import torch

from ..data.batches import Frames, Targets
from ..model.config import ModelConfig
from ..model.detector import Detector
from ..model.speed import Speed
from ..train.step import Trainer
from .inputs import laid_out, random_model, scene_batches
from .timing import Plan, Row, interleaved, require_agreement, warm_up

TOLERANCE = 0.05  # Of the first loss. Rounding moves a few cells across the assigner's threshold.


def still_trainer(model: Detector, speed: Speed) -> Trainer:
    """At a rate that is next to nothing, so that random weights cannot diverge while they are timed."""
    return Trainer(model, speed, "paper", 10**6, pretrained=True, rate=1e-8)


def training_rows(name: str, config: ModelConfig, batches: Sequence[int], plan: Plan) -> Iterator[Row]:
    model = random_model(config)
    for batch in batches:
        torch.compiler.reset()
        inputs = scene_batches(config, batch, 3, plan.device)
        calls, facts, first_losses = {}, {}, {}
        for variant in dict.fromkeys(("eager", *plan.variants)):
            trainer = still_trainer(deepcopy(model), plan.speed(variant))
            call, history = _stepper(trainer, [(laid_out(x, plan.speed(variant)), y) for x, y in inputs])
            if variant in plan.variants:
                calls[variant], facts[variant] = call, warm_up(call, trainer.model, plan.device)
            else:
                call()
            first_losses[variant] = sum(term.item() for term in history[0].values())
            require_agreement(name, variant, abs(first_losses[variant] / first_losses["eager"] - 1), TOLERANCE)
        for variant, row in interleaved(calls, plan).items():
            rate = {"fps": 1000 * batch / row["median_ms"]}
            yield {"name": f"train/{name}", "variant": variant, "batch": batch, **row, **rate, **facts[variant]}


def _stepper(trainer: Trainer, inputs: list[tuple[Frames, Targets]]) -> tuple[Callable[[], None], list[Any]]:
    turns = cycle(inputs)
    history: list[Any] = []
    return lambda: history.append(trainer.step(*next(turns))), history
