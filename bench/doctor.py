"""Whether this installation works."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from .. import kernels
from ..infer.terminal import show_table
from ..kernels import HAS_TRITON
from ..model.speed import choose_device
from .cases import CASES, EXACT_IOU, TOLERANCE, Case, Shape, kernel_error, same_detections, scored_boxes
from .records import environment


def doctor() -> dict[str, Any]:
    """Without a GPU the kernels run in Triton's interpreter, which must have been switched on before its import."""
    device = choose_device()
    facts = environment(device)
    on_gpu = device.type == "cuda"
    shape = (2, 64, 37, 50) if on_gpu else (1, 5, 7, 10)
    torch.manual_seed(0)
    rows: list[dict[str, Any]] = []
    checks = {make.__name__: partial(_errors, make, shape, device) for make in CASES} | {"nms": partial(_nms, device)}
    for name, check in checks.items():
        row: dict[str, Any] = {"name": name, "ok": None, "detail": "Triton is not installed"}
        if HAS_TRITON:
            try:
                row["ok"], row["detail"] = check()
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


def _errors(make: Callable[..., Case], shape: Shape, device: torch.device) -> tuple[bool, str]:
    errors = {dtype: kernel_error(make(shape, dtype, device)) for dtype in TOLERANCE}
    detail = ", ".join(f"{str(dtype)[6:]} {error:.0e}" for dtype, error in errors.items())
    return all(error <= TOLERANCE[dtype] for dtype, error in errors.items()), detail


def _nms(device: torch.device) -> tuple[bool, str]:
    levels = [48, 12]
    scores, boxes = scored_boxes(2, levels, 3, device)
    results = []
    for backend in ("triton", "reference"):
        with kernels.backend(backend):
            results.append(kernels.nms(scores, boxes, scores.new_tensor(0.5), levels, EXACT_IOU, per_level=40))
    same = same_detections(*results)
    return same, "the same boxes" if same else "other boxes"
