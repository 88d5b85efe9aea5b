"""A training step under the papers' recipe: forward, losses, backward and the optimiser."""

import tempfile
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from itertools import cycle
from math import inf
from pathlib import Path
from typing import Any

import torch

from ..data.batches import Frames, Targets
from ..data.scenes import write_scenes
from ..data.splits import open_split
from ..model.config import ModelConfig
from ..model.detector import Detector
from ..model.speed import Speed
from ..train.loader import Loader
from ..train.options import Augmentation
from ..train.step import Trainer
from .inputs import laid_out, random_model
from .timing import Plan, Row, interleaved, require_agreement, wall_time, warm_up

TOLERANCE = 0.05  # Of the first loss. Rounding moves a few cells across the assigner's threshold.


def still_trainer(model: Detector, speed: Speed) -> Trainer:
    """At a rate that is next to nothing, so that random weights cannot diverge while they are timed."""
    return Trainer(model, speed, "paper", 10**6, pretrained=True, rate=1e-8)


def training_rows(name: str, config: ModelConfig, batches: Sequence[int], plan: Plan) -> Iterator[Row]:
    model = random_model(config)
    for batch in batches:
        torch.compiler.reset()
        loader = _scene_loader(config, batch, plan.device)
        inputs = [x.augmented(Augmentation(), plan.device) for x in loader.batches(0, 3)]
        calls, facts, first_losses, trainers = {}, {}, {}, {}
        for variant in dict.fromkeys(("eager", *plan.variants)):
            trainers[variant] = trainer = still_trainer(deepcopy(model), plan.speed(variant))
            call, history = _stepper(trainer, [(laid_out(x, plan.speed(variant)), y) for x, y in inputs])
            if variant in plan.variants:
                calls[variant], facts[variant] = call, warm_up(call, trainer.model, plan.device)
            else:
                call()
            first_losses[variant] = sum(term.item() for term in history[0].values())
            require_agreement(name, variant, abs(first_losses[variant] / first_losses["eager"] - 1), TOLERANCE)
        for variant, row in interleaved(calls, plan).items():
            if variant in ("ours", "uncompiled"):
                steps = max(2, int(1000 * plan.seconds / row["median_ms"]))
                row["waiting_share"] = _waiting_share(trainers[variant], calls[variant], loader, steps, plan)
            rate = {"fps": 1000 * batch / row["median_ms"]}
            yield {"name": f"train/{name}", "variant": variant, "batch": batch, **row, **rate, **facts[variant]}


def _scene_loader(config: ModelConfig, batch: int, device: torch.device) -> Loader:
    with tempfile.TemporaryDirectory() as folder:
        write_scenes(Path(folder), "train", batch + 2, config.size)
        loader = Loader(open_split(Path(folder), "train", config.views), config.size, batch, 0, device.type == "cuda")
        loader.check(inf)
    return loader


def _waiting_share(trainer: Trainer, step: Callable[[], Any], loader: Loader, steps: int, plan: Plan) -> float:
    """The share of the time that goes when batches come from the loader's cache, and are copied and augmented."""
    batches = loader.batches(0, steps + 1)
    next(batches)  # Its threads start once in an epoch.
    with plan.alone():
        fed = (trainer.step(*x.augmented(Augmentation(), plan.device)) for x in batches)
        whole = wall_time(lambda: deque(fed, 0), plan.device)
        return 1 - wall_time(lambda: [step() for _ in range(steps)], plan.device) / whole


def _stepper(trainer: Trainer, inputs: list[tuple[Frames, Targets]]) -> tuple[Callable[[], None], list[Any]]:
    turns = cycle(inputs)
    history: list[Any] = []
    return lambda: history.append(trainer.step(*next(turns))), history
