"""Copies files from one store to another: in pieces, over several sessions, and again from where a link was lost.

A file is written under a temporary name. Once all of it is there, both ends take each piece's checksum
from their own storage, and only if all agree does the file get its name.
"""

from __future__ import annotations

import collections
import errno
import hashlib
import posixpath
import secrets
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from condor_hooks.common.disk import FOLDER, PIECE, Entry, Fault, Piece, fingerprint
from condor_hooks.data.storage.base import Store

T = TypeVar("T")
READ, WRITE, VERIFY = "read", "write", "verify"  # the steps that can fail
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
    expected: tuple[int, str] | None = None  # the size and checksum of a single file, if they are known
    files: list[File] | None = None  # once it has been surveyed
    fault: str = ""

    @property
    def error(self) -> str:
        return self.fault or next((file.fault for file in self.files or () if file.fault), "")

    @property
    def step(self) -> str:
        """At which it has failed, if it has."""
        return next((file.step for file in self.files or () if file.fault), READ)

    @property
    def is_done(self) -> bool:
        return self.files is not None and all(file.is_done for file in self.files)


@dataclass(eq=False)
class File:
    source: str
    target: str
    size: int
    mode: int
    temporary: str
    expected: str = ""
    # Offsets of pieces.
    unsent: set[int] = field(default_factory=set)
    unchecked: set[int] = field(default_factory=set)
    mismatches: collections.Counter[int] = field(default_factory=collections.Counter)
    digests: dict[int, str] = field(default_factory=dict)
    is_done: bool = False
    fault: str = ""
    step: str = ""

    @property
    def checksum(self) -> str:
        return fingerprint(self.digests[offset] for offset in sorted(self.digests))

    def start_afresh(self) -> None:
        self.unsent = set() if self.size == FOLDER else {*range(0, max(self.size, 1), PIECE)}

    def length(self, offset: int) -> int:
        return min(PIECE, self.size - offset)

    def fail(self, step: str, text: str) -> None:
        if not self.fault:
            self.step, self.fault = step, f"cannot {step} {self.source if step == READ else self.target}: {text}"


Part = tuple[File, int]


def temporary(target: str, token: str) -> str:
    mark = hashlib.sha256(f"{token} {target!a}".encode()).hexdigest()[:16]
    return posixpath.join(posixpath.dirname(target), f".condor-hooks-{mark}.partial")


class Copy:
    def __init__(self, items: Sequence[Item], algorithm: str, token: str = "", resume: bool = False) -> None:
        """The token decides the temporary names, so that a copy can resume from what one with its token has left."""
        self.items, self._algorithm = items, algorithm
        self._token, self._resume = token or secrets.token_hex(8), resume
        self._files: dict[str, File] = {}  # by target, since a folder's files may be listed beside it
        self._renaming: set[File] = set()
        self.progress = 0  # grows whenever something is achieved
        self.sent = 0  # bytes

    def advance(self, sessions: Callable[[int], Ends], streams: int) -> None:
        """Go on until each item is done or has failed. After a LinkDown, call this again with new sessions.

        `sessions` is called before each step, and may end the copy by raising.
        """
        self._survey(sessions(0))
        if self._resume:
            self._take_stock(sessions(0))
        while files := [file for file in self._files.values() if not (file.is_done or file.fault)]:
            _spread(self._send, _batches((file, at) for file in files for at in sorted(file.unsent)), sessions, streams)
            parts = ((file, at) for file in files for at in sorted(file.unchecked))
            _spread(self._check, _batches(parts), sessions, streams)
            for file in files:
                if file.expected and not (file.unsent or file.unchecked) and file.checksum != file.expected:
                    file.fail(READ, "it has changed since its checksum was taken")
            whole = [file for file in files if not (file.unsent or file.unchecked or file.fault)]
            _spread(self._finish, [whole[at : at + _BATCH] for at in range(0, len(whole), _BATCH)], sessions, streams)

    def leftovers(self) -> list[str]:
        return [file.temporary for file in self._files.values() if not file.is_done and file.size != FOLDER]

    def _survey(self, ends: Ends) -> None:
        items = [item for item in self.items if item.files is None and not item.fault]
        for item, found in zip(items, ends.source.survey([item.source for item in items])):
            if isinstance(found, Fault):
                item.fault = f"cannot read {item.source}: {found.text}"
            elif any(name.startswith("/") or ".." in name.split("/") for name, *_ in found):
                item.fault = f"cannot read {item.source}: the server lists a name outside it"
            elif item.expected and [size for _, size, *_ in found] != [item.expected[0]]:
                item.fault = f"cannot read {item.source}: it has the wrong size"
            else:
                item.files = [self._file(item, entry) for entry in found]
                self.progress += 1

    def _take_stock(self, ends: Ends) -> None:
        """A piece that seems to be there is only checked, and is sent if that fails."""
        files = [file for file in self._files.values() if file.size > 0]
        for file, found in zip(files, ends.target.survey([file.temporary for file in files])):
            there = 0 if isinstance(found, Fault) else found[0][1]
            file.unchecked = {offset for offset in file.unsent if offset + file.length(offset) <= there}
            file.unsent -= file.unchecked
        self._resume = False

    def _file(self, item: Item, entry: Entry) -> File:
        name, size, mode, _ = entry
        source, target = (posixpath.join(root, name) if name else root for root in (item.source, item.target))
        if size != FOLDER and target.endswith("/"):
            target += posixpath.basename(source)
        expected = item.expected[1] if item.expected else ""
        file = File(source, target, size, mode & 0o777 | 0o400, temporary(target, self._token), expected)
        known = self._files.setdefault(posixpath.normpath(target), file)
        if known is file:
            file.start_afresh()
        elif size != FOLDER and posixpath.normpath(known.source) != posixpath.normpath(source):
            file.fail(WRITE, f"{known.source} goes there too")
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
                self.sent += file.length(offset)
            else:
                file.fail(WRITE, fault.text)

    def _check(self, ends: Ends, parts: list[Part]) -> None:
        parts = [(file, offset) for file, offset in parts if not file.fault]
        digests = [store.digests(pieces, self._algorithm) for store, pieces in zip(ends, _pieces(parts))]
        for (file, offset), original, copied in zip(parts, *digests):
            file.unchecked.discard(offset)
            self.progress += 1
            if isinstance(original, Fault):
                file.fail(READ, original.text)
            elif original == copied:
                file.digests[offset] = original
            else:
                file.unsent.add(offset)
                file.mismatches[offset] += 1
                if file.mismatches[offset] >= _MAX_MISMATCHES:
                    wrong = f"its {self._algorithm} checksum was wrong {_MAX_MISMATCHES} times"
                    file.fail(VERIFY, copied.text if isinstance(copied, Fault) else wrong)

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
                file.fail(WRITE, fault.text)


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
            while not errors:
                ends = sessions(number)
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
