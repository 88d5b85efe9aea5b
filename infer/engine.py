"""From uint8 frames on the device to final boxes, by running the model as it is written."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .. import kernels
from ..data.batches import Frames
from ..data.errors import InputError
from ..model.detector import Detector
from ..model.speed import Speed, accelerate

# Of `Dense.error`, after a hundred layers of rounding. Float32 convolutions use TF32 on a GPU.
TOLERANCE = {torch.float32: 0.03, torch.float16: 0.05, torch.bfloat16: 0.2}


@dataclass(frozen=True)
class Limits:
    threshold: float
    per_level: int | None = None
    per_frame: int | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.threshold <= 1:
            raise InputError(f"the threshold is {self.threshold}: give a score from 0 to 1")


SCORING = Limits(threshold=0.05, per_level=1000, per_frame=100)  # The papers' settings.


class Dense(NamedTuple):
    """Every cell's scores (B, N, K) and box (B, N, 4), and the number of cells in each level."""

    scores: Tensor
    boxes: Tensor
    levels: Sequence[int]

    @property
    def first(self) -> "Dense":
        return Dense(self.scores[:1], self.boxes[:1], self.levels)

    def error(self, expected: "Dense") -> float:
        """The worse of the logits' error against their spread (at least 1), and the boxes' against their sizes."""
        logits, wanted = self.scores.logit(1e-6), expected.scores.logit(1e-6)
        sizes = expected.boxes[..., 2:] - expected.boxes[..., :2]
        logit_error = (logits - wanted).square().mean().sqrt() / wanted.std().clamp_min(1)
        box_error = (self.boxes - expected.boxes).norm() / sizes.norm().clamp_min(1)
        return logit_error.maximum(box_error).nan_to_num(torch.inf).item()


class Engine:
    """What a call returns may be overwritten by the next."""

    def __init__(self, model: Detector, speed: Speed) -> None:
        self.model, self.speed = model, speed
        self._network = accelerate(model, self._forward, speed)

    def search(self, frames: Frames, limits: Limits, job: int = 0) -> kernels.Kept:
        """`job` is the number of frames in the job that these belong to, where that is known."""
        return self.select(self.dense(frames), self.threshold(limits), limits)

    def threshold(self, limits: Limits) -> Tensor:
        return torch.full((), limits.threshold, dtype=torch.float32, device=self.speed.device)

    @torch.no_grad()
    def dense(self, frames: Frames) -> Dense:
        if self.model.training:
            self.model.eval()
        return Dense(*self._network(frames))

    def select(self, dense: Dense, threshold: Tensor, limits: Limits) -> kernels.Kept:
        with kernels.backend(self.speed.backend):
            rules = (dense.levels, self.model.config.nms_iou, limits.per_level, limits.per_frame)
            return kernels.nms(dense.scores, dense.boxes, threshold, *rules)

    def _forward(self, frames: Frames) -> tuple[Tensor, Tensor, list[int]]:
        output = self.model(frames)
        # Boxes are cut to their pictures. Those that lie in the padding become empty.
        boxes = torch.minimum(output.head.boxes.clamp_min(0), frames.extent.repeat(1, 2)[:, None])
        return output.head.logits.sigmoid(), boxes, output.grid.counts
