"""A run's folder: its settings, metrics, weights and curves."""

import io
import json
import math
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from ..data.files import refuse_to_overwrite, write_atomically
from ..model.detector import Detector
from ..model.weights import Weights, save_weights

SETTINGS, METRICS, CURVES = "settings.json", "metrics.jsonl", "curves.png"
BEST, LAST = "best.safetensors", "last.safetensors"
FILES = (SETTINGS, METRICS, CURVES, BEST, LAST)


class Run:
    def __init__(self, folder: Path, settings: dict[str, Any], max_scale: float) -> None:
        refuse_to_overwrite(folder, FILES)
        folder.mkdir(parents=True, exist_ok=True)
        # Created exclusively, so that of two runs aimed at one folder only one starts.
        with (folder / SETTINGS).open("x", encoding="utf-8") as file:
            json.dump(settings, file, indent=1, default=str)
        self.folder, self.max_scale = folder, max_scale
        self.history: list[dict[str, Any]] = []

    @property
    def best(self) -> dict[str, Any]:
        """The epoch with the highest AP50; the later one of a tie."""
        return max(reversed(self.history), key=lambda epoch: epoch["AP50"] or 0)

    def record(self, model: Detector, epoch: dict[str, Any]) -> None:
        self.history.append(epoch)
        weights = Weights(model, self.max_scale, {key: epoch[key] for key in ("epoch", "split", "AP50")})
        save_weights(self.folder / LAST, weights)
        if self.best is epoch:
            save_weights(self.folder / BEST, weights)
        write_atomically(self.folder / METRICS, "".join(f"{json.dumps(x)}\n" for x in self.history).encode())
        write_atomically(self.folder / CURVES, self._curves())

    def _curves(self) -> bytes:
        figure = Figure(figsize=(10, 4), layout="constrained")
        left, right = figure.subplots(1, 2)
        epochs, last = [epoch["epoch"] for epoch in self.history], self.history[-1]
        for name in last["losses"]:
            left.plot(epochs, [epoch["losses"][name] for epoch in self.history], ".-", label=name)
        right.plot(epochs, [math.nan if x["AP50"] is None else x["AP50"] for x in self.history], ".-")
        left.set(xlabel="epoch", title="training loss", ylim=(0, None))
        right.set(xlabel="epoch", title=f"AP50 on {last['split']}", ylim=(0, 1))
        left.legend()
        picture = io.BytesIO()
        figure.savefig(picture, format="png")
        return picture.getvalue()
