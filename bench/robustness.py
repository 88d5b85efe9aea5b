"""`study misalignment` and `study delay`: AP when the visible view is moved, or comes from another moment."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from PIL import Image

from ..data.batches import fit_scale
from ..data.errors import InputError
from ..data.sequences import sequences
from ..data.splits import Example, Frame
from ..eval.evaluate import Loadable, search
from ..eval.scoring import score
from ..infer.predictor import Predictor
from ..train.setup import with_flags
from .findings import headline, lines, publish
from .published import DELAYED
from .study import KNOWN, Study

PIXELS, DEGREES, DELAYS = (0, 4, 8, 12, 16, 24), (0, 1, 2, 4, 8), (0, 1, 3, 5)
GOLDEN_ANGLE = math.pi * (3 - math.sqrt(5))


class Moved(NamedTuple):
    """Frames go in directions that spread evenly round the circle, and turn left and right by turns."""

    frame: Frame
    number: int
    size: tuple[int, int]  # The network's input, in whose pixels `distance` is.
    distance: float = 0
    degrees: float = 0

    def load(self) -> Example:
        example = self.frame.load()
        visible = example.pair.visible
        assert visible is not None
        distance, heading = self.distance / fit_scale(visible.size, self.size), self.number * GOLDEN_ANGLE
        step: Any = distance * math.cos(heading), distance * math.sin(heading)
        visible = visible.rotate(self.degrees * (-1) ** self.number, Image.Resampling.BILINEAR, translate=step)
        return example._replace(pair=example.pair._replace(visible=visible))


class Late(NamedTuple):
    frame: Frame
    other: Frame  # Whose visible view it gets.

    def load(self) -> Example:
        return self.frame._replace(paths=self.frame.paths._replace(visible=self.other.paths.visible)).load()


def misalignment(study: Study, models: Sequence[str]) -> dict[str, Any]:
    size, frames = with_flags(KNOWN["baseline"], study.options).size, list(enumerate(study.split.frames))
    moved = {x: [Moved(frame, i, size, distance=x) for i, frame in frames] for x in PIXELS}
    turned = {x: [Moved(frame, i, size, degrees=x) for i, frame in frames] for x in DEGREES}
    findings = _sweep(study, models, "translation", "px", moved, "Pixels are those of the network's input.")
    return findings | _sweep(study, models, "rotation", "degrees", turned, "The view turns about its centre.")


def delay(study: Study, models: Sequence[str]) -> dict[str, Any]:
    found, reach = sequences(study.split.frames), max(DELAYS)
    places = [(frames, i) for frames in found for i in range(reach, len(frames) - reach)]
    if not places:
        raise InputError(
            f"{study.split.source} has no sequence of {2 * reach + 1} frames (the longest has "
            f"{max(map(len, found))}): give frames of a video, numbered in order"
        )
    late = {x: [Late(frames[i], frames[i + step]) for step in {x, -x} for frames, i in places] for x in DELAYS}
    note = (
        f"Scored on the {len(places)} of them that lie {reach} frames or more from both ends of their sequence, of "
        f"which there are {len(found)}. Early and late views are pooled."
    )
    return _sweep(study, models, "delay", "frames", late, note, DELAYED if study.data_set == "VTUAV-det" else {})


def _sweep(
    study: Study,
    models: Sequence[str],
    name: str,
    unit: str,
    steps: Mapping[int, Sequence[Loadable]],
    note: str,
    published: Mapping[str, Mapping[int, float]] = {},
) -> dict[str, Any]:
    rows, curves = [], {}
    for model in models or DELAYED:
        runs = [study.measured(model, seed, name, partial(_scores, study, steps)) for seed in study.seeds]
        for metric in runs[0][0]:
            row = {f"{x} {unit}": [run[i][metric] for run in runs] for i, x in enumerate(steps)}
            if metric == "AP50":
                curves[model] = list(row.values())
                row |= {f"the paper's, {x} {unit}": [ap / 100] for x, ap in published.get(model, {}).items()}
            rows.append({"model": model, "metric": metric, **row})
    title = f"AP50 against {name} of the visible view"
    return publish(study, name, title, rows, lines(title, unit, list(steps), curves), note)


def _scores(study: Study, steps: Mapping[int, Sequence[Loadable]], predictor: Predictor) -> list[dict[str, Any]]:
    classes, protocol = study.split.classes, study.split.layout.protocol
    return [headline(score(*search(predictor, frames)[0], classes, protocol)) for frames in steps.values()]
