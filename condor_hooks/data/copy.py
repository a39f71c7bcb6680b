"""Copies files from one storage to another: in pieces, over several sessions, and again from where a link was lost.

A file is written under a temporary name. Once all of it is there, the source and the target each take
the checksum of every piece, and only if all agree does the file get its name. With a source that has no
such checksums, the caller compares that of the whole file.
"""

from __future__ import annotations

import collections
import errno
import functools
import hashlib
import posixpath
import secrets
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Optional, TypeVar

from condor_hooks.common.disk import FOLDER, PIECE, Entry, Piece, Problem, fingerprint
from condor_hooks.data.storage.base import Storage

T = TypeVar("T")
READ, WRITE, VERIFY = "read", "write", "verify"  # the steps that can fail
_BATCH = 100  # files in one call
_MAX_MISMATCHES = 3


class SessionPair(NamedTuple):
    source: Storage
    target: Storage


@dataclass(eq=False)
class CopyItem:
    """A file or folder that was asked for."""

    source: str
    target: str
    expected: tuple[int, str] | None = None  # the size and checksum of a single file, if they are known
    listed: Sequence[Entry] | None = None  # what the source holds, if the caller has looked already
    files: list[CopyFile] | None = None  # once it has been surveyed
    problem: str = ""

    @property
    def error(self) -> str:
        return self.problem or next((file.problem for file in self.files or () if file.problem), "")

    @property
    def failed_step(self) -> str:
        return next((file.failed_step for file in self.files or () if file.problem), READ)

    @property
    def errno(self) -> int:
        return next((file.errno for file in self.files or () if file.problem), errno.EIO)

    @property
    def is_done(self) -> bool:
        return self.files is not None and all(file.is_done for file in self.files)


@dataclass(eq=False)
class CopyFile:
    """One file or folder of an item. The sets hold the offsets of its pieces."""

    source: str
    target: str
    size: int
    mode: int
    temporary: str
    expected: str = ""
    unsent: set[int] = field(default_factory=set)
    unchecked: set[int] = field(default_factory=set)
    mismatches: collections.Counter[int] = field(default_factory=collections.Counter)
    digests: dict[int, str] = field(default_factory=dict)
    is_done: bool = False
    problem: str = ""
    failed_step: str = ""
    errno: int = 0

    @property
    def piece_digests(self) -> list[str]:
        return [self.digests[offset] for offset in sorted(self.digests)]

    @property
    def checksum(self) -> str:
        return fingerprint(self.piece_digests)

    def start_afresh(self) -> None:
        self.unsent = set() if self.size == FOLDER else {*range(0, max(self.size, 1), PIECE)}

    def length(self, offset: int) -> int:
        return min(PIECE, self.size - offset)

    def fail(self, step: str, text: str, number: int = 0) -> None:
        if not self.problem:
            self.failed_step, self.errno = step, number
            self.problem = f"cannot {step} {self.source if step == READ else self.target}: {text}"


Pace = Callable[[Iterator[bytes]], Iterator[bytes]]  # It passes a copy's chunks on in its own time.
FilePiece = tuple[CopyFile, int]
Commit = Callable[[Storage, Sequence[CopyFile]], Sequence[Optional[Problem]]]


def temporary(target: str, token: str, tag: str = "") -> str:
    mark = hashlib.sha256(f"{token} {target!a}".encode()).hexdigest()[:16]
    return posixpath.join(posixpath.dirname(target), f".condor-hooks-{tag}{mark}.partial")


def whole_adler32(digests: Sequence[str], size: int) -> str:
    """That of a file, from those of its pieces."""
    modulus, low, high = 65521, 1, 0
    for number, digest in enumerate(digests):
        length, (its_high, its_low) = min(PIECE, size - number * PIECE), divmod(int(digest, 16), 1 << 16)
        low, high = (low + its_low - 1) % modulus, (high + its_high + length * (low - 1)) % modulus
    return f"{high << 16 | low:08x}"


