"""For whom each file on the storage hosts was stored. All sites share it, since they may share a storage host."""

from __future__ import annotations

import collections
import hashlib
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

from condor_hooks.bridge.database import Database
from condor_hooks.common.text import bytes_of
from condor_hooks.data.owners import StoredFile

FILE = "owners.sqlite"
MAX_FILES = 1_000_000  # for each owner, so that nobody can push out another's records
_SCHEMA = """
CREATE TABLE IF NOT EXISTS files (place, owner, size, changed, algorithm, digest);
CREATE INDEX IF NOT EXISTS by_place ON files (place);
CREATE INDEX IF NOT EXISTS by_owner ON files (owner)
"""


class FileOwners(Database):
    """The OwnerRecords of data/owners.py. They stay on disk, unlike the Store's. Any thread may use them."""

    format, schema = 1, _SCHEMA

    def __init__(self, path: Path, create: bool = True, max_files: int = MAX_FILES) -> None:
        super().__init__(path, create)
        self._max_files = max_files
        self._lock = threading.Lock()  # SQLite runs one transaction at a time
        self._until_pruning = collections.Counter[str]()
        with self._errors():  # A record must outlast a power cut, as the file that it describes does.
            self._connection.execute("PRAGMA synchronous = FULL")

    def find(self, place: str) -> list[StoredFile]:
        with self._lock, self._errors():
            query = f"SELECT {', '.join(StoredFile._fields)} FROM files WHERE place = ?"
            return [*map(StoredFile._make, self._connection.execute(query, (_key(place),)))]

    def replace(self, versions: Mapping[str, Sequence[StoredFile]]) -> None:
        rows = [(_key(place), *version) for place in versions for version in versions[place]]
        with self._lock, self._errors(), self._connection:
            self._connection.executemany("DELETE FROM files WHERE place = ?", zip(map(_key, versions)))
            self._connection.executemany("INSERT INTO files VALUES (?, ?, ?, ?, ?, ?)", rows)
            self._until_pruning.subtract(row[1] for row in rows)
            for owner in -self._until_pruning:
                self._forget_oldest(owner)
                self._until_pruning[owner] = self._max_files // 100

    def _forget_oldest(self, owner: str) -> None:
        newest_too_many = "SELECT rowid FROM files WHERE owner = :owner ORDER BY rowid DESC LIMIT 1 OFFSET :most"
        self._connection.execute(
            f"DELETE FROM files WHERE owner = :owner AND rowid <= ({newest_too_many})",
            {"owner": owner, "most": self._max_files},
        )


def _key(place: str) -> bytes:
    """A job chooses the path, and must not choose the size of its record."""
    return hashlib.sha256(bytes_of(place)).digest()[:16]
