"""A run's folder. Only the first rank has one."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..data.errors import InputError
from ..data.files import locked, read_json, refuse_to_overwrite, write_atomically, write_json
from ..model.detector import Detector
from ..model.weights import Weights, save_weights
from . import plots
from .checkpoint import Checkpoint, load_checkpoint

SETTINGS, METRICS, STATE, BOARD = "settings.json", "metrics.jsonl", "resume.safetensors", "tensorboard"
BEST, LAST = "best.safetensors", "last.safetensors"
CURVES, PRECISION, BATCH, MISTAKES = "curves.png", "precision.png", "batch.jpg", "mistakes.jpg"
FILES = (SETTINGS, METRICS, STATE, BOARD, BEST, LAST, CURVES, PRECISION, BATCH, MISTAKES)


def best_of(history: list[dict[str, Any]]) -> dict[str, Any]:
    """The epoch with the highest AP50; the later one of a tie."""
    return max(reversed(history), key=lambda epoch: epoch["AP50"] or 0)


def check_folder(folder: Path, settings: dict[str, Any], resume: bool) -> None:
    """A folder takes a new run if it holds none, and is resumed only with the settings that it began with."""
    if not (folder / SETTINGS).is_file():
        return refuse_to_overwrite(folder, FILES)
    if not resume:
        raise InputError(f"{folder} holds an earlier run: go on with --resume, or name a new folder with --out")
    then, now = read_json(folder / SETTINGS), json.loads(json.dumps(settings))
    if changed := [f"{name} was {then.get(name)} and is {x}" for name, x in now.items() if then.get(name) != x]:
        raise InputError(f"{folder} began with other settings ({'; '.join(changed)}): use those, or a new --out")
    if (folder / LAST).exists() and not (folder / STATE).exists():
        raise InputError(f"{folder} has no {STATE}: start a new run from its {LAST} with --init")


@dataclass
class Run:
    folder: Path
    min_scale: float
    max_scale: float
    board: Any = None

    def open(self, settings: dict[str, Any], resume: bool, tensorboard: bool, held: ExitStack) -> Checkpoint | None:
        """Take the folder for as long as `held` is, and return the state to go on from."""
        held.enter_context(locked(self.folder))
        check_folder(self.folder, settings, resume)
        for name in FILES:
            for partial in self.folder.glob(f".{name}.*.partial"):
                partial.unlink()
        write_json(self.folder / SETTINGS, settings)
        if tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self.board = held.enter_context(SummaryWriter(str(self.folder / BOARD)))
        return load_checkpoint(self.folder / STATE) if (self.folder / STATE).exists() else None

    def write(self, name: str, content: bytes) -> None:
        with self._writing():
            write_atomically(self.folder / name, content)

    def save(self, checkpoint: Checkpoint) -> None:
        with self._writing():
            checkpoint.save(self.folder / STATE)

    def publish(self, model: Detector, history: list[dict[str, Any]]) -> None:
        """The files of the epoch that has just ended. The state is saved first, so a resumed run can redo this."""
        epoch = history[-1]
        facts = {key: epoch[key] for key in ("epoch", "split", "AP50")}
        with self._writing():
            for name in (LAST, BEST)[: 1 + (best_of(history) is epoch)]:
                weights = Weights(model, self.max_scale, facts, epoch["threshold"], self.min_scale)
                save_weights(self.folder / name, weights)
        self.write(METRICS, "".join(f"{json.dumps(x)}\n" for x in history).encode())
        self.write(CURVES, plots.curves(history))
        if self.board:
            scores = {
                f"{epoch['split']}/{key}": x for key, x in epoch.items() if key.startswith("AP") and x is not None
            }
            for tag, value in (scores | {f"loss/{name}": x for name, x in epoch["losses"].items()}).items():
                self.board.add_scalar(tag, value, epoch["epoch"])
            self.board.flush()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(
                f"{self.folder} cannot be written to ({error.strerror}), and keeps its last good checkpoint: "
                "make room, then go on with --resume"
            ) from error
