from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from rgbtdet.bench.cases import TOLERANCE, Case, kernel_error
from rgbtdet.model.config import PRESETS, miniature
from rgbtdet.model.grid import Grid

ROOT = Path(__file__).parents[1]
CPU = torch.device("cpu")
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"
DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in TOLERANCE}


def small(name, **changes):
    return replace(miniature(PRESETS[name]), **changes)


def array(tensor):
    return tensor.detach().double().cpu().numpy()


def assert_matches_reference(case):
    assert kernel_error(case) <= TOLERANCE[case.inputs[0].dtype]


def relaid(case, layout):
    """The same values, with every map contiguous, or a strided slice of a larger map that is full of NaN."""

    def change(x):
        if x.ndim != 4:
            return x
        if layout == "contiguous":
            return x.detach().contiguous().requires_grad_(x.requires_grad)
        batch, channels, height, width = x.shape
        part = x.new_full((batch, channels + 3, height + 2, 2 * width), torch.nan)[:, 1:-2, 1:-1, ::2]
        return part.copy_(x.detach()).requires_grad_(x.requires_grad)

    return Case(case.operation, [change(x) for x in case.inputs])


def grid_of(sizes):
    """A grid from each stride's rows and columns."""
    return Grid([torch.zeros(size) for size in sizes.values()], list(sizes))


def altered(content, count, within=None):
    """Seeded copies that are cut short, or have a few bytes changed among the first `within`."""
    rng = np.random.default_rng(0)
    for _ in range(count):
        changed = np.frombuffer(content, np.uint8).copy()
        places = rng.integers(within or len(content), size=rng.integers(1, 4))
        changed[places] = rng.integers(256, size=len(places)) if rng.random() < 0.5 else rng.permuted(changed)[places]
        yield content[: rng.integers(len(content))] if rng.random() < 0.2 else changed.tobytes()
