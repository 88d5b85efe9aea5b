"""What is on a card or in folders: which files belong together, and why any other is not searched."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from .errors import InputError
from .images import read_header
from .pairing import IMAGE_SUFFIXES, Paths, fold, key_of, walk

VIDEO_SUFFIXES = {".mp4", ".mov", ".m4v", ".avi", ".mkv", ".ts"}
VIEW_FOLDERS = dict.fromkeys(("visible", "rgb"), "visible") | dict.fromkeys(("thermal", "ir", "infrared"), "thermal")
# Missions append a waypoint's name, and file managers a number.
DJI_NAME = re.compile(r"dji_(?:(\d{14})_)?(\d{3,6})(?:_([a-z]))?(?:[_ .(-].*)?", re.ASCII | re.DOTALL)
CAMERAS = {"t": "thermal", "r": "thermal", "w": "visible", "v": "visible", "z": "zoom", "s": "screen"}
APART = 3  # Seconds that may lie between the two files of a shot.
type Places = Sequence[tuple[Path, str | None]]  # Folders or files, each with the view it was given as, if any.


class Name(NamedTuple):
    counter: int
    time: datetime | None
    camera: str | None


@dataclass(eq=False)
class File:
    path: Path
    relative: str
    view: str | None  # None where nothing but its pixels could tell.
    name: Name | None


class Shoot(NamedTuple):
    """What is searched together: a picture or a video, with its partner if it has one."""

    paths: Paths
    relative: str  # The main file's path below the folder that was given.

    @property
    def is_video(self) -> bool:
        return is_video(self.paths.main)


@dataclass
class Card:
    shoots: list[Shoot] = field(default_factory=list)
    skipped: dict[Path, str] = field(default_factory=dict)  # With the reasons.


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def parse_name(stem: str) -> Name | None:
    if not (found := DJI_NAME.fullmatch(fold(stem))):
        return None
    time = None
    with suppress(ValueError):
        time = datetime.strptime(found[1] or "", "%Y%m%d%H%M%S")
    return Name(int(found[2]), time, CAMERAS.get(found[3]))


def find_inputs(folder: Path | None, visible: Path | None, thermal: Path | None) -> Places:
    if bool(folder) == bool(visible or thermal):
        raise InputError("name either one folder, such as a drone's card, or --visible, --thermal or both")
    return [(path, view) for path, view in ((folder, None), (visible, "visible"), (thermal, "thermal")) if path]


def read_card(places: Places) -> Card:
    card = Card()
    for place, _ in places:
        if not place.exists():
            raise InputError(f"{place} does not exist: check the path")
    if not any(place.is_dir() for place, _ in places):
        given = {view or "thermal": place for place, view in places}
        if len({is_video(place) for place in given.values()}) > 1:
            raise InputError(f"of {' and '.join(map(str, given.values()))}, one is a video: give two of a kind")
        paths = Paths(given.get("visible"), given.get("thermal"))
        return Card([Shoot(paths, paths.main.name)])
    if not all(place.is_dir() for place, _ in places):
        raise InputError(f"one of {' and '.join(str(x) for x, _ in places)} is a folder: give two files or two folders")
    groups: dict[Any, list[File]] = defaultdict(list)
    for place, view in places:
        for key, file in _files(place, view, card):
            groups[key].append(file)
    for files in groups.values():
        _pair(files, card)
    card.shoots.sort(key=lambda shoot: shoot.relative)
    return card


def _files(place: Path, given: str | None, card: Card) -> Iterator[tuple[Any, File]]:
    """Each with what its partner shares: the folder, less the part that names a view, and any name but DJI's."""

    def unreadable(error: OSError) -> None:
        card.skipped[Path(error.filename or place)] = f"the folder cannot be read ({error.strerror})"

    for parent, below, names in walk(place, unreadable):
        parts, view = fold(below).split("/"), given
        if not given and (marked := [i for i, part in enumerate(parts) if part in VIEW_FOLDERS]):
            view, parts[marked[-1]] = VIEW_FOLDERS[parts[marked[-1]]], "\0"
        for path in map(parent.joinpath, names):
            name = parse_name(path.stem)
            if path.suffix.lower() not in IMAGE_SUFFIXES | VIDEO_SUFFIXES or not path.is_file():
                card.skipped[path] = "not an image or a video of a kind that is read"
            elif name and name.camera == "screen":
                card.skipped[path] = "a copy of the controller's screen"
            else:
                key = ("/".join(parts), is_video(path), None if name else key_of(path.name))
                yield key, File(path, below + path.name, (name and name.camera) or view, name)


def _pair(files: list[File], card: Card) -> None:
    thermal, others = [x for x in files if x.view == "thermal"], [x for x in files if x.view != "thermal"]
    # Some cameras count each of a shot's files, so that no two share a number.
    partners = _matched(thermal, others, (0,), APART) or _matched(thermal, others, (-1, 1), 1)
    taken, counters = set(partners.values()), {x.name.counter for x in partners if x.name}
    for file in files:
        if file.view in ("thermal", None) and file not in taken:
            card.shoots.append(
                Shoot(Paths(partners[file].path if file in partners else None, file.path), file.relative)
            )
        elif file not in taken and file.view == "zoom" and file.name and file.name.counter in counters:
            card.skipped[file.path] = "the zoom camera's view of a shot that has a wide one"
        elif file not in taken:
            card.shoots.append(Shoot(Paths(file.path, None), file.relative))


def _matched(thermal: list[File], others: list[File], steps: Sequence[int], seconds: float) -> dict[File, File]:
    """Wide views first, and then the nearest in time. Without both times, only equal counters match."""
    by_counter = defaultdict(list)
    for file in others:
        by_counter[file.name.counter if file.name else 0].append(file)
    candidates: list[tuple[bool, float, int, File, File]] = []
    for file in thermal:
        for step in steps:
            for other in by_counter.get((file.name.counter if file.name else 0) + step, ()):
                first, second = _time(file), _time(other)
                gap = abs((first - second).total_seconds()) if first and second else seconds + abs(step)
                if gap <= seconds:
                    candidates.append((other.view == "zoom", gap, len(candidates), file, other))
    partners: dict[File, File] = {}
    taken = set()
    for *_, file, other in sorted(candidates):
        if file not in partners and other not in taken:
            partners[file] = other
            taken.add(other)
    return partners


def _time(file: File) -> datetime | None:
    if file.name and not file.name.time and not is_video(file.path):
        with suppress(InputError):
            file.name = file.name._replace(time=read_header(file.path, "")[1].time)
    return file.name and file.name.time
