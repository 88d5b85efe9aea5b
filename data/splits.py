"""One split of a data set in any layout: its frames, each with its files and labels."""

import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import NamedTuple, Self

import numpy as np

from .errors import InputError, InputNotice
from .files import read_text
from .images import read_header
from .label_files import read_class_names, read_nii, read_voc, read_yolo
from .labels import Labels, fold_class, read_coco
from .layouts import Layout, Place, locate, spelled
from .pairing import Paths, find, index, key_of, pair_folders
from .pairs import Pair, Registration, read_pair
from .registration import Calibration

READERS = {"yolo": (".txt", read_yolo), "nii": (".txt", read_nii), "voc": (".xml", read_voc)}


class Example(NamedTuple):
    pair: Pair
    labels: Labels  # In the pixels of the pair's main view.
    repairs: Counter[str]


class Frame(NamedTuple):
    paths: Paths
    labels: Labels
    id: int | str = 0  # The data set's own, where it has them.
    boxes_on: Path | None = None  # The file whose pixels the labels are in, where that is not the main one.
    registration: Registration = None

    def load(self) -> Example:
        pair, labels = read_pair(*self.paths, self.registration), self.labels
        if self.boxes_on:
            scale = np.divide(pair.size, read_header(self.boxes_on, "labelled")[0])
            labels = replace(labels, boxes=labels.boxes * np.tile(scale, 2), areas=labels.areas * scale.prod())
        return Example(pair, *labels.in_image(pair.size))


@dataclass(frozen=True)
class Split:
    source: Path
    layout: Layout
    classes: tuple[str, ...]
    views: tuple[str, ...]
    frames: Sequence[Frame]
    category_ids: Mapping[str, int | str] = field(default_factory=dict)  # By folded name.
    notices: Mapping[str, Sequence[object]] = field(default_factory=dict)  # What each was given for.

    def with_classes(self, classes: Sequence[str]) -> Self:
        """The same labels, numbered as `classes` are. Classes are matched by name."""
        known = {fold_class(name): number for number, name in enumerate(classes)}
        numbers = np.array([known.get(fold_class(name), -1) for name in self.classes])
        used = {int(label) for frame in self.frames for label in frame.labels.classes}
        unknown = [self.classes[label] for label in sorted(used) if numbers[label] < 0]
        if used and len(unknown) == len(used):
            raise InputError(
                f"{self.source} has boxes of {', '.join(unknown)}, but the model's classes are "
                f"{', '.join(classes)}: use the same class names in both"
            )
        notice(unknown, f"classes of {self.source} are unknown to the model and are left out")
        frames = [frame._replace(labels=frame.labels.renumbered(numbers)) for frame in self.frames]
        return replace(self, classes=tuple(classes), frames=frames)


def open_split(
    data: Path, split: str, views: Sequence[str] | None = None, calibration: Calibration | None = None
) -> Split:
    """Recognise the layout and read the labels of one split. `views` defaults to those present."""
    place = locate(data, split)
    layout, folders = place.layout, place.folders._asdict()
    views = tuple(views or (view for view, folder in folders.items() if folder))
    # Labels in pixels need their own view's sizes. With a calibration, all labels belong to the thermal view.
    labelled = layout.boxes_on if layout.format != "yolo" and (folders[layout.boxes_on] or layout.same_view) else None
    if calibration and (layout.boxes_on != "thermal" or "thermal" not in views):
        raise InputError("--calibration is for labels on the thermal view, with that view in use: leave it out")
    needed = {*views, labelled} - {None}
    for view, path in zip(Paths._fields, spelled(layout, split), strict=False):
        if view in needed and not folders[view]:
            remedy = "whose pixels the labels are in" if view == labelled else "or choose the other with --modality"
            raise InputError(f"{place.root / (path or view)} does not exist: add the {view} view, {remedy}")
    pairs, orphans = pair_folders(*(folder if view in needed else None for view, folder in folders.items()))
    notices: dict[str, Sequence[object]] = {"files have no partner and are left out": orphans}
    classes, category_ids, labels = (_coco if layout.format == "coco" else _per_frame)(place, pairs, notices)
    if not labels:
        raise InputError(f"no image of the '{split}' split matches {place.labels}: check the file names")
    if layout.format != "yolo" and 0 < max(x.boxes.max(initial=0) for _, x in labels.values()) <= 1.5:
        raise InputError(f"every box in {place.labels} looks like fractions of the image: this format takes pixels")
    for text, items in notices.items():
        notice(items, text)
    registration: Registration = calibration or ("same" if layout.same_view else None)
    elsewhere = labelled if labelled != views[-1] else None
    frames = []
    for key, (number, boxes) in labels.items():
        paths = pairs[key]
        used = Paths(paths.visible if "visible" in views else None, paths.thermal if "thermal" in views else None)
        frames.append(Frame(used, boxes, number, getattr(paths, elsewhere) if elsewhere else None, registration))
    return Split(place.labels, layout, classes, views, frames, category_ids, {k: x for k, x in notices.items() if x})


