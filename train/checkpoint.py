"""The resume state: safetensors, so that loading it runs no code."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..data.errors import InputError
from ..data.tensor_files import read_tensors, write_tensors

FORMAT_VERSION = 1
KEY = "rgbtdet-resume"
REMEDY = "start a new run from its last.safetensors with --init"


@dataclass
class Progress:
    """How far a run has come. Data order and chance follow from the seed and `step`."""

    step: int = 0
    seconds: float = 0.0  # Over all its starts.
    start_up: float = 0.0  # `seconds` after the first step.
    closing: float = 0.0  # The seconds that scoring and saving last took.
    finished: bool = False
    sums: dict[str, float] = field(default_factory=dict)  # Of the loss's terms, since the last epoch was scored.
    history: list[dict[str, Any]] = field(default_factory=list)  # A line of metrics.jsonl for each epoch.


class Checkpoint(NamedTuple):
    progress: Progress
    tensors: dict[str, Tensor]

    def save(self, path: Path) -> None:
        write_tensors(path, self.tensors, KEY, {"format_version": FORMAT_VERSION, "progress": asdict(self.progress)})

    @torch.no_grad()
    def restore(self, live: dict[str, Tensor], path: Path) -> None:
        if {name: x.shape for name, x in live.items()} != {name: x.shape for name, x in self.tensors.items()}:
            raise InputError(f"{path} does not belong to this run's model: {REMEDY}")
        for name, x in live.items():
            x.copy_(self.tensors.pop(name))


def load_checkpoint(path: Path) -> Checkpoint:
    header, tensors = read_tensors(path, KEY, FORMAT_VERSION, REMEDY)
    try:
        return Checkpoint(Progress(**header["progress"]), tensors)
    except (KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged: {REMEDY}") from error
