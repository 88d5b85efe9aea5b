"""Fitting frames into the network's input, and stacking them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from .labels import Labels
from .pairs import Pair


class Frames(NamedTuple):
    """A batch of uint8 canvases (B, C, H, W), each with its picture at the top left."""

    visible: Tensor | None
    thermal: Tensor | None
    extent: Tensor  # (B, 2): each picture's width and height.

    def map(self, change: Callable[[Tensor], Tensor]) -> "Frames":
        visible, thermal = (x if x is None else change(x) for x in self[:2])
        return Frames(visible, thermal, change(self.extent))

    @property
    def tensors(self) -> list[Tensor]:
        return [x for x in self if x is not None]


class Targets(NamedTuple):
    """A batch's boxes in input pixels, padded to one count. Padding is neither counted nor ignored."""

    boxes: Tensor  # (B, G, 4)
    classes: Tensor  # (B, G)
    counted: Tensor  # (B, G)
    ignored: Tensor  # (B, G)
    shift: Tensor  # (B, 2): the x and y by which augmentation moved the visible view.


def to_device[T: (Frames, Targets)](batch: T, device: torch.device) -> T:
    return type(batch)(*(x if x is None else x.to(device, non_blocking=True) for x in batch))  # type: ignore[arg-type]


def fit_scale(frame: tuple[int, int], size: tuple[int, int]) -> float:
    return min(size[0] / frame[0], size[1] / frame[1])


def fitted(frame: tuple[int, int], size: tuple[int, int], max_scale: float = float("inf")) -> tuple[int, int]:
    """As large as fits `size` with the same aspect, but enlarged by no more than `max_scale`."""
    scale = min(fit_scale(frame, size), max_scale)
    return max(round(frame[0] * scale), 1), max(round(frame[1] * scale), 1)


def resized(pair: Pair, size: tuple[int, int]) -> Pair:
    return Pair(*(image and image.resize(fitted(pair.size, size), Image.Resampling.BILINEAR) for image in pair))


def stack_frames(pairs: Sequence[Pair], size: tuple[int, int]) -> Frames:
    """Pairs that fit `size` and have the same views, as channels-last canvases."""
    views: list[Tensor | None] = []
    for images, channels in zip(zip(*pairs, strict=True), (3, 1), strict=True):
        if images[0] is None:
            views.append(None)
            continue
        canvases = np.zeros((len(pairs), size[1], size[0], channels), np.uint8)
        for canvas, image in zip(canvases, images, strict=True):
            canvas[: image.height, : image.width] = np.atleast_3d(np.asarray(image))
        views.append(torch.from_numpy(canvases).permute(0, 3, 1, 2))
    return Frames(views[0], views[1], torch.tensor([pair.size for pair in pairs]))


def stack_targets(labels: Sequence[Labels], slots: int) -> Targets:
    boxes = np.tile(np.float32([0, 0, 1, 1]), (len(labels), slots, 1))
    classes = np.zeros((len(labels), slots), np.int64)
    counted, ignored = (np.zeros((len(labels), slots), bool) for _ in range(2))
    for i, frame in enumerate(labels):
        count = len(frame.boxes)
        boxes[i, :count], classes[i, :count] = frame.boxes, frame.classes
        counted[i, :count], ignored[i, :count] = ~frame.ignored, frame.ignored
    return Targets(*map(torch.from_numpy, (boxes, classes, counted, ignored, np.zeros((len(labels), 2), np.float32))))
