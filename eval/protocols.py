"""The two scoring protocols, as data."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

ProtocolName = Literal["tiny", "coco"]


class Metric(NamedTuple):
    thresholds: tuple[float, ...]  # IoU thresholds to average over.
    areas: tuple[float, float]  # Both ends are included.


@dataclass(frozen=True)
class Protocol:
    metrics: dict[str, Metric]
    max_detections: int  # Per image and class.
    # Whether every box that is flagged or out of range excuses any number of detections that lie within it.
    # Otherwise only crowds do, the `ignore` and `uncertain` flags mean nothing, and a box out of range
    # excuses one detection, by IoU.
    ignored_are_regions: bool


_SWEEP = tuple(np.linspace(0.5, 0.95, 10).tolist())

PROTOCOLS: dict[ProtocolName, Protocol] = {
    "tiny": Protocol(
        {
            "AP25": Metric((0.25,), (1, 1e10)),
            "AP50": Metric((0.5,), (1, 1e10)),
            "AP75": Metric((0.75,), (1, 1e10)),
            "AP50_tiny": Metric((0.5,), (1, 400)),
            "AP50_tiny1": Metric((0.5,), (1, 64)),
            "AP50_tiny2": Metric((0.5,), (64, 144)),
            "AP50_tiny3": Metric((0.5,), (144, 400)),
            "AP50_small": Metric((0.5,), (400, 1024)),
        },
        max_detections=1000,
        ignored_are_regions=True,
    ),
    "coco": Protocol(
        {
            "AP": Metric(_SWEEP, (0, 1e10)),
            "AP50": Metric((0.5,), (0, 1e10)),
            "AP75": Metric((0.75,), (0, 1e10)),
            "APs": Metric(_SWEEP, (0, 32**2)),
            "APm": Metric(_SWEEP, (32**2, 96**2)),
            "APl": Metric(_SWEEP, (96**2, 1e10)),
        },
        max_detections=100,
        ignored_are_regions=False,
    ),
}
