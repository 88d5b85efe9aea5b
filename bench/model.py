"""A model's inference, from uint8 frames on the device to final boxes."""

from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from functools import partial
from itertools import cycle
from typing import Any

import torch
import torch._inductor.config

from ..data.batches import Frames
from ..infer.engine import SCORING, TOLERANCE, Engine
from ..infer.fast import FastEngine
from ..infer.predictor import batch_size
from ..model.config import ModelConfig
from ..model.detector import Detector
from .cost import cost
from .files import file_row
from .inputs import laid_out, random_frames, random_model
from .timing import Plan, Row, Variant, interleaved, require_agreement, warm_up


def model_rows(name: str, config: ModelConfig, batches: Sequence[int], plan: Plan) -> Iterator[Row]:
    model, gflops = random_model(config), cost(config)["gflops"]
    reference = Engine(deepcopy(model), plan.speed("eager"))
    for batch in batches:
        torch.compiler.reset()
        inputs = [random_frames(config, batch, plan.device) for _ in range(4)]
        expected = reference.dense(inputs[0])
        calls: dict[str, Callable[[], Any]] = {}
        facts: dict[str, Row] = {}
        engines = {}
        for variant in plan.variants:
            engines[variant] = engine = _engine(variant, deepcopy(model), plan)
            calls[variant] = _searcher(engine, inputs)
            with torch._inductor.config.patch(freezing=variant == "compiled"):
                facts[variant] = warm_up(calls[variant], engine.model, plan.device)
                error = engine.dense(laid_out(inputs[0], engine.speed)).error(expected)
            require_agreement(name, variant, error, TOLERANCE[engine.speed.dtype])
            facts[variant]["error"] = error
        if compiled := engines.get("compiled"):  # Its network alone, to show how much of its time is NMS.
            calls["network"] = partial(compiled.dense, inputs[0])
        times = interleaved(calls, plan)
        if compiled:
            facts["compiled"]["network_ms"] = times.pop("network")["median_ms"]
        for label, row in times.items():
            rate = {"fps": 1000 * batch / row["median_ms"], "gflops": gflops}
            yield {"name": name, "variant": label, "batch": batch, **row, **rate, **facts[label]}
        # A thousand files are too few for the default path to compile.
        if (starting := engines.get("uncompiled")) and batch == batch_size(plan.device, config.size):
            yield {"name": f"files/{name}", "variant": "ours", **file_row(starting, plan)}


def _engine(variant: Variant, model: Detector, plan: Plan) -> Engine:
    """A long job reaches `ours`, having begun as `uncompiled`."""
    if variant in ("ours", "uncompiled"):
        return FastEngine(model, plan.ours, compile=variant == "ours")
    return Engine(model, plan.speed(variant))


def _searcher(engine: Engine, inputs: list[Frames]) -> Callable[[], Any]:
    turns = cycle([laid_out(frames, engine.speed) for frames in inputs])
    return lambda: engine.search(next(turns), SCORING).frames()
