"""Stores output on a grid server. Each file goes in one stream, aside, and gets its name once its adler32 agrees."""

from __future__ import annotations

import contextlib
import errno
import posixpath
import stat
from collections.abc import Callable, Sequence

from condor_hooks.common import disk
from condor_hooks.common.disk import PIECE, Problem
from condor_hooks.common.errors import StoreError
from condor_hooks.data.copy import Pace, whole_adler32
from condor_hooks.data.grid.access import GridAccess
from condor_hooks.data.outputs import alone_at
from condor_hooks.data.owners import StoredFile
from condor_hooks.data.storage.base import Storage
from condor_hooks.data.turns import SourceDamaged
from condor_hooks.protocol.messages import OutputFile

_MAX_MISMATCHES = 3
Connect = Callable[[], contextlib.AbstractContextManager[GridAccess]]


class Upload:
    """Its methods raise OSError for a problem with the target."""

    def __init__(self, connect: Connect, hpc: Storage, algorithm: str, pace: Pace) -> None:
        """Each step takes a session from `connect`, since a file may take longer than a token lasts."""
        self._connect, self._hpc, self._algorithm, self._pace = connect, hpc, algorithm, pace
        self._folders: set[str] = set()

    def check(self, target: str, file: OutputFile) -> None:
        """What can be refused before anything is stored."""
        with self._connect() as access:
            access.areas.check_writable(target, target, is_folder=not file.checksum)
            status = access.storage.find(target)
            if status and file.checksum:
                access.versions_to_replace(target, status)
            elif status and not stat.S_ISDIR(status.mode):
                raise OSError(errno.EEXIST, "it is not a folder")

    def store(self, source: str, target: str, temporary: str, file: OutputFile) -> None:
        folder = posixpath.dirname(target) if file.checksum else target
        if folder not in self._folders:
            with self._connect() as access:
                access.storage.make_folder(folder)
            self._folders.add(folder)
        if not file.checksum:
            return
        checksum = self._source_checksum(source, file)
        for _ in range(_MAX_MISMATCHES):
            chunks = self._pace(self._hpc.read_pieces([(source, 0, file.size)]))
            with self._connect() as access:
                is_spread = access.storage.put(temporary, file.size, chunks)
            for _ in chunks:  # to end the other session's exchange
                pass
            with self._connect() as access:
                if access.storage.whole_checksum(temporary, file.size) == checksum:
                    written = StoredFile(access.areas.owner.user, file.size, 0, "adler32", checksum)
                    _commit(access, temporary, target, written, is_spread)
                    return
                access.storage.delete(temporary)
        raise OSError(errno.EIO, f"its adler32 checksum was wrong {_MAX_MISMATCHES} times")

    def _source_checksum(self, source: str, file: OutputFile) -> str:
        """Its adler32, provided that it is still what the node has written."""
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


def _commit(access: GridAccess, temporary: str, target: str, written: StoredFile, is_spread: bool) -> None:
    """While a file is replaced, both versions are recorded."""
    storage, place = access.storage, access.areas.place(target)
    with alone_at({place}):
        existing = storage.find(target)
        old = access.versions_to_replace(target, existing) if existing else []
        # A credential that may only create could otherwise never repeat a transfer whose answer was lost.
        if existing and existing.size == written.size and written._replace(changed=existing.changed) in old:
            storage.remove([temporary])
            return
        access.records.replace({place: [*old, written._replace(changed=storage.stat(temporary).changed)]})
        try:
            if existing and is_spread:  # The old file may lie on another server, which a rename would not touch.
                storage.delete(target)
            storage.commit(temporary, target, written.size, 0, replace=bool(existing))
            written = written._replace(changed=storage.stat(target).changed)  # A rename may count as a change.
        except OSError:
            access.records.replace({place: old})
            raise
        with contextlib.suppress(StoreError):  # a version too many fits no file
            access.records.replace({place: [written]})
