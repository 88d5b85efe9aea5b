"""Running a benchmark and showing its rows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import torch

from ..data.errors import InputError
from ..infer.terminal import say, show_table
from ..model.config import ModelConfig
from .counts import count_rows
from .kernels import kernel_rows
from .model import model_rows
from .records import environment
from .timing import Plan, Row
from .training import training_rows

Kind = Literal["kernels", "model", "train", "counts"]
GPU_BATCHES = {"kernels": (1, 8, 32), "model": (1, 16), "train": (8,)}
COLUMNS = {
    "median_ms": ("median ms", "{:.5g}"),
    "p95_ms": ("p95 ms", "{:.5g}"),
    "fps": ("FPS", "{:.1f}"),
    "gflops": ("GFLOP", "{:.1f}"),
    "peak_mb": ("peak MB", "{:.0f}"),
    "first_result_s": ("first s", "{:.1f}"),
    "waiting_share": ("waiting", "{:.1%}"),
    "bandwidth_share": ("of copy", "{:.0%}"),
}


def benchmark(kind: Kind, name: str, config: ModelConfig, batches: Sequence[int] | None, plan: Plan) -> dict[str, Any]:
    if kind == "counts":
        rows = list(count_rows(name, config))
        lines = ([row["variant"], row["launches"], f"{row['bytes'] / 1e6:.0f}"] for row in rows)
        show_table(f"Counted for one frame of {name} on a GPU", ["variant", "launches", "MB moved"], lines)
        return {"environment": environment(torch.device("cpu")) | {"device": "counts"}, "rows": rows}
    batches = batches or GPU_BATCHES[kind][: None if plan.device.type == "cuda" else 1]
    if min(batches) < 1 or not plan.variants:
        raise InputError("--batch takes sizes of 1 or more, and --variants at least one name")
    if kind == "kernels":
        plan = replace(plan, variants=[variant for variant in plan.variants if variant != "uncompiled"])
    where = environment(plan.device)
    say(
        f"Timing on {where['device']}"
        + "; compiling takes minutes" * ("compiled" in plan.variants or (kind == "model" and "ours" in plan.variants))
    )
    if kind == "kernels":
        rows = list(kernel_rows(config, batches, plan))
    else:
        facts = {"backbone": config.backbone, "channels": config.channels, "size": list(config.size)}
        measured = (model_rows if kind == "model" else training_rows)(name, config, batches, plan)
        rows = [row | facts | {"dtype": str(plan.speed(row["variant"]).dtype)[6:]} for row in measured]
    show_rows(where["device"], rows)
    return {"environment": where, "rows": rows}


def show_rows(title: str, rows: list[Row]) -> None:
    keys = [key for key in COLUMNS if any(key in row for row in rows)]

    def cell(row: Row, key: str) -> str:
        if row.get(key) is None:
            return "not measured" if key == "median_ms" else ""
        return COLUMNS[key][1].format(row[key])

    lines = ([row["name"], row["variant"], row["batch"], *(cell(row, key) for key in keys)] for row in rows)
    show_table(title, ["name", "variant", "batch", *(COLUMNS[key][0] for key in keys)], lines)
