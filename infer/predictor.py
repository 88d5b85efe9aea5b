"""A detector ready for use: images in, boxes in the images' own pixels out."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched
from typing import NamedTuple, overload

import numpy as np
import torch
from torch import Tensor

from ..data.batches import Frames, prefetch, resized, stack_frames, to_device
from ..data.errors import InputError, InputNotice
from ..data.images import Pair, Source, read_pair
from ..model.detector import Detector
from ..model.speed import Speed, accelerate
from .defaults import THRESHOLD
from .select import Limits, Selection, clipped, select


@dataclass(frozen=True)
class Detections:
    """One frame's detections, best first."""

    boxes: np.ndarray  # (N, 4) float32: x1, y1, x2, y2 in the thermal image's pixels
    scores: np.ndarray  # (N,) float32
    labels: list[str]
    class_ids: np.ndarray  # (N,) indices into the model's classes

    def __len__(self) -> int:
        return len(self.scores)


class Prepared(NamedTuple):
    pair: Pair  # At the network's scale.
    size: tuple[int, int]  # As it was given.


class Predictor:
    def __init__(self, model: Detector, speed: Speed, max_scale: float = 1.0) -> None:
        self.model, self.speed, self.max_scale = model, speed, max_scale
        self.config = model.config
        self.batch = 8 if speed.device.type == "cuda" else 1
        self._dense = accelerate(model, self._forward, speed)

    @property
    def classes(self) -> tuple[str, ...]:
        return self.config.classes

    @overload
    def __call__(
        self, *, visible: Source | None = None, thermal: Source | None = None, threshold: float = THRESHOLD
    ) -> Detections: ...

    @overload
    def __call__(
        self, *, visible: list[Source] | None = None, thermal: list[Source] | None = None, threshold: float = THRESHOLD
    ) -> list[Detections]: ...

    def __call__(
        self,
        *,
        visible: Source | list[Source] | None = None,
        thermal: Source | list[Source] | None = None,
        threshold: float = THRESHOLD,
    ) -> Detections | list[Detections]:
        """Search one frame, or a list of them. A view is a path, a PIL image, an array or a tensor."""
        limits = limits_for(threshold)
        given = {view: x for view, x in (("visible", visible), ("thermal", thermal)) if x is not None}
        used = self.usable(list(given))
        lengths = {len(x) if isinstance(x, list | tuple) else None for x in given.values()}
        if len(lengths) > 1:
            raise InputError("visible and thermal must be one image each, or lists of the same length")
        count = lengths.pop()
        columns = {view: x if isinstance(x, list | tuple) else [x] for view, x in given.items() if view in used}

        def load(index: int) -> Prepared:
            if any(column[index] is None for column in columns.values()):
                raise InputError(f"frame {index} lacks a view that the others have: search it in a call of its own")
            return self.prepare(read_pair(*(columns[v][index] if v in columns else None for v in Pair._fields)))

        if count is None:
            return self.detect([load(0)], limits)[0]
        batches = batched(prefetch(load, range(count)), self.batch)
        return [found for frames in batches for found in self.detect(frames, limits)]

    def usable(self, views: Sequence[str]) -> list[str]:
        """Those of `views` that the model reads. Says so when they are not just what it was trained on."""
        trained = self.config.views
        used = [view for view in trained if view in views]
        if not used:
            raise InputError(f"these weights need the {' or '.join(trained)} view, and none was given")
        if len(used) < len(views):
            warnings.warn(f"these weights use only the {used[0]} view", InputNotice, stacklevel=3)
        if len(used) < len(trained):
            text = f"these weights were trained on both views, and miss more people with only the {used[0]} one"
            warnings.warn(text, InputNotice, stacklevel=3)
        return used

    def prepare(self, pair: Pair) -> Prepared:
        return Prepared(resized(pair, self.config.size, self.max_scale), pair.size)

    def detect(self, frames: Sequence[Prepared], limits: Limits) -> list[Detections]:
        pairs = [frame.pair for frame in frames]
        if self.speed.compile_mode and len(pairs) > 1:
            pairs += pairs[-1:] * (-len(pairs) % self.batch)  # So that only two batch sizes are ever compiled.
        selections = self.search(to_device(stack_frames(pairs, self.config.size), self.speed.device), limits)
        results = []
        for frame, selection in zip(frames, selections, strict=False):
            boxes, scores, classes = (x.numpy(force=True) for x in selection)
            boxes = (boxes / np.tile(frame.pair.size, 2) * np.tile(frame.size, 2)).astype(np.float32)
            results.append(Detections(boxes, scores, [self.classes[i] for i in classes], classes))
        return results

    def search(self, frames: Frames, limits: Limits) -> list[Selection]:
        """From uint8 frames on the device to final boxes in input pixels."""
        scores, boxes, counts = self.dense(frames)
        return [select(*frame, counts, limits, self.config.nms_iou) for frame in zip(scores, boxes, strict=True)]

    @torch.no_grad()
    def dense(self, frames: Frames) -> tuple[Tensor, Tensor, list[int]]:
        """Every cell's scores and box, and the number of cells in each level."""
        if self.model.training:
            self.model.eval()
        return self._dense(frames)

    def _forward(self, frames: Frames) -> tuple[Tensor, Tensor, list[int]]:
        output = self.model(frames)
        return output.head.logits.sigmoid(), clipped(output.head.boxes, frames.extent), output.grid.counts


def limits_for(threshold: float) -> Limits:
    if not 0 <= threshold <= 1:
        raise InputError(f"the threshold is {threshold}: give a score from 0 to 1")
    return Limits(threshold)
