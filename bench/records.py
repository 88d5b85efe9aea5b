"""Where a figure was measured, and the files that keep the current ones."""

import os
import platform
import re
import subprocess
from datetime import date
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from ..data.files import read_json, write_json
from ..kernels import HAS_TRITON


def environment(device: torch.device) -> dict[str, Any]:
    on_gpu = device.type == "cuda"
    cpu = f"{torch.cpu.get_capabilities().get('cpu_name') or platform.machine()}, {torch.get_num_threads()} threads"
    return {
        "device": torch.cuda.get_device_name(device) if on_gpu else cpu,
        "commit": commit(),
        "date": date.today().isoformat(),
        "python": platform.python_version(),
        **{name: version(name) for name in ("rgbtdet", "torch", "torchvision", "timm")},
        "triton": version("triton") if HAS_TRITON else None,
        "cuda": torch.version.cuda if on_gpu else None,
    }


def commit() -> str | None:
    """`RGBTDET_COMMIT`, for a copy without its history; else the checkout's, if this runs from one."""
    checkout = Path(__file__).parents[1]
    told = os.environ.get("RGBTDET_COMMIT")
    if told or not (checkout / ".git").exists():
        return told
    command = ["git", "-C", str(checkout), "describe", "--always", "--dirty", "--exclude=*"]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip() or None


def device_name(record: dict[str, Any]) -> str:
    return re.sub(r"[^a-z0-9]+", "-", record["environment"]["device"].lower()).strip("-")


def keep(record: dict[str, Any], folder: Path) -> Path:
    """Merge a record into its device's file. Its rows replace those of the same name, batch and shape."""
    path = folder / f"{device_name(record)}.json"

    def identity(row: dict[str, Any]) -> tuple[Any, ...]:
        return row["name"], row["batch"], row.get("shape", [])

    fresh = [row | {"commit": record["environment"]["commit"]} for row in record["rows"]]
    replaced = [identity(row) for row in fresh]
    kept = [row for row in read_json(path)["rows"] if identity(row) not in replaced] if path.exists() else []
    write_json(path, {"environment": record["environment"], "rows": sorted(kept + fresh, key=identity)})
    return path
