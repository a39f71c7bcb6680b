"""An SQLite file with a format number, whose failures say what an administrator should do."""

from __future__ import annotations

import contextlib
import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from condor_hooks.common.errors import Error, StoreError
from condor_hooks.common.text import printable


class Database:
    format: int
    schema: str

    def __init__(self, path: Path, create: bool = True, timeout: float = 5.0) -> None:
        """`timeout` is how long a write waits for the lock that another process holds."""
        self.path = path
        if not (create or os.path.exists(path)):
            raise Error(f"there is no {path}: run this on the bridge, once its daemon has served a site")
        if os.path.exists(path) and not os.path.isfile(path):
            raise self.damaged("it is no file")
        with self._errors():
            self._connection = sqlite3.connect(path, timeout, check_same_thread=False)
            ((found,),) = self._connection.execute("PRAGMA user_version")
            if not (found or create):
                raise self.damaged("it is empty")
            if found not in (0, self.format):
                raise Error(f"{path} has format {found}, and this version reads {self.format}: upgrade condor-hooks")
            self._connection.execute("PRAGMA journal_mode = WAL")
            self._connection.execute("PRAGMA synchronous = NORMAL")
            if not found:
                self._connection.executescript(
                    f"BEGIN IMMEDIATE; {self.schema}; PRAGMA user_version = {self.format}; COMMIT"
                )

    def close(self) -> None:
        self._connection.close()

    def verify(self) -> None:
        """Read the whole file, and raise an Error if its structure is damaged."""
        with self._errors():
            ((finding,),) = self._connection.execute("PRAGMA integrity_check(1)")
        if finding != "ok":
            raise self.damaged(finding)

    def damaged(self, sign: object) -> Error:
        sign = printable(str(sign))
        return Error(f"{self.path} is damaged ({sign}): restore it from a backup, or move {self.path}* away")

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except UnicodeDecodeError:  # SQLite's own message quotes a damaged schema.
            raise self.damaged("its schema cannot be read") from None
        except sqlite3.Error as error:
            # Python tells SQLite's error codes only from 3.11 on.
            if type(error) is sqlite3.DatabaseError or str(error).startswith(("no such", "Could not decode")):
                raise self.damaged(error) from None
            raise StoreError(f"cannot use {self.path}: {error}") from None
