"""Shuffled, flipped and padded batches of a training split."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from PIL import ImageOps

from ..data.batches import Frames, Targets, fit_scale, prefetch, resized, stack_frames, stack_targets
from ..data.errors import InputError
from ..data.images import Pair
from ..data.labels import Labels
from ..data.layouts import Frame, Split, report_repairs
from ..infer.terminal import tracked


class Loader:
    """All batches have one shape, so a step is compiled once. An epoch depends only on the seed and its number."""

    def __init__(self, split: Split, size: tuple[int, int], batch: int, seed: int) -> None:
        self.frames, self.size, self.seed = split.frames, size, seed
        self.batch = min(batch, len(self.frames))
        self.slots = max(len(frame.labels.boxes) for frame in self.frames)
        if all(frame.labels.ignored.all() for frame in self.frames):
            raise InputError(f"{split.source} has no box to learn from: check the labels")

    def __len__(self) -> int:
        return len(self.frames) // self.batch

    def epoch(self, number: int) -> Iterator[tuple[Frames, Targets]]:
        rng = np.random.default_rng((self.seed, number))
        order = rng.permutation(len(self.frames))[: len(self) * self.batch]
        plan = np.stack([order, rng.integers(2, size=len(order))], 1)
        return prefetch(self._load, plan.reshape(len(self), self.batch, 2))

    def _load(self, plan: np.ndarray) -> tuple[Frames, Targets]:
        pairs, labels = zip(*(augmented(self.frames[index], self.size, flip) for index, flip in plan), strict=True)
        return stack_frames(pairs, self.size), stack_targets(labels, self.slots)


def augmented(frame: Frame, size: tuple[int, int], flip: bool) -> tuple[Pair, Labels]:
    original, labels, _ = frame.load()
    pair = resized(original, size)
    boxes = labels.boxes * np.tile(np.divide(pair.size, original.size), 2)
    if flip:
        pair = Pair(*(image and ImageOps.mirror(image) for image in pair))
        boxes[:, [0, 2]] = pair.size[0] - boxes[:, [2, 0]]
    return pair, replace(labels, boxes=boxes)


def check_images(split: Split, size: tuple[int, int]) -> float:
    """Read every frame, so that a bad one stops the run before it starts. Returns the greatest enlargement."""
    max_scale = 1.0
    repairs: Counter[str] = Counter()
    for example in tracked(prefetch(Frame.load, split.frames), len(split.frames), "checking images"):
        max_scale = max(max_scale, fit_scale(example.pair.size, size))
        repairs += example.repairs
    report_repairs(split, repairs)
    return max_scale


def hold_out(split: Split, fraction: float) -> tuple[Split, Split]:
    """The frames to train on and those held out. Every seed holds out the same ones."""
    count = round(fraction * len(split.frames))
    if not 0 < count < len(split.frames):
        raise InputError(f"--holdout {fraction} of {len(split.frames)} frames leaves one side empty: change it")
    held = np.random.default_rng(0).permutation(len(split.frames)) < count
    parts: list[Sequence[Frame]] = [[split.frames[i] for i in np.flatnonzero(side).tolist()] for side in (~held, held)]
    return replace(split, frames=parts[0]), replace(split, frames=parts[1])
