"""One step of training. The host waits for nothing in it."""

from contextlib import nullcontext
from copy import deepcopy
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..data.batches import Frames, Targets
from ..infer.fast import giving_way
from ..infer.replay import Replay
from ..model.detector import Detector
from ..model.losses import losses
from ..model.speed import Speed, accelerate, widen_depthwise
from . import ranks
from .options import RecipeName
from .recipes import make_recipe


class Objective(nn.Module):
    """The model with its losses, which are compiled together."""

    def __init__(self, model: Detector, speed: Speed) -> None:
        super().__init__()
        self.model = model
        if speed.device.type == "cpu" and speed.dtype == torch.bfloat16:
            widen_depthwise(model)
        self.forward = accelerate(model, self._losses, speed)

    def _losses(self, frames: Frames, targets: Targets, warming_up: Tensor) -> dict[str, Tensor]:
        return losses(self.model(frames), targets, self.model.config, warming_up)


class Trainer:
    """`steps` is the length of the schedule, and may be changed as the run goes."""

    def __init__(
        self,
        model: Detector,
        speed: Speed,
        recipe: RecipeName,
        steps: int,
        pretrained: bool,
        rate: float | None = None,
        parts: int = 1,
        average: float = 0.0,
        learn_statistics: bool = False,
    ) -> None:
        model.freeze(pretrained, learn_statistics)
        self.model, self.speed, self.steps, self.parts, self.steps_taken = model.train(), speed, steps, parts, 0
        self.losses: Any = Objective(model, speed)
        if ranks.count() > 1:
            self.losses = DistributedDataParallel(self.losses, gradient_as_bucket_view=True)
        self.average = average
        self.recipe = make_recipe(recipe, model, pretrained, rate)
        self.parameters = [p for p in model.parameters() if p.requires_grad]
        learning = (x for x in model.modules() if x.training)
        self.statistics = [b for x in learning for name, b in x.named_buffers(recurse=False) if "running" in name]
        self.averaged = deepcopy(model).eval() if average else model
        twins = dict(zip(*([*x.parameters(), *x.buffers()] for x in (model, self.averaged)), strict=True))
        self.averages = [twins[x] for x in self.parameters + self.statistics]
        self.peaks = torch.tensor([x["lr"] for x in self.recipe.optimiser.param_groups], dtype=torch.float64)
        self.scale = torch.tensor(1024.0 if speed.dtype == torch.float16 else 1.0, device=speed.device)
        self.failures = torch.tensor(0, device=speed.device)  # Steps in a row that were not finite.
        self.skipped = torch.tensor(0, device=speed.device)  # All such steps.
        self.graph: Replay[dict[str, Tensor]] | None = None
        self.records = speed.replay and ranks.count() == 1

    def step(self, frames: Frames, targets: Targets) -> dict[str, Tensor]:
        """Learn from a batch on the device. Returns the terms of its loss, which the next step may overwrite."""
        if not self.model.training:
            self.model.train()
        schedule = self.recipe.schedule(self.steps_taken, self.steps)
        stock = self.steps_taken < self.recipe.stock_share * self.steps
        scalars = (torch.full((), x, device=self.speed.device) for x in (float(schedule), stock))
        inputs = [*scalars, *targets, *frames.tensors]
        learn, results = partial(self._learn, frames), list[dict[str, Tensor]]()

        def noted(*tensors: Tensor) -> dict[str, Tensor]:
            results.append(learn(*tensors))
            return results[-1]

        if self.records:  # The run before the recording is this step, even if the recording then fails.
            self.records = False
            with giving_way("training without a CUDA graph"):
                self.graph = Replay(noted, inputs)
        terms = results[0] if results else (self.graph or learn)(*inputs)
        self.steps_taken += 1
        if self.average:
            with torch.no_grad():
                weight = 1 / (1 + self.average * (self.steps_taken - 1))
                torch._foreach_lerp_(self.averages, self.parameters + self.statistics, weight)
        return terms

    def _learn(self, like: Frames, schedule: Tensor, warming_up: Tensor, *batch: Tensor) -> dict[str, Tensor]:
        """All that differs between steps is in the tensors, so that a recording of one step serves for any."""
        rest = iter(batch)
        targets, frames = Targets(*(next(rest) for _ in Targets._fields)), like.map(lambda _: next(rest))
        self.recipe.optimiser.zero_grad()
        before = torch.cat([self.scale[None], *self.statistics])[1:]
        total: Any = 0
        size = len(frames.extent) // self.parts
        for part in range(self.parts):
            with self.losses.no_sync() if ranks.count() > 1 and part < self.parts - 1 else nullcontext():
                take = itemgetter(slice(part * size, (part + 1) * size))
                terms = self.losses(frames.map(take), Targets(*map(take, targets)), warming_up)
                values = torch.stack(list(terms.values())) / self.parts
                (values.sum() * self.scale).backward()
            total = total + values.detach()
        self._update(schedule, before, total.sum())
        return dict(zip(terms, total, strict=True))

    @torch.no_grad()
    def _update(self, schedule: Tensor, statistics: Tensor, loss: Tensor) -> None:
        """The fused optimiser unscales and clips as it goes. If a gradient is not finite, nothing changes."""
        optimiser: Any = self.recipe.optimiser
        for group, peak in zip(optimiser.param_groups, self.peaks.tolist(), strict=True):
            group["lr"] = peak * schedule
        norm = nn.utils.get_total_norm([p.grad for p in self.parameters if p.grad is not None])
        finite = norm.isfinite()
        optimiser.grad_scale, optimiser.found_inf = self.scale.maximum(norm / self.recipe.max_norm), (~finite).float()
        optimiser.step()
        if self.statistics:
            kept = torch.where(finite, torch.cat(self.statistics), statistics)
            torch._foreach_copy_(self.statistics, kept.split([len(x) for x in self.statistics]))
        if self.speed.dtype == torch.float16:  # There, an overflow only shows that the scale is too high.
            self.scale *= torch.where(finite, 2 ** (1 / 2000), 0.5)
            finite = finite | (loss.isfinite() & (self.scale >= 1))
        self.failures.copy_((self.failures + 1) * ~finite)
        self.skipped += ~finite

    def state(self) -> dict[str, Tensor]:
        """All that later steps depend on, as the live tensors: to restore it, copy into them."""
        optimiser = self.recipe.optimiser
        state = {"peaks": self.peaks, "scale": self.scale, "failures": self.failures, "skipped": self.skipped}
        state |= self.model.state_dict(prefix="model.")
        if self.average:
            state |= self.averaged.state_dict(prefix="averaged.")
        for name, parameter in self.model.named_parameters():
            state |= {f"optimiser.{name}.{key}": x for key, x in optimiser.state.get(parameter, {}).items()}
        return state
