"""Pictures onto the device's canvases, and detections back, without making the host wait."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL.Image import Image, Resampling
from torch import Tensor

from ..data.batches import Frames, fit_scale, fitted
from ..data.pairs import Pair
from ..kernels import Kept

MAX_PINNED = 1920 * 1200  # Pixels. Larger pictures are shrunk on the host, since dozens are in flight.


class Prepared(NamedTuple):
    views: dict[str, Tensor]  # Each (H, W, C), at any size.
    size: tuple[int, int]  # The width and height that boxes refer to.
    extent: tuple[int, int]  # The same, on the canvas.
    canvas: tuple[int, int]


class Uploader:
    def __init__(self, device: torch.device, sizes: Sequence[tuple[int, int]], max_scale: float) -> None:
        """A picture is fitted to the last of `sizes`, and goes onto the first canvas that holds it."""
        self.device, self.sizes, self.max_scale = device, sizes, max_scale
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def prepare(self, pair: Pair) -> Prepared:
        extent = fitted(pair.size, self.sizes[-1], self.max_scale)
        views = {view: self._pinned(image, extent) for view, image in pair._asdict().items() if image}
        return Prepared(views, pair.size, extent, next(x for x in self.sizes if fit_scale(extent, x) >= 1))

    def _pinned(self, image: Image, extent: tuple[int, int]) -> Tensor:
        if image.width * image.height > MAX_PINNED:
            image = image.resize(extent, Resampling.BILINEAR)
        values = np.atleast_3d(np.asarray(image))
        tensor = torch.empty(values.shape, dtype=torch.uint8, pin_memory=self.stream is not None)
        tensor.numpy()[:] = values
        return tensor

    def __call__(self, frames: Sequence[Prepared], batch: int) -> Frames:
        """Canvases past the last frame are empty. On a GPU the copies run beside the batch before."""
        if self.stream is None:
            return self._canvases(frames, batch)
        main = torch.cuda.current_stream(self.device)
        with torch.cuda.stream(self.stream):
            canvases = self._canvases(frames, batch)
        main.wait_stream(self.stream)
        for x in canvases.tensors:
            x.record_stream(main)
        return canvases

    def _canvases(self, frames: Sequence[Prepared], batch: int) -> Frames:
        views, shape = {}, (batch, *frames[0].canvas[::-1])
        for view, first in frames[0].views.items():
            # Left unfilled: the model reads nothing outside a picture's extent.
            canvases = torch.empty(*shape, first.shape[2], dtype=torch.uint8, device=self.device)
            for index, (pictures, _, (width, height), _) in enumerate(frames):
                place(pictures[view], canvases[index, :height, :width])
            views[view] = canvases.movedim(-1, 1)
        extents = [frame.extent for frame in frames] + [(0, 0)] * (batch - len(frames))
        extent = torch.tensor(extents, pin_memory=self.stream is not None)
        return Frames(views.get("visible"), views.get("thermal"), extent.to(self.device, non_blocking=True))


def place(picture: Tensor, area: Tensor) -> None:
    """Copy (H, W, C) pixels into `area`, resized on its device with the filter that training uses."""
    if picture.shape != area.shape:
        picture = picture.to(area.device, non_blocking=True)[None].movedim(-1, 1)
        if area.is_cuda:  # Only a CPU resizes integers.
            picture = picture.float() + 0.5
        picture = F.interpolate(picture, area.shape[:2], mode="bilinear", antialias=True)[0].movedim(0, -1)
    area.copy_(picture, non_blocking=True)


class Download:
    """A batch's detections on their way to the host, where the next batch cannot overwrite them."""

    def __init__(self, kept: Kept) -> None:
        self.arrived = None
        if isinstance(kept.rows, Tensor) and isinstance(kept.counts, Tensor) and kept.rows.is_cuda:
            self.kept = Kept(kept.rows.to("cpu", non_blocking=True), kept.counts.to("cpu", non_blocking=True))
            self.arrived = torch.cuda.current_stream(kept.rows.device).record_event()
        else:
            self.kept = kept

    def wait(self) -> list[np.ndarray]:
        if self.arrived is not None:
            self.arrived.synchronize()
        return [rows.numpy(force=True) for rows in self.kept.frames()]
