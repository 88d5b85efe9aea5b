"""Inputs and weights that need no data set."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from ..data.batches import Frames, Targets, stack_frames, stack_targets, to_device
from ..data.pairs import Pair
from ..data.scenes import generate
from ..infer.engine import SCORING
from ..model.config import ModelConfig
from ..model.detector import Detector
from ..model.speed import Speed

CANDIDATES = 300  # Scores above the threshold in each frame: a realistic load for NMS.


def random_frames(config: ModelConfig, batch: int, device: torch.device) -> Frames:
    width, height = config.size
    visible, thermal = (
        torch.randint(256, (batch, height, width, channels), dtype=torch.uint8, device=device).permute(0, 3, 1, 2)
        if view in config.views
        else None
        for view, channels in (("visible", 3), ("thermal", 1))
    )
    return Frames(visible, thermal, torch.tensor([config.size] * batch, device=device))


def laid_out(frames: Frames, speed: Speed) -> Frames:
    """Planar for a variant that is not channels-last: PyTorch follows its input's format."""
    if speed.channels_last:
        return frames
    visible, thermal = (x if x is None else x.clone(memory_format=torch.contiguous_format) for x in frames[:2])
    return Frames(visible, thermal, frames.extent)


def scene_batches(config: ModelConfig, batch: int, count: int, device: torch.device) -> list[tuple[Frames, Targets]]:
    """Batches of generated scenes, all of one shape."""
    scenes = [generate(seed, config.size) for seed in range(batch + count - 1)]
    pairs = [Pair(*(x if view in config.views else None for view, x in s.pair._asdict().items())) for s in scenes]
    labels = [replace(s.labels, classes=np.arange(len(s.people)) % len(config.classes)) for s in scenes]
    slots = max(1, *(len(scene.people) for scene in scenes))
    return [
        (
            to_device(stack_frames(pairs[i : i + batch], config.size), device),
            to_device(stack_targets(labels[i : i + batch], slots), device),
        )
        for i in range(count)
    ]


@torch.no_grad()
def random_model(config: ModelConfig, frames: Frames | None = None) -> Detector:
    """Random weights that behave as trained ones do: no branch is zero, logits spread by 1, and hundreds pass."""
    torch.manual_seed(0)
    model = Detector(config)
    for name, parameter in model.named_parameters():
        if name.endswith("weight") and not parameter.any():
            nn.init.normal_(parameter, *((0.2, 0.02) if parameter.ndim == 1 else (0, 0.02)))
    frames = frames or random_frames(config, 1, torch.device("cpu"))
    model.head.classify.weight /= model.eval()(frames).head.logits.std()
    logits = model(frames).head.logits.flatten()
    passing = logits.topk(min(CANDIDATES, len(logits) // 10)).values[-1]
    assert model.head.classify.bias is not None
    model.head.classify.bias += math.log(SCORING.threshold / (1 - SCORING.threshold)) - passing
    return model
