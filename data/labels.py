"""Labelled boxes, and the COCO files that hold them."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from .errors import InputError
from .files import read_json

# RGBTDronePerson's category for what its labellers could not tell; its protocol leaves it out.
LEFT_OUT_CATEGORY = "uncertain"


@dataclass(frozen=True, slots=True)
class Labels:
    """One frame's boxes as (x1, y1, x2, y2). `ignored` includes `crowd`."""

    boxes: np.ndarray
    classes: np.ndarray
    areas: np.ndarray
    crowd: np.ndarray
    ignored: np.ndarray
    relative: bool = False  # Coordinates are fractions of the image's size, which is not known yet.

    @classmethod
    def from_rows(cls, rows: Sequence[Sequence[float]], relative: bool = False) -> Self:
        """Each row is x1, y1, x2, y2, class, area, crowd, ignored."""
        table = np.array(rows, np.float64).reshape(-1, 8)
        return cls(table[:, :4], table[:, 4].astype(np.int64), table[:, 5], table[:, 6] > 0, table[:, 7] > 0, relative)

    def in_image(self, size: tuple[int, int]) -> tuple["Labels", Counter[str]]:
        """In pixels, clipped to the image and without empty or repeated boxes; and a count of those repairs."""
        extent = np.tile(size, 2)
        written = self.boxes * extent if self.relative else self.boxes
        areas = self.areas * math.prod(size) if self.relative else self.areas
        boxes = written.clip(0, extent)
        sides = boxes[:, 2:] - boxes[:, :2]
        solid = (sides > 0).all(1)
        first = np.zeros(len(boxes), bool)
        first[np.unique(np.c_[boxes, self.classes, self.ignored], axis=0, return_index=True)[1]] = True
        keep = solid & first
        clipped = np.abs(boxes - written).max(1) > 0.01  # More than the rounding of a YOLO file's decimals.
        areas = np.where(clipped, sides.prod(1), areas)
        repairs = Counter(
            empty=int((~solid).sum()), repeated=int((solid & ~first).sum()), clipped=int((clipped & keep).sum())
        )
        return Labels(boxes[keep], self.classes[keep], areas[keep], self.crowd[keep], self.ignored[keep]), +repairs

    def renumbered(self, numbers: np.ndarray) -> Self:
        """With class c as `numbers[c]`, and without the boxes for which that is negative."""
        classes = numbers[self.classes]
        kept = {name: getattr(self, name)[classes >= 0] for name in ("boxes", "areas", "crowd", "ignored")}
        return replace(self, classes=classes[classes >= 0], **kept)


class Coco(NamedTuple):
    classes: tuple[str, ...]
    class_of: dict[int | str, int | None]  # By category id; None for the category that is left out.
    file_names: dict[int | str, str]  # By image id, in the order of the ids.
    labels: dict[int | str, Labels]


@contextmanager
def reading(path: Path, place: str) -> Iterator[None]:
    """Turn what a malformed entry raises into a message that says where it is."""
    try:
        yield
    except KeyError as error:
        raise InputError(f"{path}, {place}: {error} is missing; correct the file") from error
    except (AttributeError, OverflowError, TypeError, ValueError) as error:
        raise InputError(f"{path}, {place}: {error}; correct the file") from error


def for_each(path: Path, kind: str, entries: Sequence[Any], read: Callable[[Any], None]) -> None:
    """As `reading` each entry, which takes longer than the entry does."""
    for number, entry in enumerate(entries, 1):
        try:
            read(entry)
        except Exception:
            with reading(path, f"{kind} {number}"):
                raise


def finite(value: Any) -> float:
    number = float(value)
    if not math.isfinite(number):
        raise ValueError(f"{value} is not a finite number")
    return number


def coco_box(entry: dict[str, Any]) -> tuple[float, float, float, float]:
    """The x, y, width and height of an annotation or a detection."""
    if not isinstance(entry["bbox"], list) or len(entry["bbox"]) != 4:
        raise ValueError(f"bbox must be [x, y, width, height], not {entry['bbox']!r}")
    x, y, width, height = map(finite, entry["bbox"])
    return x, y, width, height


def look_up[T](table: dict[int | str, T], entry: dict[str, Any], field: str) -> T:
    if entry[field] not in table:
        raise ValueError(f"{field} {entry[field]!r} is not one that the labels declare")
    return table[entry[field]]


def read_coco(path: Path) -> Coco:
    content = read_json(path)
    if not isinstance(content, dict) or not all(
        isinstance(content.get(key), list) for key in ("images", "categories", "annotations")
    ):
        raise InputError(f"{path} is not COCO labels: it needs lists of images, categories and annotations")
    with reading(path, "categories"):
        names = _by_id(content["categories"], "name")
        classes = tuple(dict.fromkeys(name for name in names.values() if fold_class(name) != LEFT_OUT_CATEGORY))
        class_of = {key: classes.index(name) if name in classes else None for key, name in names.items()}
        if not classes:
            raise ValueError("there are none")
    with reading(path, "images"):
        file_names = _by_id(content["images"], "file_name", default="")
    rows: dict[int | str, list[Sequence[float]]] = {image: [] for image in file_names}

    def add(entry: dict[str, Any]) -> None:
        frame, label = look_up(rows, entry, "image_id"), look_up(class_of, entry, "category_id")
        x, y, width, height = coco_box(entry)
        crowd, ignored, uncertain = [finite(entry.get(flag) or 0) != 0 for flag in ("iscrowd", "ignore", "uncertain")]
        area = finite(entry.get("area") or width * height)
        if label is not None:
            frame.append((x, y, x + width, y + height, label, area, crowd, crowd or ignored or uncertain))

    for_each(path, "annotation", content.pop("annotations"), add)
    return Coco(classes, class_of, file_names, {image: Labels.from_rows(found) for image, found in rows.items()})


def fold_class(name: str) -> str:
    """Classes are matched by name, whatever its case."""
    return name.strip().casefold()


def _by_id(entries: list[dict[str, Any]], field: str, default: str | None = None) -> dict[int | str, str]:
    table = {}
    for entry in sorted(entries, key=lambda entry: entry["id"]):
        if entry["id"] in table:
            raise ValueError(f"id {entry['id']!r} is used twice")
        if default is None and entry[field] in (None, ""):
            raise ValueError(f"id {entry['id']!r} has no {field}")
        table[entry["id"]] = str(entry[field] if default is None else entry.get(field, default)).strip()
    return table
