"""What a copy needs of each of its ends. disk.Disk describes the calls."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Protocol

from condor_hooks.common.disk import Ending, Entry, Fault, Piece


class Store(Protocol):
    """For one thread at a time. The loss of the link raises LinkDown, and the trouble of one file is its Fault."""

    def survey(self, paths: Sequence[str]) -> list[list[Entry] | Fault]: ...

    def read(self, pieces: Sequence[Piece]) -> Iterator[bytes]: ...

    def write(self, pieces: Sequence[Piece], data: Iterator[bytes]) -> list[Fault | None]: ...

    def digests(self, pieces: Sequence[Piece], algorithm: str) -> list[str | Fault]: ...

    def finish(self, endings: Sequence[Ending]) -> list[Fault | None]: ...

    def remove(self, paths: Sequence[str], /) -> object: ...

    def close(self) -> None: ...
