"""What a job has found so far, on disk: memory stays flat, and a job that is killed goes on from there."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from ..data.errors import InputError

FORMAT_VERSION = 1
WHOLE = -1  # In place of a frame's number: the record that closes a picture or a video.


class Journal:
    """JSON records by a shoot's key and a frame's number."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self.database = database

    def put(self, key: str, number: int, record: Any) -> None:
        self.database.execute("REPLACE INTO records VALUES (?, ?, ?)", (key, number, json.dumps(record)))

    def get(self, key: str, number: int = WHOLE) -> Any:
        row = self.database.execute("SELECT json FROM records WHERE key = ? AND number = ?", (key, number)).fetchone()
        return row and json.loads(row[0])

    def frames(self, key: str) -> Iterator[Any]:
        query = "SELECT json FROM records WHERE key = ? AND number >= 0 ORDER BY number"
        return (json.loads(text) for (text,) in self.database.execute(query, (key,)))


@contextmanager
def opened(path: Path, settings: dict[str, Any]) -> Iterator[Journal]:
    """A new journal, or one that began with these settings."""
    settings = json.loads(json.dumps(settings | {"format version": FORMAT_VERSION}))
    try:
        with closing(sqlite3.connect(path, autocommit=True)) as database:
            # With the file to itself, the log needs no shared memory, which network drives lack.
            database.executescript(
                "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
                "CREATE TABLE IF NOT EXISTS records (key, number, json, PRIMARY KEY (key, number))"
            )
            journal = Journal(database)
            then = journal.get("settings") or settings
            if changed := [name for name, x in settings.items() if then.get(name) != x]:
                raise InputError(
                    f"{path.parent} holds an earlier run with other settings ({', '.join(changed)}): "
                    "use those, or name a new folder with --out"
                )
            journal.put("settings", WHOLE, settings)
            yield journal
    except sqlite3.Error as error:
        remedy = "make room and run the same command again, or name a new folder with --out"
        raise InputError(f"{path} cannot be used ({error}): {remedy}") from error
