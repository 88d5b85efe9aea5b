"""Data sets as they are downloaded: a table of layouts, and opening one split of any of them."""

import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Literal, NamedTuple, Self

import numpy as np

from .errors import InputError, InputNotice
from .images import Pair, read_pair
from .labels import Labels, fold_class, read_class_names, read_coco, read_yolo
from .pairing import Paths, contents, find, index, key_of, pair_folders, require_folder


@dataclass(frozen=True)
class Layout:
    name: str
    visible: str
    thermal: str
    labels: tuple[str, ...]  # A COCO file or a folder of YOLO files, at the first of these paths that exists.
    protocol: Literal["tiny", "coco"]


LAYOUTS = (
    Layout(
        "RGBTDronePerson",
        "{split}/visible",
        "{split}/thermal",
        ("{split}_thermal.json", "annotations/{split}_thermal.json"),
        "tiny",
    ),
    Layout("VTSaR", "rgb/{split}", "ir/{split}", ("labels/{split}",), "coco"),
)


class Example(NamedTuple):
    pair: Pair
    labels: Labels
    repairs: Counter[str]


class Frame(NamedTuple):
    paths: Paths
    labels: Labels
    boxes_on: Path | None = None  # The thermal file, where it gives the labels their size but is not read.

    def load(self) -> Example:
        pair = read_pair(*self.paths)
        labels = self.labels
        if self.boxes_on:
            scale = np.divide(pair.size, read_pair(None, self.boxes_on).size)
            labels = replace(labels, boxes=labels.boxes * np.tile(scale, 2), areas=labels.areas * scale.prod())
        return Example(pair, *labels.in_image(pair.size))


@dataclass(frozen=True)
class Split:
    source: Path
    layout: Layout
    classes: tuple[str, ...]
    views: tuple[str, ...]
    frames: Sequence[Frame]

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
        _left_out(unknown, f"classes of {self.source} are unknown to the model")
        frames = [frame._replace(labels=frame.labels.renumbered(numbers)) for frame in self.frames]
        return replace(self, classes=tuple(classes), frames=frames)


def open_split(root: Path, split: str, views: Sequence[str] | None = None) -> Split:
    """Recognise the layout of `root` and read the labels of one split. `views` defaults to those present."""
    require_folder(root)
    for layout in LAYOUTS:
        source = find(root, *(path.format(split=split) for path in layout.labels))
        folders = {view: find(root, getattr(layout, view).format(split=split)) for view in Paths._fields}
        if source and any(folders.values()):
            break
    else:
        wanted = "; ".join(f"{x.name}: {x.visible}/, {x.thermal}/ and {x.labels[0]}" for x in LAYOUTS)
        raise InputError(
            f"{root} has no '{split}' split in a known layout. Looked for {wanted.format(split=split)}. "
            f"Found {contents(root)}"
        )
    views = tuple(views or (view for view, folder in folders.items() if folder))
    for view in views:
        if not folders[view]:
            raise InputError(
                f"{root / getattr(layout, view).format(split=split)} does not exist: "
                f"add the {view} view, or choose the other with --modality"
            )
    pairs, orphans = pair_folders(*(folder if view in views else None for view, folder in folders.items()))
    _left_out(orphans, "files have no partner")
    if source.is_dir():
        classes, frames = _yolo_frames(root, source, pairs)
    else:
        classes, frames = _coco_frames(source, pairs, None if "thermal" in views else folders["thermal"])
    if not frames:
        raise InputError(f"no image of the '{split}' split matches {source}: check the file names")
    return Split(source, layout, classes, views, frames)


def _coco_frames(source: Path, pairs: dict[str, Paths], unread: Path | None) -> tuple[tuple[str, ...], list[Frame]]:
    coco, thermal = read_coco(source), index(unread) if unread else {}
    frames: dict[str, Frame] = {}
    missing = []
    for image, file_name in coco.file_names.items():
        # Tools write names with any part of the path in front, and Windows with backslashes.
        parts = PurePosixPath(file_name.replace("\\", "/").lstrip("/")).parts
        keys = (key_of(PurePosixPath(*parts[start:])) for start in range(len(parts)))
        if (key := next((key for key in keys if key in pairs), None)) is None:
            missing.append(file_name)
        elif key in frames:
            raise InputError(f"{source} lists {pairs[key].main.name} twice: merge the two entries")
        else:
            frames[key] = Frame(pairs[key], coco.labels[image], thermal.get(key))
    _left_out(missing, f"frames of {source.name} have no image")
    _left_out([paths.main for key, paths in pairs.items() if key not in frames], f"frames are not in {source.name}")
    return coco.classes, list(frames.values())


def _yolo_frames(root: Path, source: Path, pairs: dict[str, Paths]) -> tuple[tuple[str, ...], list[Frame]]:
    names = find(root, "classes.txt", "labels/classes.txt") or find(source, "classes.txt")
    classes = read_class_names(names) if names else ("person",)
    files = index(source, {".txt"})
    files.pop("classes", None)
    if not files.keys() & pairs.keys():
        return classes, []
    _left_out([path for key, path in files.items() if key not in pairs], "label files have no image")
    if bare := [paths.main for key, paths in pairs.items() if key not in files]:
        _notice(bare, "frames have no label file and count as empty")
    empty = Labels.from_rows([], relative=True)
    return classes, [
        Frame(paths, read_yolo(files[key], classes) if key in files else empty) for key, paths in pairs.items()
    ]


def _left_out(items: Sequence[object], reason: str) -> None:
    if items:
        _notice(items, f"{reason} and are left out")


def _notice(items: Sequence[object], text: str) -> None:
    listed = ", ".join(map(str, items[:10])) + ", ..." * (len(items) > 10)
    warnings.warn(f"{len(items)} {text}: {listed}", InputNotice, stacklevel=1)


def report_repairs(split: Split, repairs: Counter[str]) -> None:
    if repairs:
        dropped = f"{repairs['empty']} empty and {repairs['repeated']} repeated boxes dropped"
        warnings.warn(f"{split.source}: {dropped}, {repairs['clipped']} clipped", InputNotice, stacklevel=1)
