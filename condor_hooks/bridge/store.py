"""What the bridge daemon must still know after a restart."""

from __future__ import annotations

import logging
import threading
from collections.abc import Collection, Iterator, Mapping, MutableMapping
from pathlib import Path
from typing import Any, TypeVar

from condor_hooks.bridge.database import Database
from condor_hooks.common import codec
from condor_hooks.common.errors import Error, Refused, StoreError

log = logging.getLogger(__name__)
T = TypeVar("T")
FILE = "state.sqlite"
# For each state of a record, those that it may change to. None stands for having no record.
Changes = Mapping[Any, Collection[Any]]


class Store(Database):
    """Typed records by kind and key. Any thread may use it."""

    format = 1
    schema = "CREATE TABLE IF NOT EXISTS records (kind, key, body, PRIMARY KEY (kind, key))"

    def __init__(self, path: Path, create: bool = True) -> None:
        super().__init__(path, create, timeout=1)
        self._lock = threading.Lock()  # SQLite runs one statement at a time
        self.problem = ""  # why the last write failed
        self.verify()
        if self._execute("SELECT 1 FROM records WHERE typeof(kind) != 'text' OR typeof(key) != 'text' LIMIT 1"):
            raise self.damaged("a record has no name")

    def kinds(self) -> list[str]:
        return [kind for (kind,) in self._execute("SELECT DISTINCT kind FROM records")]

    def table(self, kind: str, record: type[T], changes: Changes | None = None) -> Table[T]:
        rows = self._execute("SELECT key, CAST(body AS BLOB) FROM records WHERE kind = ?", kind)
        try:
            return Table(self, kind, {key: codec.loads(record, body or b"") for key, body in rows}, changes)
        except Refused as error:
            raise self.damaged(f"a record of the kind {kind}: {error}") from None

    def write(self, statement: str, *values: object) -> None:
        try:
            self._execute(statement, *values)
        except Error as error:
            if str(error) != self.problem:
                log.error("ERROR: %s", error)
            self.problem = str(error)
            raise StoreError(str(error)) from None
        if self.problem:
            log.info("%s can be written again", self.path)
        self.problem = ""

    def probe(self) -> None:
        """Find out whether writes work, by one that changes nothing."""
        self.write(f"PRAGMA user_version = {self.format}")

    def _execute(self, statement: str, *values: object) -> list[tuple[Any, ...]]:
        with self._lock, self._errors(), self._connection:
            return self._connection.execute(statement, values).fetchall()


class Table(MutableMapping[str, T]):
    """The records of one kind, all held in memory. A change that raises StoreError has not happened."""

    def __init__(self, store: Store, kind: str, records: dict[str, T], changes: Changes | None) -> None:
        self._store, self._kind, self._records, self._changes = store, kind, records, changes

    def __getitem__(self, key: str) -> T:
        return self._records[key]

    def __setitem__(self, key: str, record: T) -> None:
        self._check_change(key, self._records.get(key), record)
        self._store.write("REPLACE INTO records VALUES (?, ?, ?)", self._kind, key, codec.dumps(record))
        self._records[key] = record

    def __delitem__(self, key: str) -> None:
        self._check_change(key, self._records[key], None)
        self._store.write("DELETE FROM records WHERE kind = ? AND key = ?", self._kind, key)
        del self._records[key]

    def __iter__(self) -> Iterator[str]:
        return iter([*self._records])

    def __len__(self) -> int:
        return len(self._records)

    def _check_change(self, key: str, old: Any, new: Any) -> None:
        if self._changes is not None:
            before, after = (record and record.state for record in (old, new))
            if after != before and after not in self._changes[before]:
                raise ValueError(f"{self._kind} {key} cannot change from {before} to {after}")
