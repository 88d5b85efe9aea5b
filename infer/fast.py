"""The fast path: the model traced and rewritten for each shape of batch, and on a GPU replayed as one CUDA graph."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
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

# The frames over which compiling a full-size preset repays its time: see docs/performance.md.
REPAYING = {"cpu": 2_000, "cuda": 50_000}
type Search = Callable[..., kernels.Kept]  # Of a threshold and the frames' tensors.


@dataclass
class Shape:
    """What is kept for one shape of batch."""

    program: Program | None  # None where the reference has to serve.
    frames: int = 0  # Searched so far.
    settled: bool = False  # Whether compiling has been tried.
    searches: dict[Any, Search] = field(default_factory=dict)


@contextmanager
def giving_way(instead: str) -> Iterator[None]:
    """A step of building that fails costs speed, and not the job."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, torch._dynamo.exc.TorchDynamoException) as error:
        cause = str(error).strip().partition("\n")[0]
        warnings.warn(f"{instead}, since the fast path failed: {cause}", InputNotice, stacklevel=3)


def traced(engine: Engine, frames: Frames, for_gpu: bool | None = None) -> Program:
    """Recorded on blank frames of this shape, so that a check on these shows anything of a frame that was kept."""

    def network(*tensors: Tensor) -> tuple[Tensor, Tensor]:
        rest = iter(tensors)
        return Engine.dense(engine, frames.map(lambda _: next(rest)))[:2]

    return Program(network, frames.map(torch.zeros_like).tensors, for_gpu)


class FastEngine(Engine):
    """The weights must not change. With `compile` None, the light steps are compiled once a job is long enough."""

    def __init__(self, model: Detector, speed: Speed, compile: bool | None = None) -> None:
        super().__init__(model.eval(), replace(speed, compile_mode=None))
        self.reference = Engine(model, replace(self.speed, backend="reference"))
        repaying = REPAYING[speed.device.type] * max(256 / model.config.channels, 1)  # A narrow model gains less.
        self.compile_after = {None: repaying, True: 0, False: torch.inf}[compile]
        self.captures = speed.device.type == "cuda" and kernels.HAS_TRITON
        self.shapes: dict[Any, Shape] = {}
        self.levels: dict[torch.Size, Sequence[int]] = {}  # The cells of each level, for each canvas.
        # Freeing a block this large teaches glibc to keep a frame's maps, which it would else fault in for every frame.
        torch.empty(31 << 20, dtype=torch.uint8)

    @torch.inference_mode(False)  # A caller's mode would change the trace, and lock a graph's inputs.
    def search(self, frames: Frames, limits: Limits, job: int = 0) -> kernels.Kept:
        shape, caps = self._shape(frames, job), (limits.per_level, limits.per_frame)
        shape.frames += len(frames.extent)
        if not shape.program:
            return self.reference.search(frames, limits)
        if caps not in shape.searches:
            shape.searches[caps] = self._search_with(shape.program, frames, limits)
        return shape.searches[caps](self.threshold(limits), *frames.tensors)

    def dense(self, frames: Frames) -> Dense:
        program = self._shape(frames).program
        return self.reference.dense(frames) if program is None else self._run(program, *frames.tensors)

    def _run(self, program: Program, *tensors: Tensor) -> Dense:
        scores, boxes = program(*tensors)
        return Dense(scores, boxes, self.levels[tensors[0].shape[2:]])

    def _search_with(self, program: Program, frames: Frames, limits: Limits) -> Search:
        def whole(engine: Engine, threshold: Tensor, *tensors: Tensor) -> kernels.Kept:
            return engine.select(self._run(program, *tensors), threshold, limits)

        if self.captures:
            with giving_way("going on without a CUDA graph"):
                return self._captured(partial(whole, self), program, frames, limits)
        return partial(whole, self.reference)

    def _shape(self, frames: Frames, job: int = 0) -> Shape:
        key = tuple(None if x is None else x.shape for x in frames)
        if key not in self.shapes:
            program = None
            with giving_way("using the slower reference path"):
                program = self._checked(traced(self, frames), frames)
            self.shapes[key] = Shape(program)
        shape = self.shapes[key]
        if shape.program and not shape.settled and max(shape.frames, job) >= self.compile_after:
            shape.settled = True
            with giving_way("going on without compiling"):
                shape.program, shape.searches = self._checked(shape.program.compiled(frames.tensors), frames), {}
        return shape

    def _checked(self, program: Program, frames: Frames) -> Program:
        expected = self.reference.dense(frames.map(lambda x: x[:1]))
        self.levels[frames.tensors[0].shape[2:]] = expected.levels
        if (error := self._run(program, *frames.tensors).first.error(expected)) > TOLERANCE[self.speed.dtype]:
            raise RuntimeError(f"its outputs differ from the reference's by {error:.2g}")
        return program

    def _captured(self, whole: Search, program: Program, frames: Frames, limits: Limits) -> Search:
        """Checked, with the NMS kernel in it, at a threshold that some of the first frame's cells pass."""
        dense = self._run(program, *frames.tensors).first
        threshold = dense.scores.flatten().sort().values[-100:][0]
        replay = Replay(whole, [threshold, *frames.map(torch.zeros_like).tensors])
        results = replay(threshold, *frames.tensors), self.reference.select(dense, threshold, limits)
        found, expected = (kept.frames()[0].sum(0) for kept in results)
        if not found.allclose(expected, rtol=0.1):  # Rounding can decide an overlap the other way.
            raise RuntimeError("its boxes differ from the reference's")
        return replay
