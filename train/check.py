"""`check`: what a data set holds, and what is wrong with it."""

import hashlib
import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..data.alignment import offsets
from ..data.errors import InputError, InputNotice
from ..data.files import refuse_to_overwrite, write_atomically
from ..data.labels import Labels
from ..data.layouts import Place, locate
from ..data.registration import Calibration
from ..data.splits import Frame, Split, notice, open_split
from ..data.threads import prefetch
from ..eval.protocols import PROTOCOLS
from ..infer.terminal import complain, say, show_table, tracked
from . import plots

SAMPLE = 40  # Pairs from which the offset is estimated.
SHEET = "{}.jpg"
SPLITS = ("train", "val", "test")


class Seen(NamedTuple):
    labels: Labels
    repairs: Counter[str]
    size: tuple[int, int]
    digest: bytes  # Of the main view's pixels.


def check(data: Path, out: Path, calibration: Calibration | None) -> dict[str, Any]:
    refuse_to_overwrite(out, map(SHEET.format, SPLITS))
    figures, homes = {}, defaultdict(list)
    for name, split in _splits(data, calibration).items():
        seen = list(tracked(prefetch(_look, split.frames), len(split.frames), f"reading {name}"))
        good = [(frame, x) for frame, x in zip(split.frames, seen, strict=True) if isinstance(x, Seen)]
        for frame, x in good:
            homes[x.digest].append((name, str(frame.paths.main)))
        sample = [frame for frame, _ in good[:: max(len(good) // SAMPLE, 1)]]
        figures[name] = {
            "layout": split.layout.name,
            "labels": str(split.source),
            "protocol": split.layout.protocol,
            "views": split.views,
            "frames": len(split.frames),
            "notices": {text: list(map(str, items)) for text, items in split.notices.items()},
            "broken": [x for x in seen if isinstance(x, str)],
            **_census(split, [x for _, x in good]),
            "offset": _offset(sample) if len(split.views) == 2 else None,
        }
        if sample:
            shown = [frame.load() for frame in sample[:: max(len(sample) // plots.SHOWN, 1)]]
            write_atomically(out / SHEET.format(name), plots.labelled(shown, split.classes))
    shared = [[path for _, path in x] for x in homes.values() if len({name for name, _ in x}) > 1]
    _show(figures)
    notice([" = ".join(paths) for paths in shared], "frames are in two splits, which flatters the scores")
    say(f"Contact sheets are in {out}")
    return {"splits": figures, "in_two_splits": shared}


def quick_check(training: Split, validation: Split) -> None:
    """The part that reads next to nothing: only files of one length can be copies."""
    lengths = defaultdict(list)
    for frame in training.frames:
        lengths[frame.paths.main.stat().st_size].append(frame.paths.main)
    suspects = [x.paths.main for x in validation.frames if x.paths.main.stat().st_size in lengths]
    known = {_digest(path) for length in {x.stat().st_size for x in suspects} for path in lengths[length]}
    notice([x for x in suspects if _digest(x) in known], "frames that are scored are also trained on")
    boxes = [sum(int((~x.labels.ignored).sum()) for x in split.frames) for split in (training, validation)]
    say(f"{training.layout.name} layout; {', '.join(training.classes)}; {boxes[0]} boxes to learn, {boxes[1]} to find")


def _digest(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).digest()


def _splits(data: Path, calibration: Calibration | None) -> dict[str, Split]:
    places, errors = dict[str, Place](), []
    for name in SPLITS:
        try:
            if (place := locate(data, name)) not in places.values():
                places[name] = place
        except InputError as error:
            errors.append(error)
    if not places:
        raise errors[0]
    if missing := [name for name in SPLITS[:2] if name not in places]:
        warnings.warn(f"{data} has no {' or '.join(missing)} split", InputNotice, stacklevel=1)
    return {name: open_split(data, name, calibration=calibration) for name in places}


def _look(frame: Frame) -> Seen | str:
    try:
        pair, labels, repairs = frame.load()
    except InputError as error:
        return str(error)
    return Seen(labels, repairs, pair.size, hashlib.sha256(pair.main.tobytes()).digest())


def _census(split: Split, seen: Sequence[Seen]) -> dict[str, Any]:
    classes = Counter(int(label) for x in seen for label in x.labels.classes[~x.labels.ignored])
    areas = np.concatenate([[], *(x.labels.areas[~x.labels.ignored] for x in seen)])
    ranges = {key.removeprefix("AP50_").removeprefix("AP"): x.areas for key, x in _ranges(split).items()}
    repairs = sum((x.repairs for x in seen), Counter[str]())
    return {
        "image_sizes": dict(Counter(f"{x.size[0]}x{x.size[1]}" for x in seen).most_common()),
        "frames_without_boxes": sum(not len(x.labels.boxes) for x in seen),
        "classes": {name: classes[number] for number, name in enumerate(split.classes)},
        "ignored": sum(int(x.labels.ignored.sum()) for x in seen),
        "median_side": float(np.median(areas) ** 0.5) if len(areas) else None,
        "box_sizes": {name: int(((low <= areas) & (areas <= high)).sum()) for name, (low, high) in ranges.items()},
        "repairs": {kind: repairs[kind] for kind in ("empty", "repeated", "clipped")},
    }


def _ranges(split: Split) -> dict[str, Any]:
    metrics = PROTOCOLS[split.layout.protocol].metrics
    return {key: x for key, x in metrics.items() if x.areas != metrics["AP50"].areas}


def _offset(sample: Sequence[Frame]) -> dict[str, float] | None:
    found = offsets([x.pair for x in prefetch(Frame.load, sample)])
    if len(found) < max(len(sample) / 5, 1):
        return None
    x, y = np.median(found, 0).tolist()
    return {"x": x, "y": y, "distance": float(np.median(np.hypot(*found.T))), "pairs": len(found)}


def _show(figures: dict[str, dict[str, Any]]) -> None:
    columns = {}
    for name, x in figures.items():
        offset = x["offset"]
        columns[name] = {
            "layout": x["layout"],
            "protocol": x["protocol"],
            "views": ", ".join(x["views"]),
            "frames": x["frames"],
            "files with no partner": sum(len(items) for text, items in x["notices"].items() if "partner" in text),
            "broken frames": len(x["broken"]),
            "frames without boxes": x["frames_without_boxes"],
            "image sizes": ", ".join(list(x["image_sizes"])[:2] + ["..."] * (len(x["image_sizes"]) > 2)),
            **{f"boxes of {label}": count for label, count in x["classes"].items()},
            "regions to ignore": x["ignored"],
            "median side of a box, px": x["median_side"] and f"{x['median_side']:.1f}",
            **{f"boxes of size {label}": count for label, count in x["box_sizes"].items()},
            "boxes dropped": x["repairs"]["empty"] + x["repairs"]["repeated"],
            "boxes clipped": x["repairs"]["clipped"],
            "visible view's offset, px": offset and f"{offset['x']:+.1f}, {offset['y']:+.1f}",
            "its median length, px": offset and f"{offset['distance']:.1f}",
        }
        for message in x["broken"][:20]:
            complain("broken", message)
    keys = dict.fromkeys(key for column in columns.values() for key in column)
    rows = ([key, *("-" if x.get(key) is None else x[key] for x in columns.values())] for key in keys)
    show_table("What was found", ["", *columns], rows)
