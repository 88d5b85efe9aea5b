"""A model's inference, from uint8 frames on the device to final boxes."""

from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from itertools import cycle
from typing import Any

import torch
import torch._inductor.config
from torch import Tensor

from ..data.batches import Frames
from ..infer.predictor import Predictor
from ..infer.select import SCORING
from ..model.config import ModelConfig
from .cases import error_ratio
from .cost import cost
from .inputs import laid_out, random_frames, random_model
from .timing import Plan, Row, interleaved, require_agreement, warm_up

# Of the outputs' own spread, after a hundred layers of rounding. Float32 convolutions use TF32 on a GPU.
TOLERANCE = {torch.float32: 0.03, torch.float16: 0.05, torch.bfloat16: 0.2}


def model_rows(name: str, config: ModelConfig, batches: Sequence[int], plan: Plan) -> Iterator[Row]:
    model, gflops = random_model(config), cost(config)["gflops"]
    reference = Predictor(deepcopy(model), plan.speed("eager"))
    for batch in batches:
        torch.compiler.reset()
        inputs = [random_frames(config, batch, plan.device) for _ in range(4)]
        expected = reference.dense(inputs[0])[:2]
        calls, facts = {}, {}
        for variant in plan.variants:
            predictor = Predictor(deepcopy(model), plan.speed(variant))
            calls[variant] = _searcher(predictor, inputs)
            with torch._inductor.config.patch(freezing=variant == "compiled"):
                facts[variant] = warm_up(calls[variant], predictor.model, plan.device)
                error = dense_error(predictor.dense(laid_out(inputs[0], predictor.speed))[:2], expected)
            require_agreement(name, variant, error, TOLERANCE[predictor.speed.dtype])
            facts[variant]["error"] = error
        for variant, row in interleaved(calls, plan.device, plan.seconds).items():
            rate = {"fps": 1000 * batch / row["median_ms"], "gflops": gflops}
            yield {"name": name, "variant": variant, "batch": batch, **row, **rate, **facts[variant]}


def _searcher(predictor: Predictor, inputs: list[Frames]) -> Callable[[], Any]:
    turns = cycle([laid_out(frames, predictor.speed) for frames in inputs])
    return lambda: predictor.search(next(turns), SCORING)


def dense_error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The worse of the logits' error against their spread, and the boxes' error against their sizes."""
    logits, wanted = actual[0].logit(1e-9), expected[0].logit(1e-9)
    sizes = expected[1][..., 2:] - expected[1][..., :2]
    box_error = ((actual[1] - expected[1]).norm() / sizes.norm()).nan_to_num(torch.inf).item()
    return max(error_ratio(logits - wanted.mean(), wanted - wanted.mean()), box_error)
