"""A study's folder: the models that it has trained, and what it has measured of them. Nothing is done twice."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..data.errors import InputError
from ..data.files import locked, read_json, refuse_to_overwrite, write_json
from ..data.labels import fold_class
from ..data.splits import Split
from ..infer.engine import Engine
from ..infer.predictor import Predictor
from ..infer.terminal import say
from ..model.config import PRESETS, ModelConfig
from ..model.speed import choose_speed
from ..model.weights import load_weights
from ..train import run, setup
from ..train.loop import train
from ..train.options import TrainOptions
from . import parts, published

MODELS, TABLES = published.MODELS | parts.MODELS, published.TABLES | {"hybrid": parts.TABLE}
KNOWN = MODELS | PRESETS
MEASURED = "measured.json"


@dataclass
class Study:
    options: TrainOptions  # Of every run, but for its folder, model and seed.
    seeds: Sequence[int]
    split: Split  # The one that is scored.

    @property
    def data_set(self) -> str | None:
        """Which of the papers' data sets this is. Others borrow RGBTDronePerson's layout, but not its classes."""
        borrowed = self.split.layout.name == "RGBTDronePerson" and "rider" not in map(fold_class, self.split.classes)
        return None if borrowed else self.split.layout.name

    @property
    def method(self) -> str:
        seeds = "One seed." if len(self.seeds) == 1 else f"Mean and deviation over {len(self.seeds)} seeds."
        frames = f"{len(self.split.frames)} frames" + " held out of train" * bool(self.options.holdout)
        return f"{frames}, `{self.split.layout.protocol}` protocol, last epoch. {seeds}"

    def trained(self, model: str, seed: int) -> Path:
        """The folder of a finished run."""
        folder = self.options.out / "runs" / model / f"seed-{seed}"
        if not (folder / MEASURED).exists():
            say(f"== {model}, seed {seed}")
            family = model if model in PRESETS else model.partition("-")[0]
            options = replace(self.options, out=folder, model=family, seed=seed, resume=True)
            history = train(options, setup.with_flags(KNOWN[model], options))
            write_json(folder / MEASURED, {"scores": history[-1]})
            (folder / run.STATE).unlink(missing_ok=True)
        return folder

    def measured(self, model: str, seed: int, key: str, measure: Callable[[Predictor], Any] | None = None) -> Any:
        """What `measure` says of a run's last weights. `scores` is known from its training."""
        folder = self.trained(model, seed)
        known = read_json(folder / MEASURED)
        if key not in known and measure:
            known[key] = measure(self.predictor(model, seed))
            write_json(folder / MEASURED, known)
        return known[key]

    def predictor(self, model: str, seed: int) -> Predictor:
        weights = load_weights(self.trained(model, seed) / run.LAST)
        speed = choose_speed(self.options.device, self.options.precision, compile=False)
        return Predictor(Engine(weights.model, speed), weights.max_scale, tile_scale=weights.min_scale)


def require_known(tables: Sequence[str], models: Sequence[str]) -> None:
    for kind, names, known in (("table", tables, list(TABLES)), ("model", models, list(KNOWN))):
        if unknown := [name for name in names if name not in known]:
            raise InputError(f"there is no {kind} '{unknown[0]}': choose from {', '.join(known)}")


@contextmanager
def opened(options: TrainOptions, seeds: Sequence[int]) -> Iterator[Study]:
    """A new study, or one that goes on with the data and settings that it began with."""
    if not seeds or len(set(seeds)) < len(seeds):
        raise InputError("--seeds takes one or more different numbers")
    for seed in seeds:
        replace(options, seed=seed).check()
    splits = setup.open_splits(options)
    if len(splits[0].views) < 2:
        raise InputError(f"{options.data} has only the {splits[0].views[0]} view: a study of fusion needs pairs")
    settings = setup.settings_of(options, setup.with_flags(ModelConfig(), options), *splits) | {"study": True}
    if not (options.out / run.SETTINGS).exists():
        names = [*TABLES, "translation", "rotation", "delay", "internals"]
        refuse_to_overwrite(options.out, ["runs", *(f"{x}.{kind}" for x in names for kind in ("md", "json", "png"))])
    with locked(options.out):
        run.check_folder(options.out, settings, resume=True)
        write_json(options.out / run.SETTINGS, settings)
        yield Study(options, seeds, splits[1])
