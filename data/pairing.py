"""Finding the images in folders, and pairing the views by name."""

import unicodedata
from pathlib import Path, PurePath
from typing import NamedTuple

from .errors import InputError

IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".webp"}
VIEW_FOLDERS = {"visible": ("visible", "rgb"), "thermal": ("thermal", "ir", "infrared")}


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


def key_of(relative: PurePath) -> str:
    """What the files of one frame share: the path below their view's folder, less its suffix."""
    return fold(relative.with_suffix("").as_posix())


def find(root: Path, *candidates: str) -> Path | None:
    """The first of the relative paths that exists under `root`, in any case."""
    for candidate in candidates:
        path: Path | None = root
        for part in candidate.split("/"):
            entries = sorted(path.iterdir()) if path and path.is_dir() else []
            path = next((entry for entry in entries if fold(entry.name) == fold(part)), None)
        if path:
            return path
    return None


def index(folder: Path, suffixes: set[str] = IMAGE_SUFFIXES) -> dict[str, Path]:
    """The files under `folder` by key, without hidden ones."""
    files: dict[str, Path] = {}
    for parent, folders, names in folder.walk(follow_symlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".")]
        below = parent.relative_to(folder)
        for name in names:
            path = parent / name
            if path.suffix.lower() in suffixes and not name.startswith("."):
                other = files.setdefault(key_of(below / name), path)
                if other != path:
                    raise InputError(f"{other} and {path} are both taken for the same frame: move one away")
    return dict(sorted(files.items()))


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
