"""The training loop."""

import math
import time
from collections import deque
from contextlib import ExitStack
from dataclasses import replace
from statistics import fmean
from typing import Any

import torch

from ..data.errors import InputError
from ..data.splits import Split
from ..eval.evaluate import Searched, search
from ..eval.report import fraction, show_scores
from ..eval.scoring import best_threshold, curves, score
from ..infer.engine import Engine
from ..infer.predictor import THRESHOLD, Predictor
from ..infer.terminal import progress as progress_bar
from ..infer.terminal import say
from ..model.config import ModelConfig
from ..model.detector import Detector
from ..model.speed import choose_speed
from ..model.weights import load_weights
from . import plots, ranks, run, setup
from .check import quick_check
from .checkpoint import Checkpoint, Progress
from .clock import Clock
from .loader import Batch, Loader, checked
from .options import TrainOptions
from .step import Trainer

PATIENCE = 5  # Steps in a row whose loss is not finite.
SAVE_EVERY = 300  # Seconds, within an epoch.


def train(options: TrainOptions, config: ModelConfig | None = None) -> list[dict[str, Any]]:
    """Train `config`, or else the model that `options` describe, and return each epoch's figures."""
    options.check()
    try:
        with ranks.joined(options.device) as device, ExitStack() as held:
            return Training(replace(options, device=device), config, held).run()
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            more = 2 * options.accumulate
            raise InputError(f"out of memory: go on with --resume --accumulate {more}, or lower --size") from error
        raise


