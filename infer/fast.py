"""The fast path: the model traced and rewritten for each shape of batch, and on a GPU replayed as one CUDA graph."""

import warnings
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .. import kernels
from ..data.batches import Frames
from ..data.errors import InputNotice
from ..model.detector import Detector
from ..model.speed import Speed
from .engine import TOLERANCE, Dense, Engine, Limits
from .program import Program
from .replay import Replay
from .trace import Untraceable


def given(frames: Frames) -> list[Tensor]:
    return [x for x in frames if x is not None]


class FastEngine(Engine):
    """The weights are read once for each shape of batch, so they must not change."""

    def __init__(self, model: Detector, speed: Speed) -> None:
        super().__init__(model.eval(), replace(speed, compile_mode=None))
        self.reference = Engine(model, replace(self.speed, backend="reference"))
        self.compiles = bool(speed.compile_mode)
        self.pads_batches = speed.device.type == "cuda"
        self.programs: dict[Any, Program | None] = {}
        self.replays: dict[Any, Replay[kernels.Kept]] = {}
        self.levels: Any = ()

    def search(self, frames: Frames, limits: Limits) -> kernels.Kept:
        program = self.program(frames)
        if program is None:
            return self.reference.search(frames, limits)
        if not (program.lanes and kernels.HAS_TRITON):
            return super().search(frames, limits)

        def whole(threshold: Tensor, *tensors: Tensor) -> kernels.Kept:
            return self.select(Dense(*program(*tensors), self.levels), threshold, limits)

        with torch.cuda.device_of(frames.extent):
            inputs = (float(limits.threshold), *given(frames))
            if (key := (program, limits.per_level, limits.per_frame)) not in self.replays:
                self.replays[key] = Replay(whole, inputs)
            return self.replays[key](*inputs)

    def dense(self, frames: Frames) -> Dense:
        program = self.program(frames)
        return self.reference.dense(frames) if program is None else Dense(*program(*given(frames)), self.levels)

    def program(self, frames: Frames) -> Program | None:
        """None where the reference has to serve."""
        shapes = tuple(None if x is None else x.shape for x in frames)
        if shapes not in self.programs:
            try:
                self.programs[shapes] = self._build(frames)
            except Untraceable as error:
                warnings.warn(f"using the slower reference path: {error}", InputNotice, stacklevel=2)
                self.programs[shapes] = None
        return self.programs[shapes]

    def _build(self, frames: Frames) -> Program:
        def network(*tensors: Tensor) -> tuple[Tensor, Tensor]:
            rest = iter(tensors)
            return Engine.dense(self, Frames(*(x if x is None else next(rest) for x in frames)))[:2]

        # Traced on other frames than it is checked on, so that nothing of a frame can pass for a constant.
        program = Program(network, [torch.zeros_like(x) for x in given(frames)])
        if self.compiles:
            program.compile()
        expected = self.reference.dense(Frames(*(x if x is None else x[:1] for x in frames)))
        self.levels = expected.levels
        error = Dense(*(x[:1] for x in program(*given(frames))), self.levels).error(expected)
        if error > TOLERANCE[self.speed.dtype]:
            raise Untraceable(f"the fast one differs from it by {error:.2g}")
        return program
