"""A detector ready for use: images in, boxes in the images' own pixels out."""

import math
import threading
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched, chain, groupby, pairwise
from typing import NamedTuple, overload

import numpy as np
import torch
from PIL.Image import Resampling

from ..data.errors import InputError, InputNotice
from ..data.images import Source
from ..data.pairs import Pair, read_capture
from ..data.registration import Calibration
from ..data.threads import prefetch
from ..model.config import ModelConfig
from ..model.detector import padded
from ..model.streams import has_fixed_size
from . import tiles
from .engine import Engine, Limits
from .transfer import Download, Prepared, Uploader

THRESHOLD = 0.3  # For weights that carry none.
MIN_CANVAS = 256  # The shortest side of a second canvas: a model with a smaller input is quick as it is.


@dataclass(frozen=True)
class Detections:
    """One frame's detections, best first."""

    boxes: np.ndarray  # (N, 4) float32: x1, y1, x2, y2 in the thermal image's pixels
    scores: np.ndarray  # (N,) float32
    labels: list[str]
    class_ids: np.ndarray  # (N,) indices into the model's classes

    def __len__(self) -> int:
        return len(self.scores)

    def above(self, threshold: float, more: int = 0) -> "Detections":
        """Those that score `threshold` or more, and the next `more`."""
        count = int((self.scores.astype(float) >= threshold).sum()) + more
        return Detections(self.boxes[:count], self.scores[:count], self.labels[:count], self.class_ids[:count])


class Ready(NamedTuple):
    """A frame after the host's share of the work on it."""

    parts: list[Prepared]
    tiling: tiles.Tiling
    size: tuple[int, int]  # The width and height that its boxes are wanted for.


def batch_size(device: torch.device, size: tuple[int, int]) -> int:
    """On a GPU, 16 frames of 640x512 for each 16 GB, and no more than 16."""
    if device.type != "cuda":
        return 1
    room = torch.cuda.get_device_properties(device).total_memory // (3000 * size[0] * size[1])
    return min(max(room, 1), 16)


def canvases(config: ModelConfig) -> list[tuple[int, int]]:
    """The model's input and, before it, one of under half its area: for 640x512, room for a sensor of 384x288."""
    small = padded(*(math.ceil(0.6 * side) for side in config.size))
    fits = min(small) >= MIN_CANVAS and not has_fixed_size(config.backbone)
    return [small, config.size] if fits else [config.size]


class Predictor:
    def __init__(
        self,
        engine: Engine,
        max_scale: float = 1.0,
        threshold: float | None = None,
        tile_scale: float | None = None,
        calibration: Calibration | None = None,
    ) -> None:
        self.tile_scale, self.calibration = tile_scale, calibration
        self.threshold = THRESHOLD if threshold is None else threshold
        self.engine, self.config = engine, engine.model.config
        self.uploader = Uploader(engine.speed.device, canvases(self.config), max_scale)
        self.on_gpu = engine.speed.device.type == "cuda"
        self.batch = batch_size(engine.speed.device, self.config.size)
        self.lock = threading.Lock()  # An engine has one set of inputs and outputs.

    @property
    def classes(self) -> tuple[str, ...]:
        return self.config.classes

    @overload
    def __call__(
        self, *, visible: Source | None = None, thermal: Source | None = None, threshold: float | None = None
    ) -> Detections: ...

    @overload
    def __call__(
        self,
        *,
        visible: list[Source] | None = None,
        thermal: list[Source] | None = None,
        threshold: float | None = None,
    ) -> list[Detections]: ...

    def __call__(
        self,
        *,
        visible: Source | list[Source] | None = None,
        thermal: Source | list[Source] | None = None,
        threshold: float | None = None,
    ) -> Detections | list[Detections]:
        """Search one frame, or a list of them. A view is a path, a PIL image, an array or a tensor."""
        limits = self.limits(threshold)
        given = {view: x for view, x in (("visible", visible), ("thermal", thermal)) if x is not None}
        used = self.usable(list(given))
        lengths = {len(x) if isinstance(x, list | tuple) else None for x in given.values()}
        if len(lengths) > 1:
            raise InputError("visible and thermal must be one image each, or lists of the same length")
        count = lengths.pop()
        columns = {view: x if isinstance(x, list | tuple) else [x] for view, x in given.items() if view in used}

        def load(index: int) -> tuple[int, Ready]:
            colour, heat = (columns[view][index] if view in columns else None for view in Pair._fields)
            if any(column[index] is None for column in columns.values()):
                raise InputError(f"frame {index} lacks a view that the others have: search it in a call of its own")
            return index, self.prepare(*read_capture(colour, heat, self.calibration)[:2])

        frames = [load(0)] if count is None else prefetch(load, range(count))
        results = [found for _, found in self.stream(frames, count or 1, limits)]
        return results[0] if count is None else results

    def limits(self, threshold: float | None) -> Limits:
        return Limits(self.threshold if threshold is None else threshold)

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

    def prepare(self, pair: Pair, size: tuple[int, int] | None = None) -> Ready:
        """Any thread may do this. Boxes will be for a picture of `size`: by default, the pair's."""
        tiling = tiles.plan(pair.size, self.config.size, self.tile_scale)
        used = Pair(*(image if view in self.config.views else None for view, image in pair._asdict().items()))
        if used.size != pair.size:
            used = used._replace(visible=used.main.resize(pair.size, Resampling.BILINEAR))
        parts = [self.uploader.prepare(tiles.cut(used, window)) for window in tiling.windows.tolist()]
        return Ready(parts, tiling, size or pair.size)

    def stream[T](
        self, frames: Iterable[tuple[T, Ready]], count: int, limits: Limits
    ) -> Iterator[tuple[T, Detections]]:
        """Each frame's tag with its detections, in order."""
        parts = (((tag, frame), part) for tag, frame in frames for part in frame.parts)
        found: list[np.ndarray] = []
        for ((tag, frame), part), rows in self._search(parts, count, limits):
            corner = frame.tiling.windows[len(found), :2]
            boxes = rows[:, :4] / np.tile(part.extent, 2) * np.tile(part.size, 2) + np.tile(corner, 2)
            found.append(np.c_[boxes, rows[:, 4:]])
            if len(found) == len(frame.parts):
                rows, found = tiles.join(frame.tiling, found, self.config.nms_iou), []
                boxes = rows[:, :4] / np.tile(frame.parts[0].size, 2) * np.tile(frame.size, 2)
                scores, ids = rows[:, 4].astype(np.float32), rows[:, 5].astype(np.int64)
                yield tag, Detections(boxes.astype(np.float32), scores, [self.classes[i] for i in ids], ids)

    def _search[T](
        self, parts: Iterable[tuple[T, Prepared]], count: int, limits: Limits
    ) -> Iterator[tuple[tuple[T, Prepared], np.ndarray]]:
        """A GPU works on a batch while the one before is handed out."""
        # A short batch is filled up, so that a job builds one shape for each canvas and set of views.
        size = self.batch if count > self.batch // 4 else 1
        runs = groupby(parts, lambda part: (part[1].canvas, *part[1].views))
        batches = (x for _, alike in runs for x in batched(alike, size))
        started = ((batch, self._start([x for _, x in batch], size, count, limits)) for batch in batches)
        if self.on_gpu:
            started = (current for current, _ in pairwise(chain(started, [None])) if current)
        for batch, download in started:
            yield from zip(batch, download.wait(), strict=False)

    def _start(self, frames: list[Prepared], size: int, count: int, limits: Limits) -> Download:
        with self.lock:
            return Download(self.engine.search(self.uploader(frames, size), limits, count))