class Training:
    def __init__(self, options: TrainOptions, config: ModelConfig | None, held: ExitStack) -> None:
        began, speed = time.monotonic(), choose_speed(options.device, options.precision, options.compile)
        start = load_weights(options.init).model if options.init else None
        config = config or setup.choose_config(options, start)
        training, self.validation = setup.open_splits(options)
        config = setup.for_data(config, training, options)
        settings = setup.settings_of(options, config, training, self.validation)
        ranks.on_first(lambda: run.check_folder(options.out, settings, options.resume))
        quick_check(training, self.validation)
        self.loader = Loader(training, config.size, options.batch, options.seed, speed.device.type == "cuda")
        if self.loader.batch % (shares := options.accumulate * ranks.count()):
            raise InputError(
                f"--batch {self.loader.batch} must be a multiple of {shares}: --accumulate times the processes"
            )
        torch.manual_seed(options.seed)
        model = Detector(config, options.pretrained and not (start and start.config.views == config.views))
        if start:
            setup.inherit(model, start)
        self.folder = run.Run(options.out, *self.loader.check(options.cache_bytes))
        deque(checked(self.validation), 0)

        pretrained = options.pretrained or start is not None
        self.trainer = Trainer(
            model,
            speed,
            options.recipe,
            1,
            pretrained,
            options.lr,
            options.accumulate,
            options.average,
            options.learn_statistics,
        )
        engine = Engine(self.trainer.averaged, replace(speed, compile_mode=None))
        self.predictor = Predictor(engine, self.folder.max_scale, tile_scale=self.folder.min_scale)
        self.options, self.progress, self.lap = options, Progress(), options.score_every * len(self.loader)
        if saved := ranks.on_first(lambda: self.folder.open(settings, options.resume, options.tensorboard, held)):
            saved.restore(self.trainer.state(), options.out / run.STATE)
            self.progress, self.trainer.steps_taken = saved.progress, saved.progress.step
        steps = (options.epochs or 12) * len(self.loader)
        self.clock = held.enter_context(Clock(self.progress, steps, options.minutes, began))
        say(
            f"Training on {len(training.frames)} frames ({' and '.join(config.views)}), "
            f"scoring on {len(self.validation.frames)}; {speed.device}, {str(speed.dtype).removeprefix('torch.')}"
            + f"; going on from step {self.progress.step}" * bool(saved)
            + "; the first step compiles, which takes minutes" * bool(speed.compile_mode)
        )

    def run(self) -> list[dict[str, Any]]:
        progress, history = self.progress, self.progress.history
        if history and history[-1]["step"] == progress.step:
            ranks.on_first(lambda: self.folder.publish(self.trainer.averaged, history))
        while not progress.finished:
            self.train_epoch()
            self.close_epoch()
        best = run.best_of(history)
        show_scores(f"{self.options.out / run.BEST} is epoch {best['epoch']}. On {best['split']}:", best)
        if not self.options.holdout:
            say("That epoch was picked on val, so these figures flatter it. --holdout 0.1 picks on a part of train.")
        return history

    def train_epoch(self) -> None:
        """Until the next scoring, or the end of the time."""
        progress, trainer, length, saved_at = self.progress, self.trainer, self.lap, self.progress.seconds
        sums = {name: torch.tensor(x, device=trainer.speed.device) for name, x in progress.sums.items()}
        with progress_bar() as bar:
            task = bar.add_task("training", total=length, completed=progress.step % length)
            for batch in self.loader.batches(progress.step, length - progress.step % length):
                trainer.steps = self.clock.steps
                for name, term in self.step(batch).items():
                    sums[name] = sums.get(name, 0) + term.nan_to_num(0, 0, 0)
                progress.step += 1
                self.clock.tick()
                bar.advance(task)
                ending = progress.step % length == 0 or progress.step >= self.clock.steps
                saving = self.clock.signal or progress.seconds > saved_at + SAVE_EVERY
                if ending or saving or progress.step % 10 == 0:  # Reading the loss waits for the GPU.
                    progress.sums = {name: total.item() for name, total in sums.items()}
                    self.require_finite()
                    bar.update(task, description=f"epoch {self.epoch}  loss {sum(self.mean_losses().values()):.3f}")
                if ending:
                    return
                if saving:
                    saved_at = progress.seconds
                    self.save()

    def step(self, batch: Batch) -> dict[str, torch.Tensor]:
        first = self.progress.step == 0
        torch.manual_seed(hash((self.options.seed, self.progress.step, ranks.rank())))  # For noise, and dropout.
        frames, targets = batch.augmented(self.options.augmentation, self.trainer.speed.device)
        if first:
            ranks.on_first(lambda: self.folder.write(run.BATCH, plots.batch(frames, targets, self.validation.classes)))
        return self.trainer.step(frames, targets)

    def require_finite(self) -> None:
        [failures] = ranks.greatest(self.trainer.failures.item())
        if failures >= min(PATIENCE, max(self.clock.steps - 1, 1)):
            names = ", ".join(self.loader.names(self.progress.step - int(failures)))
            raise InputError(
                f"the loss stopped being finite for {failures:.0f} steps, which changed no weights, starting with the "
                f"batch of {names}: lower --lr, or pass --precision fp32"
            )

    @property
    def epoch(self) -> int:
        return math.ceil(self.progress.step / len(self.loader))

    def mean_losses(self) -> dict[str, float]:
        steps = (self.progress.step - 1) % self.lap + 1
        return {name: total / steps for name, total in self.progress.sums.items()}

    def close_epoch(self) -> None:
        progress, history, split, began = self.progress, self.progress.history, self.validation, time.monotonic()
        searched = self.search(split)
        means = ranks.gathered(self.mean_losses())
        terms = {name: fmean(x[name] for x in means) for name in means[0]}
        per_class = curves(*searched, len(split.classes), split.layout.protocol)
        epoch = {
            "epoch": self.epoch,
            "step": progress.step,
            "seconds": progress.seconds + time.monotonic() - began - sum(x["seconds"] for x in history),
            "loss": sum(terms.values()),
            "losses": terms,
            "skipped": self.trainer.skipped.item(),
            "split": "holdout" if self.options.holdout else "val",
            "threshold": best_threshold(per_class),
            **score(*searched, split.classes, split.layout.protocol),
        }
        history.append(epoch)
        progress.sums, progress.finished = {}, progress.step >= self.clock.steps
        result = f"loss {epoch['loss']:7.3f}   {epoch['split']} AP50 {fraction(epoch['AP50'])}"
        skipped = f"   {epoch['skipped']} steps so far were not finite" * bool(epoch["skipped"])
        say(f"epoch {self.epoch:3}   {result}   {epoch['seconds']:.0f} s{skipped}")

        def publish() -> None:
            if run.best_of(history) is epoch:
                threshold = epoch["threshold"] or THRESHOLD
                self.folder.write(run.PRECISION, plots.precision(per_class, split.classes, threshold))
                self.folder.write(run.MISTAKES, plots.worst_frames(split, searched, threshold))
            self.folder.save(Checkpoint(progress, self.trainer.state()))
            self.folder.publish(self.trainer.averaged, history)

        ranks.on_first(publish)
        progress.closing = time.monotonic() - began
        self.clock.stop_if_asked()

    def search(self, split: Split) -> Searched:
        """Each rank takes its share of the frames, with the first rank's batch-norm statistics."""
        for x in self.trainer.averaged.buffers() if ranks.count() > 1 else ():
            torch.distributed.broadcast(x, 0)
        size = math.ceil(len(split.frames) / ranks.count())
        shares = ranks.gathered(search(self.predictor, split.frames[ranks.rank() * size :][:size])[0])
        return Searched([x for share in shares for x in share.truth], [x for share in shares for x in share.found])

    def save(self) -> None:
        ranks.on_first(lambda: self.folder.save(Checkpoint(self.progress, self.trainer.state())))
        self.clock.stop_if_asked()
