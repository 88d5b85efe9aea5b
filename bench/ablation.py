"""`study ablation`: training and timing the rows of the papers' tables, and of ours."""

from collections.abc import Sequence
from typing import Any

from ..infer.engine import SCORING
from ..infer.fast import FastEngine
from ..infer.predictor import Predictor
from . import published
from .cost import cost
from .findings import bars, headline, publish
from .inputs import random_frames
from .records import environment
from .study import TABLES, Study
from .timing import WARM_UP, Plan, interleaved

EXTRA = {"tiny": ("AP25", "AP50_tiny", "AP50_small"), "coco": ("AP",)}


def ablation(study: Study, names: Sequence[str], plan: Plan) -> dict[str, Any]:
    device, findings = environment(plan.device)["device"], dict[str, Any]()
    for name in names or published.TABLES:
        title, rows = TABLES[name].title, []
        for label, (model, theirs) in TABLES[name].rows.items():
            runs = [study.measured(model, seed, "scores") for seed in study.seeds]
            figures = [headline(x) | {key: x[key] for key in EXTRA[study.split.layout.protocol]} for x in runs]
            row: dict[str, Any] = {"row": label, **{key: [x[key] for x in figures] for key in figures[0]}}
            if study.data_set == "RGBTDronePerson" and theirs:
                row["the paper's AP50"] = [theirs / 100]
            rows.append(row | study.measured(model, study.seeds[0], f"cost on {device}", lambda x: _cost(x, plan)))
        note = f"FPS is for one pair at a time, without compiling, on {device}."
        findings |= publish(study, name, title, rows, bars(title, {row["row"]: row["AP50"] for row in rows}), note)
    return findings


def _cost(predictor: Predictor, plan: Plan) -> dict[str, float]:
    engine = FastEngine(predictor.engine.model, predictor.engine.speed, compile=False)
    frames, counted = random_frames(predictor.config, 1, plan.device), cost(predictor.config)

    def search() -> Any:
        return engine.search(frames, SCORING).frames()

    for _ in range(WARM_UP):
        search()
    milliseconds = interleaved({"": search}, plan)[""]["median_ms"]
    return {
        "parameters (M)": counted["parameters"] / 1e6,
        "GMAC": counted["gmacs"],
        "FPS": round(1000 / milliseconds, 1),
    }