def commit_files(target: Storage, files: Sequence[CopyFile]) -> Sequence[Problem | None]:
    return target.each(target.commit, [(file.temporary, file.target, file.size, file.mode) for file in files])


class Copy:
    def __init__(
        self, items: Sequence[CopyItem], algorithm: str, token: str = "", resume: bool = False, tag: str = ""
    ) -> None:
        """The token decides the temporary names, so a copy can resume where another with the same token stopped.

        Those names begin with the tag.
        """
        self.tag = tag
        self.items, self._algorithm = items, algorithm
        self._token, self._resume = token or secrets.token_hex(8), resume
        self._files: dict[str, CopyFile] = {}  # by target, since a folder's files may be listed beside it
        self._renaming: set[CopyFile] = set()
        self.progress = 0  # grows whenever something is achieved
        self.sent = 0  # bytes
        self.pace: Pace = iter

    def advance(self, sessions: Callable[[int], SessionPair], streams: int, commit: Commit = commit_files) -> None:
        """Go on until each item is done or has failed. After a LinkDown, call this again with new sessions.

        `sessions` is called before each step, and may end the copy by raising. `commit` names whole files.
        """
        self.survey(sessions(0).source)
        if self._resume:
            self._find_partial_files(sessions(0).target)
        while files := [file for file in self._files.values() if not (file.is_done or file.problem)]:
            _run_batches(
                self._send, _batches((file, at) for file in files for at in sorted(file.unsent)), sessions, streams
            )
            parts = ((file, at) for file in files for at in sorted(file.unchecked))
            _run_batches(self._check, _batches(parts), sessions, streams)
            for file in files:
                if file.expected and not (file.unsent or file.unchecked) and file.checksum != file.expected:
                    file.fail(READ, "it has changed since its checksum was taken")
            whole = [file for file in files if not (file.unsent or file.unchecked or file.problem)]
            for are_folders in (True, False):
                alike = [file for file in whole if (file.size == FOLDER) == are_folders]
                batches = [alike[at : at + _BATCH] for at in range(0, len(alike), _BATCH)]
                _run_batches(functools.partial(self._commit, commit), batches, sessions, streams)

    def leftovers(self) -> list[str]:
        return [file.temporary for file in self._files.values() if not file.is_done and file.size != FOLDER]

    def survey(self, source: Storage) -> None:
        """Find the items' files, unless that has been done."""
        items = [item for item in self.items if item.files is None and not item.problem]
        walked = iter(source.each(source.walk, [(item.source,) for item in items if item.listed is None]))
        for item in items:
            found = next(walked) if item.listed is None else item.listed
            if isinstance(found, Problem):
                item.problem = f"cannot read {item.source}: {found.text}"
            elif any(name.startswith("/") or ".." in name.split("/") for name, *_ in found):
                item.problem = f"cannot read {item.source}: the server lists a name outside it"
            elif item.expected and [size for _, size, *_ in found] != [item.expected[0]]:
                item.problem = f"cannot read {item.source}: it has the wrong size"
            else:
                item.files = [self._file(item, entry) for entry in found]
                self.progress += 1

    def _find_partial_files(self, target: Storage) -> None:
        """A piece that seems to be there is only checked, and is sent if that fails."""
        files = [file for file in self._files.values() if file.size > 0]
        for file, found in zip(files, target.each(target.walk, [(file.temporary,) for file in files])):
            there = 0 if isinstance(found, Problem) else found[0][1]
            file.unchecked = {offset for offset in file.unsent if offset + file.length(offset) <= there}
            file.unsent -= file.unchecked
        self._resume = False

    def _file(self, item: CopyItem, entry: Entry) -> CopyFile:
        name, size, mode, _ = entry
        source, target = (posixpath.join(root, name) if name else root for root in (item.source, item.target))
        if size != FOLDER and target.endswith("/"):
            target += posixpath.basename(source)
        expected = item.expected[1] if item.expected else ""
        file = CopyFile(source, target, size, mode & 0o777 | 0o400, temporary(target, self._token, self.tag), expected)
        known = self._files.setdefault(posixpath.normpath(target), file)
        if known is file:
            file.start_afresh()
        elif size != FOLDER and posixpath.normpath(known.source) != posixpath.normpath(source):
            file.fail(WRITE, f"{known.source} goes there too")
            return file
        return known

    def _send(self, pair: SessionPair, parts: list[FilePiece]) -> None:
        parts = [(file, offset) for file, offset in parts if not file.problem]
        sources, targets = _pieces(parts)
        problems = pair.target.write_pieces(targets, self.pace(pair.source.read_pieces(sources)))
        for (file, offset), problem in zip(parts, problems):
            if problem is None:
                # The file may have been removed, or its source replaced, since its other pieces were checked.
                file.unchecked.update([offset, *file.digests])
                file.unsent.discard(offset)
                self.progress += 1
                self.sent += file.length(offset)
            else:
                file.fail(WRITE, problem.text, problem.errno)

    def _check(self, pair: SessionPair, parts: list[FilePiece]) -> None:
        parts = [(file, offset) for file, offset in parts if not file.problem]
        digests = [
            storage.each(storage.checksum, [(*piece, self._algorithm) for piece in pieces])
            for storage, pieces in zip(pair, _pieces(parts))
            if storage.has_piece_checksums
        ]
        for (file, offset), original, copied in zip(parts, digests[0], digests[-1]):
            file.unchecked.discard(offset)
            self.progress += 1
            if isinstance(original, Problem):
                file.fail(READ if pair.source.has_piece_checksums else WRITE, original.text)
            elif original == copied:
                file.digests[offset] = original
            else:
                file.unsent.add(offset)
                file.mismatches[offset] += 1
                if file.mismatches[offset] >= _MAX_MISMATCHES:
                    wrong = f"its {self._algorithm} checksum was wrong {_MAX_MISMATCHES} times"
                    file.fail(VERIFY, copied.text if isinstance(copied, Problem) else wrong)

    def _commit(self, commit: Commit, pair: SessionPair, files: list[CopyFile]) -> None:
        """Give whole files their names, or make folders."""
        target = pair.target
        unanswered = self._renaming & {*files}
        self._renaming.update(files)
        if files[0].size == FOLDER:
            problems = target.each(target.make_folder, [(file.target,) for file in files])
        else:
            problems = commit(target, files)
        self._renaming.difference_update(files)
        for file, problem in zip(files, problems):
            if problem is None:
                file.is_done = True
                self.progress += 1
            elif problem.errno == errno.ENOENT and file in unanswered:  # it may have been renamed, or removed
                file.start_afresh()
            else:
                file.fail(WRITE, problem.text, problem.errno)


