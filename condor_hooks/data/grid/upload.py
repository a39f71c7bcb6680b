"""Stores output on a grid server. Each file goes in one stream, aside, and gets its name once its adler32 agrees."""

from __future__ import annotations

import contextlib
import errno
import posixpath
import stat
from collections.abc import Callable, Iterator, Sequence

from condor_hooks.common import disk
from condor_hooks.common.disk import PIECE, Problem, Status
from condor_hooks.common.errors import StoreError
from condor_hooks.data.copy import Pace, temporary, whole_adler32
from condor_hooks.data.grid.access import GridAccess
from condor_hooks.data.outputs import alone_at
from condor_hooks.data.owners import StoredFile
from condor_hooks.data.records import PartialFiles
from condor_hooks.data.storage.base import Storage
from condor_hooks.data.turns import SourceDamaged
from condor_hooks.protocol.messages import OutputFile

_MAX_MISMATCHES = 3
Connect = Callable[[], contextlib.AbstractContextManager[GridAccess]]


class Upload:
    """Its methods raise OSError for a problem with the target.

    A credential that may only create files can remove none. So no file is sent again that has arrived whole.
    """

    def __init__(self, connect: Connect, hpc: Storage, folder: str, algorithm: str, pace: Pace) -> None:
        """Each step takes a session from `connect`, since a file may take longer than a token lasts."""
        self._connect, self._hpc, self._folder, self._algorithm, self._pace = connect, hpc, folder, algorithm, pace
        self._folders: set[str] = set()
        self._stored: set[OutputFile] = set()  # by an earlier turn

    def check(self, target: str, file: OutputFile) -> None:
        """What can be refused before anything is stored."""
        with self._connect() as access:
            access.areas.check_writable(target, target, is_folder=not file.checksum)
            status = access.storage.find(target)
            if status and file.checksum:
                if self._is_stored(access, target, status, file):
                    self._stored.add(file)
                else:
                    access.versions_to_replace(target, status)
            elif status and not stat.S_ISDIR(status.mode):
                raise OSError(errno.EEXIST, "it is not a folder")

    def take_up(self, earlier: PartialFiles, files: Sequence[tuple[str, OutputFile]]) -> None:
        """Give the files that an interrupted turn has left their names if they are whole, and remove the others."""
        left = {*earlier.paths}
        for target, file in files:
            aside = temporary(target, earlier.token or "")
            if aside in left and file.checksum and file not in self._stored:
                with self._connect() as access:
                    status = access.storage.find(aside)
                    is_promising = status and status.size == file.size and not access.storage.find(target)
                if is_promising and self._name_if_whole(aside, target, file.size, self._source_checksum(file), False):
                    self._stored.add(file)
        with self._connect() as access:
            access.storage.remove(earlier.paths)

    def store(self, target: str, aside: str, file: OutputFile) -> None:
        folder = posixpath.dirname(target) if file.checksum else target
        if folder not in self._folders:
            with self._connect() as access:
                access.storage.make_folder(folder)
            self._folders.add(folder)
        if file in self._stored or not file.checksum:
            return
        checksum = self._source_checksum(file)
        for _ in range(_MAX_MISMATCHES):
            chunks = self._read(file)
            with self._connect() as access:
                is_spread = access.storage.put(aside, file.size, chunks)
            for _ in chunks:  # to end the other session's exchange
                pass
            if self._name_if_whole(aside, target, file.size, checksum, is_spread):
                return
            with self._connect() as access:
                access.storage.delete(aside)
        raise OSError(errno.EIO, f"its adler32 checksum was wrong {_MAX_MISMATCHES} times")

    def _is_stored(self, access: GridAccess, target: str, status: Status, file: OutputFile) -> bool:
        """Whether the owner has this very content there. Different small files often have one adler32."""
        if not (stat.S_ISREG(status.mode) and status.size == file.size):
            return False
        with contextlib.suppress(PermissionError):
            own = access.own_versions(target, status, None)
            if own and own[0].digest == self._source_checksum(file):
                there = disk.digest("sha256", access.storage.read_range(target, 0, file.size))
                return there == disk.digest("sha256", self._read(file))
        return False

    def _name_if_whole(self, aside: str, target: str, size: int, checksum: str, is_spread: bool) -> bool:
        with self._connect() as access:
            if access.storage.whole_checksum(aside, size) != checksum:
                return False
            _commit(access, aside, target, StoredFile(access.areas.owner.user, size, 0, "adler32", checksum), is_spread)
        return True

    def _read(self, file: OutputFile) -> Iterator[bytes]:
        return self._pace(self._hpc.read_pieces([(f"{self._folder}/{file.name}", 0, file.size)]))

    def _source_checksum(self, file: OutputFile) -> str:
        """Its adler32, provided that it is still what the node has written."""
        source = f"{self._folder}/{file.name}"
        pieces = [(source, offset, min(PIECE, file.size - offset)) for offset in range(0, max(file.size, 1), PIECE)]
        digests = {name: self._digests(pieces, name) for name in {self._algorithm, "adler32"}}
        if disk.fingerprint(digests[self._algorithm]) != file.checksum:
            raise SourceDamaged(f"cannot read {source}: it has changed since its checksum was taken")
        return whole_adler32(digests["adler32"], file.size)

    def _digests(self, pieces: Sequence[disk.Piece], algorithm: str) -> list[str]:
        """A few pieces at a time, so that the session is not silent for long."""
        found = []
        for start in range(0, len(pieces), 16):
            for digest in self._hpc.each(self._hpc.checksum, [(*p, algorithm) for p in pieces[start : start + 16]]):
                if isinstance(digest, Problem):
                    raise SourceDamaged(f"cannot read {pieces[0][0]}: {digest.text}")
                found.append(digest)
        return found


def _commit(access: GridAccess, aside: str, target: str, written: StoredFile, is_spread: bool) -> None:
    """While a file is replaced, both versions are recorded."""
    storage, place = access.storage, access.areas.place(target)
    with alone_at({place}):
        existing = storage.find(target)
        old = access.versions_to_replace(target, existing) if existing else []
        access.records.replace({place: [*old, written._replace(changed=storage.stat(aside).changed)]})
        try:
            if existing and is_spread:  # The old file may lie on another server, which a rename would not touch.
                storage.delete(target)
            storage.commit(aside, target, written.size, 0, replace=bool(existing))
            written = written._replace(changed=storage.stat(target).changed)  # A rename may count as a change.
        except OSError:
            access.records.replace({place: old})
            raise
        with contextlib.suppress(StoreError):  # a version too many fits no file
            access.records.replace({place: [written]})
