"""Labels that are kept in one file for each frame: YOLO, Pascal VOC and NII-CU. And their lists of classes."""

from collections.abc import Callable, Sequence
from pathlib import Path
from xml.etree import ElementTree
from xml.parsers import expat

import yaml

from .errors import InputError
from .files import read_text
from .labels import Labels, finite, fold_class, reading

type Row = tuple[float, ...]


def read_class_names(path: Path) -> tuple[str, ...]:
    """From a classes.txt, or a YAML file's `names`."""
    if path.suffix.lower() == ".txt":
        names = [line.strip() for line in read_text(path).rstrip().splitlines()]
    else:
        try:
            given = yaml.load(read_text(path), yaml.BaseLoader)  # Everything stays text: `no` is a name too.
        except (RecursionError, yaml.YAMLError) as error:
            raise InputError(f"{path} is not valid YAML ({' '.join(str(error).split())}): correct it") from error
        with reading(path, "names"):
            given = dict(given or {})["names"]
            given = [given[str(number)] for number in range(len(given))] if isinstance(given, dict) else given
            names = [name.strip() for name in given] if isinstance(given, list) else []
    for number, name in enumerate(names):
        if not name or fold_class(name) in map(fold_class, names[:number]):
            place = f"line {number + 1}" if path.suffix.lower() == ".txt" else f"class {number}"
            raise InputError(f"{path}, {place}: the name is {'repeated' if name else 'empty'}; correct the file")
    if not names:
        raise InputError(f"{path} names no class: list them, from class 0 on")
    return tuple(names)


def read_yolo(path: Path, classes: Sequence[str]) -> Labels:
    def row(label: float, x: float, y: float, width: float, height: float) -> Row:
        if not (label.is_integer() and 0 <= label < len(classes)):
            raise ValueError(f"class {label:g} is not among the {len(classes)} known (see classes.txt)")
        if max(abs(x), abs(y), width, height) > 1.5:
            raise ValueError("these look like pixels, but YOLO takes fractions of the image's size")
        return x - width / 2, y - height / 2, x + width / 2, y + height / 2, label, width * height, 0, 0

    return Labels.from_rows(_lines(path, ("class", "centre x", "centre y", "width", "height"), row), relative=True)


def read_nii(path: Path, _: Sequence[str]) -> Labels:
    """People that only the visible view shows (type 2), and boxes marked bad, are regions to ignore."""

    def row(x1: float, y1: float, x2: float, y2: float, kind: float, occluded: float, bad: float) -> Row:
        if kind not in (0, 1, 2) or not {occluded, bad} <= {0, 1}:
            raise ValueError("type must be 0, 1 or 2, and occluded and bad 0 or 1")
        if 0 < min(x2 - x1, y2 - y1) < 0.9 and min(x2, y2) < 5:
            raise ValueError("the box is under a pixel across: write pixels, with no thousands separator")
        return _corners(x1, y1, x2, y2, 0, kind == 2 or bad == 1)

    return Labels.from_rows(_lines(path, ("x1", "y1", "x2", "y2", "type", "occluded", "bad"), row))


def _corners(x1: float, y1: float, x2: float, y2: float, label: int, ignored: bool) -> Row:
    if x2 < x1 or y2 < y1:
        raise ValueError("the box ends before it starts: these must be two corners, and not a corner and a size")
    return x1, y1, x2, y2, label, (x2 - x1) * (y2 - y1), ignored, ignored


def _lines(path: Path, columns: Sequence[str], row: Callable[..., Row]) -> list[Row]:
    rows = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        try:
            if len(fields := line.replace('"', " ").split()) == len(columns):
                rows.append(row(*map(finite, fields)))
            elif fields:
                wanted = f"{len(columns)} values ({', '.join(columns)}) between spaces or tabs"
                raise ValueError(f"expected {wanted}, found {len(fields)}")
        except ValueError as error:
            raise InputError(f"{path}, line {number}: {error}; correct the file") from error
    return rows


def read_voc(path: Path, classes: Sequence[str]) -> Labels:
    """Coordinates are taken as written. A `difficult` object is a region to ignore."""
    known, rows = [fold_class(name) for name in classes], []
    for number, entry in enumerate(_objects(path)):
        try:
            name, corners = entry.findtext("name", ""), [entry.find("bndbox")] * 4
            if fold_class(name) not in known:
                raise ValueError(f"class '{name}' is not one of {', '.join(classes)} (see classes.txt)")
            values = [x if x is None else x.findtext(tag) for x, tag in zip(corners, SIDES, strict=True)]
            if None in values:
                raise ValueError(f"the object needs a bndbox with {', '.join(SIDES)}")
            x1, y1, x2, y2 = map(finite, values)
            difficult = entry.findtext("difficult", "").strip().casefold() in ("1", "true")
            rows.append(_corners(x1, y1, x2, y2, known.index(fold_class(name)), difficult))
        except ValueError as error:
            raise InputError(f"{path}, line {_line_of_object(path, number)}: {error}; correct the file") from error
    return Labels.from_rows(rows)


SIDES = ("xmin", "ymin", "xmax", "ymax")


def _objects(path: Path) -> list[ElementTree.Element]:
    try:
        root = ElementTree.fromstring(path.read_bytes())
    except ElementTree.ParseError as error:
        cause = expat.ErrorString(error.code)
        raise InputError(f"{path}, line {error.position[0]}: not valid XML ({cause}); export it again") from error
    except (LookupError, ValueError) as error:
        raise InputError(f"{path}, line 1: {error}; save it as UTF-8") from error
    if root.tag != "annotation":
        raise InputError(f"{path}, line 1: it holds <{root.tag}>, and Pascal VOC <annotation>; export it as that")
    return list(root.iter("object"))


def _line_of_object(path: Path, number: int) -> int:
    parser, lines = expat.ParserCreate(namespace_separator="}"), []
    parser.StartElementHandler = lambda tag, _: lines.append(parser.CurrentLineNumber) if tag == "object" else None
    parser.Parse(path.read_bytes(), True)
    return lines[number]
