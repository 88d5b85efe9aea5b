"""Parameters and arithmetic of a model, by module."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from ..infer.terminal import show_table
from ..model.aam import AAM
from ..model.ccm import CCM
from ..model.clfm import CLFM
from ..model.config import ModelConfig
from ..model.detector import Detector
from ..model.dsr import DSR
from ..model.gsa import GSA
from ..model.head import Head
from ..model.layers import Concatenate
from ..model.pgf import PGF
from ..model.qpe import QPE
from ..model.sde import SDE
from ..model.streams import FPN, Backbone
from ..model.trust import Trust
from .inputs import random_frames

PARTS = (Backbone, FPN, SDE, CLFM, QPE, CCM, GSA, AAM, PGF, Trust, Concatenate, DSR, Head)


def parts(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The papers' modules within `module`, by name. None lies inside another."""
    if isinstance(module, PARTS):
        yield type(module).__name__, module
    else:
        for child in module.children():
            yield from parts(child)


def cost(config: ModelConfig) -> dict[str, Any]:
    """Trainable parameters when training from pretrained backbones, and one frame's inference.

    Convolutions, matrix products and attention are counted, on the reference path. A multiply-accumulate is 2 FLOP.
    """
    model = Detector(config).to("meta").eval()
    model.freeze(pretrained=True)
    parameters: Counter[str] = Counter()
    flops: Counter[str] = Counter()
    counter = FlopCounterMode(display=False)
    for name, part in parts(model):
        parameters[name] += sum(p.numel() for p in part.parameters() if p.requires_grad)
        part.register_forward_pre_hook(lambda *_, name=name: flops.subtract({name: counter.get_total_flops()}))
        part.register_forward_hook(lambda *_, name=name: flops.update({name: counter.get_total_flops()}))
    with counter, torch.no_grad():
        model.requires_grad_(False)(random_frames(config, 1, torch.device("meta")))

    def row(count: int, operations: int) -> dict[str, float]:
        return {"parameters": count, "gmacs": operations / 2e9, "gflops": operations / 1e9}

    modules = {name: row(count, flops[name]) for name, count in parameters.items()}
    return {**row(parameters.total(), counter.get_total_flops()), "modules": modules}


def show_cost(name: str, config: ModelConfig, figures: dict[str, Any]) -> None:
    rows = (
        [part, f"{row['parameters'] / 1e6:.2f}", f"{row['gmacs']:.2f}", f"{row['gflops']:.2f}"]
        for part, row in [*figures["modules"].items(), ("total", figures)]
    )
    title = f"{name}: {config.backbone}, {config.size[0]}x{config.size[1]}, {len(config.classes)} classes"
    show_table(title, ["module", "trainable parameters (M)", "GMAC", "GFLOP"], rows)
