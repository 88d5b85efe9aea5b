"""The fast path: the model traced and rewritten for each shape of batch, and on a GPU replayed as one CUDA graph."""

import warnings
from dataclasses import dataclass, field, replace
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

# The frames over which compiling a full-size preset repays its time: see docs/performance.md.
REPAYING = {"cpu": 2_000, "cuda": 50_000}


@dataclass
class Shape:
    """What is kept for one shape of batch."""

    program: Program | None  # None where the reference has to serve.
    frames: int = 0  # Searched so far.
    settled: bool = False  # Whether compiling has been tried.
    replays: dict[Any, Replay[kernels.Kept]] = field(default_factory=dict)


class FastEngine(Engine):
    """The weights must not change. With `compile` None, the light steps are compiled once a job is long enough."""

    def __init__(self, model: Detector, speed: Speed, compile: bool | None = None) -> None:
        super().__init__(model.eval(), replace(speed, compile_mode=None))
        self.reference = Engine(model, replace(self.speed, backend="reference"))
        self.compile_after = {None: REPAYING[speed.device.type], True: 0, False: torch.inf}[compile]
        self.shapes: dict[Any, Shape] = {}
        self.levels: Any = ()

    def search(self, frames: Frames, limits: Limits, job: int = 0) -> kernels.Kept:
        shape = self._shape(frames, job)
        shape.frames += len(frames.extent)
        if (program := shape.program) is None:
            return self.reference.search(frames, limits)

        def whole(threshold: Tensor, *tensors: Tensor) -> kernels.Kept:
            return self.select(self._run(program, *tensors), threshold, limits)

        if not (program.lanes and kernels.HAS_TRITON):
            return whole(self.threshold(limits), *frames.tensors)
        with torch.cuda.device_of(frames.extent):
            if (caps := (limits.per_level, limits.per_frame)) not in shape.replays:
                shape.replays[caps] = Replay(whole, (self.threshold(limits), *frames.tensors))
            return shape.replays[caps](self.threshold(limits), *frames.tensors)

    def dense(self, frames: Frames) -> Dense:
        program = self._shape(frames).program
        return self.reference.dense(frames) if program is None else self._run(program, *frames.tensors)

    def _run(self, program: Program, *tensors: Tensor) -> Dense:
        scores, boxes = program(*tensors)
        return Dense(scores, boxes, self.levels)

    def _shape(self, frames: Frames, job: int = 0) -> Shape:
        key = tuple(None if x is None else x.shape for x in frames)
        if key not in self.shapes:
            self.shapes[key] = Shape(self._trace(frames))
        shape = self.shapes[key]
        if shape.program and not shape.settled and max(shape.frames, job) >= self.compile_after:
            shape = self.shapes[key] = Shape(self._compile(shape.program, frames), settled=True)
        return shape

    def _trace(self, frames: Frames) -> Program | None:
        def network(*tensors: Tensor) -> tuple[Tensor, Tensor]:
            rest = iter(tensors)
            return Engine.dense(self, frames.map(lambda _: next(rest)))[:2]

        try:
            # On other frames than it is checked on, so that nothing of a frame can pass for a constant.
            return self._checked(Program(network, frames.map(torch.zeros_like).tensors), frames)
        except Untraceable as error:
            warnings.warn(f"using the slower reference path: {error}", InputNotice, stacklevel=2)
            return None

    def _compile(self, program: Program, frames: Frames) -> Program:
        try:
            return self._checked(program.compiled(frames.tensors), frames)
        except (Untraceable, torch._dynamo.exc.TorchDynamoException) as error:
            cause = str(error).strip().splitlines()[0]
            warnings.warn(f"going on without compiling, which failed: {cause}", InputNotice, stacklevel=2)
            return program

    def _checked(self, program: Program, frames: Frames) -> Program:
        expected = self.reference.dense(frames.map(lambda x: x[:1]))
        self.levels = expected.levels
        scores, boxes = program(*frames.tensors)
        if (error := Dense(scores[:1], boxes[:1], self.levels).error(expected)) > TOLERANCE[self.speed.dtype]:
            raise Untraceable(f"the fast path differs from the reference by {error:.2g}")
        return program
