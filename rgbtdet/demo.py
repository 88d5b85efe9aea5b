"""The whole product in a few minutes, on generated scenes, with no download."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import rgbtdet
from rgbtdet.data.files import new_folder, refuse_to_overwrite, write_json
from rgbtdet.data.scenes import write_scenes
from rgbtdet.data.splits import open_split
from rgbtdet.eval.evaluate import evaluate
from rgbtdet.eval.report import show_scores
from rgbtdet.infer import job
from rgbtdet.infer.searcher import Settings
from rgbtdet.infer.terminal import say
from rgbtdet.model.config import HYBRID
from rgbtdet.train import run
from rgbtdet.train.loop import train
from rgbtdet.train.options import TrainOptions

MODEL = replace(HYBRID, backbone="test_resnet", channels=32, size=(160, 128), strides=(4, 8, 16), tower_depth=2)
SCENES = {"train": 480, "val": 32, "test": 64}
EPOCHS = 6


def demo(out: Path | None) -> dict[str, Any]:
    out = out or new_folder("demo")
    refuse_to_overwrite(out, ["scenes", "scores.json", "results", *run.FILES])
    scenes = out / "scenes"
    say(f"Generating {sum(SCENES.values())} scenes in {scenes}")
    for split, number in SCENES.items():
        write_scenes(scenes, split, number, MODEL.size)

    # Compiling would take longer than the whole run.
    train(TrainOptions(scenes, out, epochs=EPOCHS, pretrained=False, lr=4e-3, compile=False), MODEL)
    detector = rgbtdet.load(out / run.BEST, compile=False)
    scores, *_ = evaluate(detector, open_split(scenes, "test"))
    show_scores(f"On {SCENES['test']} other generated scenes, which played no part in training:", scores)
    write_json(out / "scores.json", scores)
    job.predict(detector, [(scenes / "test", None)], out / "results", Settings(detector.threshold))
    return scores
