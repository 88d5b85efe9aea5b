"""Whether this installation works."""

import math
from typing import Any

import torch

from ..infer.terminal import show_table
from ..kernels import HAS_TRITON
from ..model.speed import choose_device
from .cases import CASES, TOLERANCE, kernel_error
from .records import environment


def doctor() -> dict[str, Any]:
    """Without a GPU the kernels run in Triton's interpreter, which must have been switched on before its import."""
    device = choose_device()
    facts = environment(device)
    on_gpu = device.type == "cuda"
    shape = (2, 64, 37, 50) if on_gpu else (1, 5, 7, 10)
    torch.manual_seed(0)
    rows: list[dict[str, Any]] = []
    for make in CASES:
        row: dict[str, Any] = {"name": make.__name__, "ok": None, "detail": "Triton is not installed"}
        if HAS_TRITON:
            try:
                errors = {dtype: kernel_error(make(shape, dtype, device)) for dtype in TOLERANCE}
                row["ok"] = all(math.isfinite(e) and e <= TOLERANCE[dtype] for dtype, e in errors.items())
                row["detail"] = ", ".join(f"{str(dtype)[6:]} {error:.0e}" for dtype, error in errors.items())
            except Exception as error:  # A kernel that cannot run is what this command is there to report.
                row |= {"ok": False, "detail": f"{type(error).__name__}: {error}"}
        rows.append(row)
    show_table("Environment", ["", ""], ([key, value or "-"] for key, value in facts.items()))
    verdicts = {True: "ok", False: "FAILED", None: "not run"}
    show_table(
        f"Kernels against float64 references, forward and backward, {'on the GPU' if on_gpu else 'interpreted'}",
        ["kernel", "result", "error ratio"],
        ([row["name"], verdicts[row["ok"]], row["detail"]] for row in rows),
    )
    place = {key: facts.pop(key) for key in ("device", "commit", "date")}
    return {**place, "versions": facts, "kernels": rows}
