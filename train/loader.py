"""Shuffled and padded batches of a training split, from frames that are decoded once."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data.batches import Frames, Targets, fit_scale, resized, stack_frames, stack_targets, to_device
from ..data.errors import InputError
from ..data.labels import Labels
from ..data.splits import Example, Frame, Split, report_repairs
from ..data.threads import prefetch
from ..infer.terminal import tracked
from . import ranks
from .augment import DRAWS, augment
from .options import Augmentation


class Batch(NamedTuple):
    """One rank's share of a step."""

    frames: Frames
    targets: Targets
    draws: Tensor  # For `augment`.

    def augmented(self, how: Augmentation, device: torch.device) -> tuple[Frames, Targets]:
        draws = self.draws.to(device, non_blocking=True)
        return augment(to_device(self.frames, device), to_device(self.targets, device), draws, how)


class Loader:
    """All batches have one shape, so a step is compiled once. A batch depends only on the seed and its step."""

    def __init__(self, split: Split, size: tuple[int, int], batch: int, seed: int, pinned: bool = False) -> None:
        self.split, self.size, self.seed, self.pinned = split, size, seed, pinned
        self.batch = min(batch, len(split.frames))
        self.slots = max(len(frame.labels.boxes) for frame in split.frames)
        self.cache: list[tuple[Frames, Labels]] = []
        if all(frame.labels.ignored.all() for frame in split.frames):
            raise InputError(f"{split.source} has no box to learn from: check the labels")

    def __len__(self) -> int:
        return len(self.split.frames) // self.batch

    def check(self, budget: float) -> tuple[float, float]:
        """Read every frame, keeping as many as fit in `budget` bytes. Returns the range of their scales and 1."""
        scales = {1.0}
        for example in checked(self.split):
            scales.add(fit_scale(example.pair.size, self.size))
            if budget >= 0:
                frames, labels = fitted_frame(example, self.size)
                if (budget := budget - sum(x.nbytes for x in frames.tensors)) >= 0:
                    self.cache.append((frames, labels))
        return min(scales), max(scales)

    def plan(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """The frames of each step, and their draws."""
        rng = np.random.default_rng((self.seed, epoch))
        order = rng.permutation(len(self.split.frames))[: len(self) * self.batch].reshape(len(self), self.batch)
        return order, rng.random((*order.shape, sum(DRAWS.values())), np.float32)

    def batches(self, step: int, count: int) -> Iterator[Batch]:
        """`count` of them, from `step` of the run on."""
        first, done = divmod(step, len(self))
        shares = ([x[:, ranks.rank() :: ranks.count()] for x in self.plan(epoch)] for epoch in itertools.count(first))
        steps = itertools.chain.from_iterable(zip(*share, strict=True) for share in shares)
        return prefetch(self._load, itertools.islice(steps, done, done + count))

    def names(self, step: int) -> list[str]:
        epoch, done = divmod(step, len(self))
        return [str(self.split.frames[index].paths.main) for index in self.plan(epoch)[0][done]]

    def _load(self, plan: tuple[np.ndarray, np.ndarray]) -> Batch:
        frames, labels = zip(*map(self._frame, plan[0]), strict=True)
        parts = iter(zip(*(x.tensors for x in frames), strict=True))
        stacked = frames[0].map(lambda _: self._joined(next(parts)))
        targets = Targets(*(self._joined([x]) for x in stack_targets(labels, self.slots)))
        return Batch(stacked, targets, self._joined([torch.tensor(plan[1])]))

    def _joined(self, parts: Sequence[Tensor]) -> Tensor:
        """By NumPy: PyTorch would start a pool of threads in each of the loading ones."""
        shape = (sum(map(len, parts)), *parts[0].shape[1:])
        layout = torch.channels_last if len(shape) == 4 else torch.contiguous_format
        joined = torch.empty(shape, dtype=parts[0].dtype, pin_memory=self.pinned, memory_format=layout)
        np.concatenate([x.numpy() for x in parts], out=joined.numpy())
        return joined

    def _frame(self, index: int) -> tuple[Frames, Labels]:
        return (
            self.cache[index] if index < len(self.cache) else fitted_frame(self.split.frames[index].load(), self.size)
        )


def fitted_frame(example: Example, size: tuple[int, int]) -> tuple[Frames, Labels]:
    pair = resized(example.pair, size)
    boxes = example.labels.boxes * np.tile(np.divide(pair.size, example.pair.size), 2)
    return stack_frames([pair], size), replace(example.labels, boxes=boxes)


def checked(split: Split) -> Iterator[Example]:
    """Every frame, so that a bad one stops the run before it starts."""
    repairs: Counter[str] = Counter()
    for example in tracked(prefetch(Frame.load, split.frames), len(split.frames), "checking images"):
        repairs += example.repairs
        yield example
    report_repairs(split, repairs)


def hold_out(split: Split, fraction: float) -> tuple[Split, Split]:
    """The frames to train on and those held out. Every seed holds out the same ones."""
    count = round(fraction * len(split.frames))
    if not 0 < count < len(split.frames):
        raise InputError(f"--holdout {fraction} of {len(split.frames)} frames leaves one side empty: change it")
    held = np.random.default_rng(0).permutation(len(split.frames)) < count
    parts: list[Sequence[Frame]] = [[split.frames[i] for i in np.flatnonzero(side).tolist()] for side in (~held, held)]
    return replace(split, frames=parts[0]), replace(split, frames=parts[1])
