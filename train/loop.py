"""The training loop."""

import math
import time
from dataclasses import asdict, replace
from typing import Any

import torch

from ..data.batches import to_device
from ..data.errors import InputError
from ..data.files import refuse_to_overwrite
from ..data.layouts import Split, open_split
from ..eval.evaluate import evaluate
from ..eval.report import fraction, show_scores
from ..infer.engine import Engine
from ..infer.predictor import Predictor
from ..infer.terminal import progress, say
from ..model.config import ModelConfig, preset
from ..model.detector import Detector
from ..model.speed import Speed, choose_speed
from .loader import Loader, check_images, hold_out
from .options import TrainOptions
from .run import BEST, FILES, Run
from .step import Trainer


def train(options: TrainOptions, config: ModelConfig | None = None) -> Run:
    """Train `config`, or else the preset that `options` describe. The data set gives the classes and views."""
    options.check()
    named = config is None
    config = config or preset(options.model, backbone=options.backbone, channels=options.channels, size=options.size)
    speed = choose_speed(options.device, options.precision, options.compile)
    refuse_to_overwrite(options.out, FILES)
    training, validation = open_splits(options)
    config = replace(config, classes=training.classes, modality=modality_of(training))
    if named and options.model == "qa2fdet" and training.layout.protocol == "coco":
        config = replace(config, nms_iou=0.6)  # Its setting for VTUAV-det and VTSaR.
    loader = Loader(training, config.size, options.batch, options.seed)
    torch.manual_seed(options.seed)
    model = Detector(config, options.pretrained)
    max_scale = check_images(training, config.size)
    check_images(validation, config.size)

    trainer = Trainer(model, speed, options.recipe, options.epochs * len(loader), options.pretrained, options.lr)
    predictor = Predictor(Engine(model, replace(speed, compile_mode=None)), max_scale)
    run = Run(options.out, {"options": asdict(options), "model": asdict(config)}, max_scale)
    split = "holdout" if options.holdout else "val"
    say(
        f"Training on {len(training.frames)} frames ({training.layout.name} layout, {' and '.join(config.views)}), "
        f"scoring on {len(validation.frames)}; {speed.device}, {str(speed.dtype).removeprefix('torch.')}"
        + ("; the first step compiles, which takes minutes" if speed.compile_mode else "")
    )
    scores = {}
    for epoch in range(1, options.epochs + 1):
        start = time.perf_counter()
        terms = train_epoch(trainer, loader, speed, epoch, f"epoch {epoch}/{options.epochs}")
        scores[epoch] = evaluate(predictor, validation)
        loss, seconds = sum(terms.values()), time.perf_counter() - start
        facts: dict[str, Any] = {"epoch": epoch, "seconds": seconds, "loss": loss, "losses": terms, "split": split}
        run.record(model, facts | scores[epoch])
        ap50 = fraction(scores[epoch]["AP50"])
        say(f"epoch {epoch:3}/{options.epochs}   loss {loss:7.3f}   {split} AP50 {ap50}   {seconds:.0f} s")

    best = run.best["epoch"]
    show_scores(f"{options.out / BEST} is epoch {best}. On {split}:", scores[best])
    if not options.holdout:
        say("That epoch was picked on val, so these figures flatter it. --holdout 0.1 picks on a part of train.")
    return run


def train_epoch(trainer: Trainer, loader: Loader, speed: Speed, epoch: int, title: str) -> dict[str, float]:
    """The mean of each term of the loss."""
    sums: dict[str, torch.Tensor] = {}
    with progress() as bar:
        task = bar.add_task(title, total=len(loader))
        for step, (frames, targets) in enumerate(loader.epoch(epoch), 1):
            terms = trainer.step(to_device(frames, speed.device), to_device(targets, speed.device))
            sums = {name: sums.get(name, 0) + term for name, term in terms.items()}
            bar.advance(task)
            if step % 10 == 0 or step == len(loader):  # Reading the loss waits for the GPU.
                means = {name: total.item() / step for name, total in sums.items()}
                if not math.isfinite(loss := sum(means.values())):
                    raise InputError(
                        f"the loss stopped being finite in epoch {epoch}; earlier epochs' weights are kept: "
                        "lower --lr, or pass --precision fp32"
                    )
                bar.update(task, description=f"{title}  loss {loss:.3f}")
    return means


def open_splits(options: TrainOptions) -> tuple[Split, Split]:
    views = options.modality and ModelConfig(modality=options.modality).views
    training = open_split(options.data, "train", views)
    if options.holdout:
        return hold_out(training, options.holdout)
    return training, open_split(options.data, "val", training.views).with_classes(training.classes)


def modality_of(split: Split) -> Any:
    return "both" if len(split.views) == 2 else split.views[0]
