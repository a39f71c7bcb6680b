"""What the bridge daemon must still know after a restart."""

from __future__ import annotations

import sqlite3
import threading
from collections.abc import Iterator, MutableMapping
from pathlib import Path
from typing import Any, TypeVar

from condor_hooks.common import codec
from condor_hooks.common.errors import Error

T = TypeVar("T")
FORMAT = 1


class Store:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.Lock()
        try:
            self._database = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
            ((found,),) = self.execute("PRAGMA user_version")
        except sqlite3.DatabaseError as error:
            raise Error(f"cannot read {path}: {error}. Move it away to start afresh") from None
        if found not in (0, FORMAT):
            raise Error(f"{path} has format {found}, and this version reads {FORMAT}: upgrade condor-hooks")
        self.execute("PRAGMA journal_mode = WAL")
        self.execute("PRAGMA synchronous = NORMAL")
        self.execute("CREATE TABLE IF NOT EXISTS records (kind, key, body, PRIMARY KEY (kind, key))")
        self.execute(f"PRAGMA user_version = {FORMAT}")

    def execute(self, statement: str, *values: object) -> list[tuple[Any, ...]]:
        with self._lock:
            return self._database.execute(statement, values).fetchall()


class Table(MutableMapping[str, T]):
    """Records of one kind, held in memory and written through."""

    def __init__(self, state: Store, kind: str, record: type[T]) -> None:
        self._state, self._kind = state, kind
        rows = state.execute("SELECT key, body FROM records WHERE kind = ?", kind)
        self._records = {key: codec.loads(record, body) for key, body in rows}

    def __getitem__(self, key: str) -> T:
        return self._records[key]

    def __setitem__(self, key: str, record: T) -> None:
        self._state.execute("REPLACE INTO records VALUES (?, ?, ?)", self._kind, key, codec.dumps(record))
        self._records[key] = record

    def __delitem__(self, key: str) -> None:
        self._state.execute("DELETE FROM records WHERE kind = ? AND key = ?", self._kind, key)
        del self._records[key]

    def __iter__(self) -> Iterator[str]:
        return iter([*self._records])

    def __len__(self) -> int:
        return len(self._records)
