"""The whole product in a few minutes, on generated scenes, with no download."""

from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import rgbtdet
from rgbtdet.data.files import refuse_to_overwrite, write_json
from rgbtdet.data.layouts import open_split
from rgbtdet.data.scenes import write_scenes
from rgbtdet.eval.evaluate import evaluate
from rgbtdet.eval.report import show_scores
from rgbtdet.infer import job
from rgbtdet.infer.terminal import say
from rgbtdet.model.config import HYBRID
from rgbtdet.train import run
from rgbtdet.train.loop import train
from rgbtdet.train.options import TrainOptions

MODEL = replace(HYBRID, backbone="test_resnet", channels=32, size=(160, 128), strides=(4, 8, 16), tower_depth=2)
SCENES = {"train": 480, "val": 32, "test": 64}
EPOCHS = 6


def demo(out: Path | None) -> dict[str, Any]:
    if out is None:
        names = (Path("runs", "demo" if number == 1 else f"demo-{number}") for number in count(1))
        out = next(name for name in names if not name.exists())
    refuse_to_overwrite(out, ["scenes", "scores.json", *run.FILES, *job.FILES])
    scenes = out / "scenes"
    say(f"Generating {sum(SCENES.values())} scenes in {scenes}")
    for split, number in SCENES.items():
        write_scenes(scenes, split, number, MODEL.size)

    # Compiling would take longer than the whole run.
    train(TrainOptions(scenes, out, epochs=EPOCHS, pretrained=False, lr=4e-3, compile=False), MODEL)
    detector = rgbtdet.load(out / run.BEST, compile=False)
    scores = evaluate(detector, open_split(scenes, "test"))
    show_scores(f"On {SCENES['test']} other generated scenes, which played no part in training:", scores)
    write_json(out / "scores.json", scores)
    job.predict(detector, job.find_inputs(scenes / "test", None, None), out, None, pictures=True)
    return scores
