"""Scoring detections that are saved in COCO's form."""

from pathlib import Path
from typing import Any

import numpy as np

from ..data.errors import InputError
from ..data.files import read_json
from ..data.labels import Coco, coco_box, finite, for_each, look_up, read_coco
from .matching import Found
from .protocols import ProtocolName
from .scoring import score


def score_files(labels: Path, detections: Path, protocol: ProtocolName) -> dict[str, Any]:
    coco = read_coco(labels)
    return score(list(coco.labels.values()), read_detections(detections, coco), coco.classes, protocol)


def read_detections(path: Path, coco: Coco) -> list[Found]:
    """The detections of each image of `coco`, in its order."""
    entries = read_json(path)
    if not isinstance(entries, list):
        raise InputError(f"{path} is not COCO results: it must be a list of image_id, category_id, bbox and score")
    rows: dict[int | str, list[tuple[float, ...]]] = {image: [] for image in coco.labels}

    def add(entry: dict[str, Any]) -> None:
        frame, label = look_up(rows, entry, "image_id"), look_up(coco.class_of, entry, "category_id")
        if label is not None:
            frame.append((*coco_box(entry), finite(entry["score"]), label))

    for_each(path, "detection", entries, add)
    tables = (np.array(frame, np.float64).reshape(-1, 6) for frame in rows.values())
    return [Found(table[:, :4], table[:, 4], table[:, 5]) for table in tables]
