"""How data sets are arranged: a table of those that are recognised, and a file that describes any other."""

import tomllib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args, get_origin, get_type_hints

from .errors import InputError
from .files import read_text
from .pairing import Paths, contents, find, require_folder

DESCRIPTION = "rgbtdet.toml"


@dataclass(frozen=True)
class Layout:
    """In a path, `{split}` stands for the split's name on disk, and `{role}` for train or val."""

    name: str
    visible: str
    thermal: str
    labels: str  # A COCO file, or a folder with a file for each frame.
    format: Literal["coco", "yolo", "voc", "nii"]
    protocol: Literal["tiny", "coco"] = "coco"
    val: str = "val"  # Its name on disk.
    classes: tuple[str, ...] = ()  # Where the labels do not name them. By default, those of a file, or `person`.
    boxes_on: Literal["thermal", "visible"] = "thermal"  # Whose pixels the labels are in.
    same_view: bool = False  # Whether the views show one field of view, whatever their sizes.


_PERSON = Layout("RGBTDronePerson", "{split}/visible", "{split}/thermal", "{split}_thermal.json", "coco", "tiny")
_VTUAV = Layout("VTUAV-det", "{split}/rgb", "{split}/ir", "{role}_ir.json", "coco", val="test")
_NII = Layout("NII-CU", "images/rgb/{split}", "images/thermal/{split}", "labels/{split}", "nii")
_NII = replace(_NII, classes=("person",), boxes_on="visible", same_view=True)


def _under(folder: str, x: Layout) -> Layout:
    return replace(x, visible=f"{folder}/{x.visible}", thermal=f"{folder}/{x.thermal}", labels=f"{folder}/{x.labels}")


LAYOUTS = (
    _PERSON,
    replace(_PERSON, labels="annotations/{split}_thermal.json"),
    _VTUAV,
    replace(_VTUAV, labels="annotations/{role}_ir.json"),
    Layout("VTSaR", "rgb/{split}", "ir/{split}", "labels/{split}", "yolo"),
    _NII,
    _under("4-channel", _NII),  # COXNet's choice, where both are there.
    _under("rgb-t", _NII),
    Layout("LLVIP", "visible/{split}", "infrared/{split}", "Annotations", "voc", val="test"),
    Layout("YOLO pairs", "{split}/visible/images", "{split}/infrared/images", "{split}/visible/labels", "yolo"),
    Layout("YOLO pairs", "images/visible/{split}", "images/infrared/{split}", "labels/visible/{split}", "yolo"),
)


class Place(NamedTuple):
    """Where one split is."""

    root: Path
    layout: Layout
    labels: Path
    folders: Paths


def spelled(layout: Layout, split: str) -> tuple[str, str, str]:
    """The paths of a split's visible view, thermal view and labels."""
    role = "val" if split == layout.val else split
    visible, thermal, labels = (
        path.replace("{split}", layout.val if role == "val" else split).replace("{role}", role)
        for path in (layout.visible, layout.thermal, layout.labels)
    )
    return visible, thermal, labels


def locate(data: Path, split: str) -> Place:
    """`data` is a data set's folder, or a file that describes one."""
    described = data if data.suffix.lower() == ".toml" and data.is_file() else find(data, DESCRIPTION)
    root, layouts = read_description(described) if described else (data, LAYOUTS)
    require_folder(root)
    partial = []
    for layout in layouts:
        paths = spelled(layout, split)
        visible, thermal, labels = found = [find(root, path) if path else None for path in paths]
        if labels and labels.is_file() == (layout.format == "coco") and (visible or thermal):
            return Place(root, layout, labels, Paths(visible, thermal))
        partial += [path for path, there in zip(paths, found, strict=True) if there]
    wanted = "; ".join(f"{x.name}: {', '.join(filter(None, spelled(x, split)))}" for x in layouts)
    raise InputError(
        f"{data} has no '{split}' split in a known layout. Looked for {wanted}. Found {contents(root)}"
        + f", and of those paths only {', '.join(dict.fromkeys(partial))}" * bool(partial)
        + f". Describe any other arrangement in a {DESCRIPTION}" * (not described)
    )


def read_description(path: Path) -> tuple[Path, tuple[Layout]]:
    """Its keys are `Layout`'s fields and `root`, the folder that paths start from: by default, its own."""
    try:
        given: dict[str, Any] = {"name": path.name, "visible": "", "thermal": "", **tomllib.loads(read_text(path))}
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML ({error}): correct it") from error
    kinds = get_type_hints(Layout) | {"root": str}
    for key, value in given.items():
        if key not in kinds:
            raise InputError(f"{path}: there is no key '{key}'; choose from {', '.join(kinds)}")
        if get_origin(kind := kinds[key]) is Literal:
            fits, wanted = value in get_args(kind), f"one of {', '.join(get_args(kind))}"
        elif key == "classes":
            fits = isinstance(value, list) and all(isinstance(x, str) for x in value) and len({*value}) == len(value)
            wanted = "a list of different names"
        else:
            fits, wanted = isinstance(value, kind), {str: "text in quotes", bool: "true or false"}[kind]
        if not fits:
            raise InputError(f"{path}: {key} must be {wanted}, not {value!r}")
    if not {"labels", "format"} <= given.keys() or not (given["visible"] or given["thermal"]):
        raise InputError(f"{path} must give labels, format, and visible or thermal or both")
    if not any(mark in given[key] for mark in ("{split}", "{role}") for key in ("visible", "thermal", "labels")):
        raise InputError(f"{path} gives train and val the same files: put {{split}} in its paths")
    root = path.parent / given.pop("root", "")
    given["classes"] = tuple(given.get("classes", ()))
    return root, (Layout(**given),)
