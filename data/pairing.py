"""Finding the images in folders, and pairing the views by name."""

import os
import posixpath
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from .errors import InputError

IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".webp"}
LITTER = {"Thumbs.db", "desktop.ini", "__MACOSX", "System Volume Information", "$RECYCLE.BIN"}


class Paths(NamedTuple):
    visible: Path | None
    thermal: Path | None

    @property
    def main(self) -> Path:
        """The file that boxes refer to."""
        path = self.thermal or self.visible
        assert path is not None
        return path


def fold(name: str) -> str:
    """A name without what file systems disagree on: case, and how accents are composed."""
    return unicodedata.normalize("NFC", name).casefold()


def key_of(relative: str) -> str:
    """What the files of one frame share: the path below their view's folder, less its suffix."""
    return fold(posixpath.splitext(relative)[0])


def find(root: Path, relative: str) -> Path | None:
    """The path under `root`, in any case."""
    for part in PurePosixPath(relative).parts:
        if not (root / part).exists():
            names = os.listdir(root) if root.is_dir() else []  # noqa: PTH208 - a folder may hold 100,000 files.
            part = min((name for name in names if fold(name) == fold(part)), default=part)
        root /= part
    return root if root.exists() else None


def walk(folder: Path, on_error: Callable[[OSError], object] | None = None) -> Iterator[tuple[Path, str, list[str]]]:
    """Each folder once, with its path below `folder` and its files. Hidden ones and thumbnail caches are left out."""
    seen = set()

    def refuse(error: OSError) -> None:
        raise error

    for parent, folders, names in folder.walk(on_error=on_error or refuse, follow_symlinks=True):
        if (real := parent.resolve()) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name not in LITTER)
        below = "".join(f"{part}/" for part in parent.relative_to(folder).parts)
        yield parent, below, sorted(name for name in names if not name.startswith(".") and name not in LITTER)


def index(folder: Path, suffixes: set[str] = IMAGE_SUFFIXES) -> dict[str, Path]:
    """The files under `folder` by key."""
    files: dict[str, Path] = {}
    for parent, below, names in walk(folder):
        for name in names:
            if name[name.rfind(".") :].lower() in suffixes:
                path = parent / name
                if (other := files.setdefault(key_of(below + name), path)) is not path:
                    raise InputError(f"{other} and {path} are both taken for the same frame: move one away")
    return files


def pair_folders(visible: Path | None, thermal: Path | None) -> tuple[dict[str, Paths], list[Path]]:
    """The frames that have every view asked for, by key, and the files that have no partner."""
    colour, heat = (index(folder) if folder else {} for folder in (visible, thermal))
    frames, orphans = {}, []
    for key in sorted(colour | heat):
        paths = Paths(colour.get(key), heat.get(key))
        if (visible and not paths.visible) or (thermal and not paths.thermal):
            orphans.append(paths.main)
        else:
            frames[key] = paths
    return frames, orphans


def require_folder(folder: Path) -> None:
    if not folder.is_dir():
        raise InputError(f"{folder} {'is not a folder' if folder.exists() else 'does not exist'}: check the path")


def contents(folder: Path) -> str:
    """A short listing, for messages."""
    names = sorted(entry.name + "/" * entry.is_dir() for entry in folder.iterdir())
    return ", ".join(names[:12] + ["..."] * (len(names) > 12)) or "nothing"
