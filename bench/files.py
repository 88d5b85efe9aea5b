"""`predict` from JPEG files to detections.json, beside its two parts: decoding and the network."""

import tempfile
from collections import deque
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any

from ..data.cards import find_inputs
from ..data.pairing import Paths, pair_folders
from ..data.pairs import read_pair
from ..data.scenes import generate
from ..data.threads import prefetch
from ..infer.engine import Engine, Limits
from ..infer.job import predict
from ..infer.predictor import Predictor
from ..infer.searcher import Settings
from ..infer.terminal import console
from .timing import Plan, Row, interleaved, wall_time

SCENES, MAX_FRAMES = 8, 1000
PEOPLE = 10  # About so many cells of a frame pass the threshold.


def file_row(engine: Engine, plan: Plan) -> Row:
    """Times are per frame. No pictures are drawn."""
    detector, config = Predictor(engine), engine.model.config
    with tempfile.TemporaryDirectory() as folder:
        pairs = [generate(seed, config.size).pair for seed in range(SCENES)]
        batch = detector.uploader(
            [detector.uploader.prepare(pairs[i % SCENES]) for i in range(detector.batch)], detector.batch
        )
        limits = Limits(engine.dense(batch).scores.flatten(1).topk(PEOPLE).values[:, -1].median().item())
        engine.search(batch, limits)
        with plan.alone():
            affordable = 1000 * plan.seconds / wall_time(lambda: engine.search(batch, limits), plan.device)
        batches = max(2, min(int(affordable), -(-MAX_FRAMES // detector.batch)))
        frames, inputs = batches * detector.batch, Paths(Path(folder, "visible"), Path(folder, "thermal"))
        for view, place in inputs._asdict().items():
            place.mkdir()
            for index in range(frames):
                if index < SCENES:
                    getattr(pairs[index], view).save(place / f"{index}.jpg", quality=92)
                else:
                    (place / f"{index}.jpg").hardlink_to(place / f"{index % SCENES}.jpg")
        paths, runs = pair_folders(*inputs)[0].values(), count()
        places, settings = find_inputs(None, *inputs), Settings(limits.threshold, pictures=False)
        calls: dict[str, Callable[[], Any]] = {
            "files": lambda: predict(detector, places, Path(folder, str(next(runs))), settings),
            "decoding": lambda: deque(prefetch(lambda x: detector.prepare(read_pair(*x)), paths), 0),
            "network": lambda: deque((engine.search(batch, limits) for _ in range(batches)), 0),
        }
        with console.capture():
            times = interleaved(calls, plan)
    whole = {key: times["files"][key] / frames for key in ("median_ms", "p95_ms")}
    parts = {f"{part}_ms": times[part]["median_ms"] / frames for part in ("decoding", "network")}
    return {"batch": detector.batch, "frames": frames, **whole, **parts, "fps": 1000 / whole["median_ms"]}