def _pieces(parts: Sequence[FilePiece]) -> tuple[list[Piece], list[Piece]]:
    """The same pieces at the source, and at the target."""
    return (
        [(file.source, offset, file.length(offset)) for file, offset in parts],
        [(file.temporary, offset, file.length(offset)) for file, offset in parts],
    )


def _batches(parts: Iterable[FilePiece]) -> list[list[FilePiece]]:
    batches: list[list[FilePiece]] = []
    room = 0
    for file, offset in parts:
        if not batches or len(batches[-1]) == _BATCH or file.length(offset) > room:
            batches.append([])
            room = PIECE
        batches[-1].append((file, offset))
        room -= file.length(offset)
    return batches


def _run_batches(
    work: Callable[[SessionPair, T], None], batches: list[T], sessions: Callable[[int], SessionPair], streams: int
) -> None:
    """Work through the batches on up to so many sessions. The first error ends it, and is raised."""
    waiting = collections.deque(batches)
    errors: list[BaseException] = []

    def serve(number: int) -> None:
        try:
            while not errors:
                pair = sessions(number)
                try:
                    batch = waiting.popleft()
                except IndexError:
                    return
                work(pair, batch)
        except BaseException as error:
            errors.append(error)

    threads = [threading.Thread(target=serve, args=[n], daemon=True) for n in range(min(streams, len(batches)))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]
