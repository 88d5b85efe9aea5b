"""Reading text, and writing results so that nothing is lost."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

from .errors import InputError


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text; save it as UTF-8") from error
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}): check the path") from error


def read_json(path: Path) -> Any:
    text = read_text(path)
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}); export it again") from error
    except (RecursionError, ValueError) as error:
        raise InputError(f"{path} cannot be read as JSON ({error}): export it again") from error


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file to write. Whatever interrupts that, `path` holds its old content or all of the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


def write_json(path: Path, value: Any, indent: int | None = 1) -> None:
    write_atomically(path, f"{json.dumps(value, indent=indent, allow_nan=False)}\n".encode())


def refuse_to_overwrite(folder: Path, names: Iterable[str]) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file: name a folder with --out")
    if found := [name for name in names if (folder / name).exists()]:
        raise InputError(f"{folder} holds an earlier run ({', '.join(found)}): name a new folder with --out")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make `folder`, and keep other runs out of it."""
    from filelock import FileLock, Timeout  # Slow to import, for --help.

    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout as error:
        raise InputError(f"another run is writing to {folder}: stop it, or name a new --out") from error
    with lock:
        yield


def new_folder(name: str) -> Path:
    """runs/NAME, or the next name after it that is free."""
    names = (Path("runs", name if number == 1 else f"{name}-{number}") for number in count(1))
    return next(path for path in names if not path.exists())
