"""A split's detections in COCO's form, under the data set's own ids, for the official tools."""

from pathlib import Path
from typing import Any

import numpy as np

from ..data.files import write_json
from ..data.images import read_header
from ..data.labels import fold_class
from ..data.splits import Split
from .evaluate import Searched
from .matching import to_xywh

DETECTIONS, LABELS = FILES = ("detections.json", "labels.json")


def write_coco(out: Path, split: Split, searched: Searched) -> None:
    """With the labels too, where the data set keeps them in another format. Classes that it lacks are left out."""
    ids = [split.category_ids.get(fold_class(name)) for name in split.classes]
    own, found = split.layout.format == "coco", list[dict[str, Any]]()
    for frame, (boxes, scores, classes) in zip(split.frames, searched.found, strict=True):
        if own and frame.boxes_on:
            sizes = (read_header(path, "labelled")[0] for path in (frame.boxes_on, frame.paths.main))
            boxes = boxes * np.tile(np.divide(*sizes), 2)
        rows = zip(boxes.tolist(), scores.tolist(), classes.tolist(), strict=True)
        found += [
            {"image_id": frame.id, "category_id": ids[label], "bbox": box, "score": score}
            for box, score, label in rows
            if ids[label] is not None
        ]
    write_json(out / DETECTIONS, found, indent=None)
    if own:
        return
    annotations: list[dict[str, Any]] = []
    for frame, x in zip(split.frames, searched.truth, strict=True):
        for box, label, area, crowd in zip(to_xywh(x.boxes).tolist(), x.classes, x.areas, x.crowd, strict=True):
            entry = {"image_id": frame.id, "category_id": ids[label], "bbox": box, "area": area, "iscrowd": int(crowd)}
            annotations.append({"id": len(annotations) + 1, **entry})
    images = [{"id": frame.id, "file_name": frame.paths.main.name} for frame in split.frames]
    categories = [{"id": key, "name": name} for key, name in zip(ids, split.classes, strict=True) if key is not None]
    labels = {"info": {}, "images": images, "categories": categories, "annotations": annotations}
    write_json(out / LABELS, labels, indent=None)
