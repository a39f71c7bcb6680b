"""Copies files from one store to another: in pieces, over several sessions, and again from where a link was lost.

A file is written under a temporary name. Once all of it is there, both ends take each piece's checksum
from their own storage, and only if all agree does the file get its name.
"""

from __future__ import annotations

import collections
import errno
import posixpath
import secrets
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from condor_hooks.transfer.disk import FOLDER, Fault, Piece
from condor_hooks.transfer.store import Store

T = TypeVar("T")
PIECE = 16 << 20
_BATCH = 100  # files in one call
_MAX_MISMATCHES = 3


class Ends(NamedTuple):
    source: Store
    target: Store


@dataclass(eq=False)
class Item:
    """A file or folder that was asked for."""

    source: str
    target: str
    files: list[File] | None = None  # once it has been surveyed
    fault: str = ""

    @property
    def error(self) -> str:
        return self.fault or next((file.fault for file in self.files or () if file.fault), "")

    @property
    def is_done(self) -> bool:
        return self.files is not None and all(file.is_done for file in self.files)


@dataclass(eq=False)
class File:
    source: str
    target: str
    size: int
    mode: int
    temporary: str = ""
    # Offsets of pieces.
    unsent: set[int] = field(default_factory=set)
    unchecked: set[int] = field(default_factory=set)
    mismatches: collections.Counter[int] = field(default_factory=collections.Counter)
    is_done: bool = False
    fault: str = ""

    def start_afresh(self) -> None:
        self.temporary = posixpath.join(posixpath.dirname(self.target), f".condor-hooks-{secrets.token_hex(8)}.partial")
        self.unsent = set() if self.size == FOLDER else {*range(0, max(self.size, 1), PIECE)}

    def length(self, offset: int) -> int:
        return min(PIECE, self.size - offset)

    def fail(self, verb: str, path: str, fault: Fault) -> None:
        self.fault = self.fault or f"cannot {verb} {path}: {fault.text}"


Part = tuple[File, int]


class Copy:
    def __init__(self, items: Sequence[Item], algorithm: str) -> None:
        self._items, self._algorithm = items, algorithm
        self._files: dict[str, File] = {}  # by target, since a folder's files may be listed beside it
        self._renaming: set[File] = set()
        self.progress = 0  # grows whenever something is achieved

    def advance(self, sessions: Callable[[int], Ends], streams: int) -> None:
        """Go on until each item is done or has failed. After a LinkDown, call this again with new sessions."""
        self._survey(sessions(0))
        while files := [file for file in self._files.values() if not (file.is_done or file.fault)]:
            _spread(self._send, _batches((file, at) for file in files for at in sorted(file.unsent)), sessions, streams)
            parts = ((file, at) for file in files for at in sorted(file.unchecked))
            _spread(self._check, _batches(parts), sessions, streams)
            whole = [file for file in files if not (file.unsent or file.unchecked or file.fault)]
            _spread(self._finish, [whole[at : at + _BATCH] for at in range(0, len(whole), _BATCH)], sessions, streams)

    def leftovers(self) -> list[str]:
        return [file.temporary for file in self._files.values() if not file.is_done and file.size != FOLDER]

    def _survey(self, ends: Ends) -> None:
        items = [item for item in self._items if item.files is None and not item.fault]
        for item, found in zip(items, ends.source.survey([item.source for item in items])):
            if isinstance(found, Fault):
                item.fault = f"cannot read {item.source}: {found.text}"
            elif any(name.startswith("/") or ".." in name.split("/") for name, _, _ in found):
                item.fault = f"cannot read {item.source}: the server lists a name outside it"
            else:
                item.files = [self._file(item, *entry) for entry in found]
                self.progress += 1

    def _file(self, item: Item, name: str, size: int, mode: int) -> File:
        source, target = (posixpath.join(root, name) if name else root for root in (item.source, item.target))
        if size != FOLDER and target.endswith("/"):
            target += posixpath.basename(source)
        file = File(source, target, size, mode & 0o777)
        known = self._files.setdefault(posixpath.normpath(target), file)
        if known is file:
            file.start_afresh()
        elif size != FOLDER and posixpath.normpath(known.source) != posixpath.normpath(source):
            file.fault = f"cannot write {target}: {known.source} goes there too"
            return file
        return known

    def _send(self, ends: Ends, parts: list[Part]) -> None:
        parts = [(file, offset) for file, offset in parts if not file.fault]
        sources, targets = _pieces(parts)
        for (file, offset), fault in zip(parts, ends.target.write(targets, ends.source.read(sources))):
            if fault is None:
                file.unchecked.add(offset)
                file.unsent.discard(offset)
                self.progress += 1
            else:
                file.fail("write", file.target, fault)

    def _check(self, ends: Ends, parts: list[Part]) -> None:
        parts = [(file, offset) for file, offset in parts if not file.fault]
        digests = [store.digests(pieces, self._algorithm) for store, pieces in zip(ends, _pieces(parts))]
        for (file, offset), original, copied in zip(parts, *digests):
            file.unchecked.discard(offset)
            self.progress += 1
            if isinstance(original, Fault):
                file.fail("read", file.source, original)
            elif original != copied:
                file.unsent.add(offset)
                file.mismatches[offset] += 1
                if file.mismatches[offset] >= _MAX_MISMATCHES:
                    wrong = f"its {self._algorithm} checksum was wrong {_MAX_MISMATCHES} times"
                    file.fail("verify", file.target, copied if isinstance(copied, Fault) else Fault(0, wrong))

    def _finish(self, ends: Ends, files: list[File]) -> None:
        unanswered = self._renaming & {*files}
        self._renaming.update(files)
        faults = ends.target.finish([(file.temporary, file.target, file.size, file.mode) for file in files])
        self._renaming.difference_update(files)
        for file, fault in zip(files, faults):
            if fault is None:
                file.is_done = True
                self.progress += 1
            elif fault.errno == errno.ENOENT and file in unanswered:  # it may have been renamed, or removed
                file.start_afresh()
            else:
                file.fail("write", file.target, fault)


def _pieces(parts: Sequence[Part]) -> tuple[list[Piece], list[Piece]]:
    """At the source, and at the target."""
    return (
        [(file.source, offset, file.length(offset)) for file, offset in parts],
        [(file.temporary, offset, file.length(offset)) for file, offset in parts],
    )


def _batches(parts: Iterable[Part]) -> list[list[Part]]:
    batches: list[list[Part]] = []
    room = 0
    for file, offset in parts:
        if not batches or len(batches[-1]) == _BATCH or file.length(offset) > room:
            batches.append([])
            room = PIECE
        batches[-1].append((file, offset))
        room -= file.length(offset)
    return batches


def _spread(work: Callable[[Ends, T], None], batches: list[T], sessions: Callable[[int], Ends], streams: int) -> None:
    """Work through the batches on up to so many sessions. The first error ends it, and is raised."""
    waiting = collections.deque(batches)
    errors: list[BaseException] = []

    def serve(number: int) -> None:
        try:
            ends = sessions(number)
            while not errors:
                try:
                    batch = waiting.popleft()
                except IndexError:
                    return
                work(ends, batch)
        except BaseException as error:
            errors.append(error)

    threads = [threading.Thread(target=serve, args=[n], daemon=True) for n in range(min(streams, len(batches)))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]