type Read = tuple[tuple[str, ...], dict[str, int | str], dict[str, tuple[int | str, Labels]]]


def _coco(place: Place, pairs: dict[str, Paths], notices: dict[str, Sequence[object]]) -> Read:
    coco, missing = read_coco(place.labels), []
    labels: dict[str, tuple[int | str, Labels]] = {}
    for image, file_name in coco.file_names.items():
        # Tools write names with any part of the path in front, and Windows with backslashes.
        parts = PurePosixPath(file_name.replace("\\", "/").lstrip("/")).parts
        keys = (key_of("/".join(parts[start:])) for start in range(len(parts)))
        if (key := next((key for key in keys if key in pairs), None)) is None:
            missing.append(file_name)
        elif key in labels:
            raise InputError(f"{place.labels} lists {pairs[key].main.name} twice: merge the two entries")
        else:
            labels[key] = image, coco.labels[image]
    notices[f"frames of {place.labels.name} have no image and are left out"] = missing
    if "{" in place.layout.thermal + place.layout.visible:  # Else the folder holds the other splits too.
        unlisted = [paths.main for key, paths in pairs.items() if key not in labels]
        notices[f"frames are not in {place.labels.name} and are left out"] = unlisted
    ids = {fold_class(coco.classes[label]): key for key, label in reversed(coco.class_of.items()) if label is not None}
    return coco.classes, ids, labels


def _per_frame(place: Place, pairs: dict[str, Paths], notices: dict[str, Sequence[object]]) -> Read:
    layout, (suffix, read) = place.layout, READERS[place.layout.format]
    classes, files = layout.classes or _listed_classes(place), index(place.labels, {suffix})
    files.pop("classes", None)
    if not files.keys() & pairs.keys():
        return classes, {}, {}
    if "{" in layout.labels:  # Else the folder holds the other splits too.
        notices["label files have no image and are left out"] = [x for key, x in files.items() if key not in pairs]
    if "{" not in layout.thermal + layout.visible:  # The labels alone tell the splits apart.
        pairs = {key: paths for key, paths in pairs.items() if key in files}
    notices["frames have no label file and count as empty"] = [x.main for key, x in pairs.items() if key not in files]
    empty = Labels.from_rows([])
    labels: dict[str, tuple[int | str, Labels]] = {
        key: (number, read(files[key], classes) if key in files else empty) for number, key in enumerate(pairs, 1)
    }
    return classes, {fold_class(name): number for number, name in enumerate(classes)}, labels


def _listed_classes(place: Place) -> tuple[str, ...]:
    files = [x for x in sorted(place.root.iterdir()) if x.suffix.lower() in (".yaml", ".yml") and x.name[0] != "."]
    files = [x for x in files if any(line.startswith("names") for line in read_text(x).splitlines())]
    folders = dict.fromkeys((place.root, place.root / "labels", place.labels.parent, place.labels))
    lists = {
        path: read_class_names(path) for path in (*files, *filter(None, (find(x, "classes.txt") for x in folders)))
    }
    if len({tuple(map(fold_class, names)) for names in lists.values()}) > 1:
        raise InputError(f"{' and '.join(map(str, lists))} name different classes: keep the one that the labels use")
    return next(iter(lists.values()), ("person",))


def notice(items: Sequence[object], text: str) -> None:
    if items:
        listed = ", ".join(map(str, items[:10])) + ", ..." * (len(items) > 10)
        warnings.warn(f"{len(items)} {text}: {listed}", InputNotice, stacklevel=1)


def report_repairs(split: Split, repairs: Counter[str]) -> None:
    if repairs:
        dropped = f"{repairs['empty']} empty and {repairs['repeated']} repeated boxes dropped"
        warnings.warn(f"{split.source}: {dropped}, {repairs['clipped']} clipped", InputNotice, stacklevel=1)
