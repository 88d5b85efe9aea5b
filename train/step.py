"""One step of training."""

import torch
from torch import Tensor

from ..data.batches import Frames, Targets
from ..model.detector import Detector
from ..model.losses import losses
from ..model.speed import Speed, accelerate
from .options import RecipeName
from .recipes import make_recipe


class Trainer:
    def __init__(
        self, model: Detector, speed: Speed, recipe: RecipeName, steps: int, pretrained: bool, rate: float | None = None
    ) -> None:
        model.freeze(pretrained)
        self.model = model
        self.losses = accelerate(model, self._losses, speed)
        self.recipe = make_recipe(recipe, model, steps, pretrained, rate)
        self.peaks = [group["lr"] for group in self.recipe.optimiser.param_groups]
        half = speed.dtype == torch.float16
        self.scaler = torch.amp.GradScaler(speed.device.type, enabled=half)
        self.steps_taken = 0

    def step(self, frames: Frames, targets: Targets) -> dict[str, Tensor]:
        """Learn from a batch on the device. Returns the terms of its loss, without waiting for them."""
        optimiser = self.recipe.optimiser
        for group, peak in zip(optimiser.param_groups, self.peaks, strict=True):
            group["lr"] = peak * self.recipe.schedule(self.steps_taken)
        if not self.model.training:
            self.model.train()
        optimiser.zero_grad()
        warming_up = torch.full((), self.steps_taken < self.recipe.stock_steps, device=targets.boxes.device)
        terms = self.losses(frames, targets, warming_up)
        values = torch.stack(list(terms.values()))
        self.scaler.scale(values.sum()).backward()
        self.scaler.unscale_(optimiser)
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.recipe.max_norm)
        self.scaler.step(optimiser)
        self.scaler.update()
        self.steps_taken += 1
        return dict(zip(terms, values.detach(), strict=True))

    def _losses(self, frames: Frames, targets: Targets, warming_up: Tensor) -> dict[str, Tensor]:
        return losses(self.model(frames), targets, self.model.config, warming_up)
