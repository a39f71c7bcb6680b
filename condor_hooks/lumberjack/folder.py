"""Moves a batch between the access point and its folder, on the shared filesystem or in a person's hands."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator

from condor_hooks.common import codec
from condor_hooks.common.errors import Error
from condor_hooks.common.files import PARTIAL
from condor_hooks.data.storage.base import Storage
from condor_hooks.lumberjack.calls import Batch
from condor_hooks.lumberjack.client import AccessPoint, Declined
from condor_hooks.protocol import batch as layout
from condor_hooks.protocol.messages import Blob

Sessions = Callable[[int], contextlib.AbstractContextManager[Storage]]  # for a file of so many bytes
_MAX_LISTING, _MAX_ENDED = 1_000_000, 16 << 20
_TRIES = 5
_BUNDLES_AT_ONCE, _BYTES_AT_ONCE = 200, 1 << 30  # The access point's disk holds these for a while.


class BatchFolder:
    """Its methods raise Error or OSError, and can be repeated."""

    def __init__(self, name: str, home: AccessPoint, sessions: Sessions) -> None:
        self._name, self._home, self._sessions, self._path = name, home, sessions, layout.folder(name)
        self._wanted: set[str] | None = None  # as last written
        self._blobs: list[Blob | None] = []  # of the parts so far
        self._failures = collections.Counter[int]()

    def has(self, name: str) -> bool:
        with self._sessions(0) as directory, contextlib.suppress(FileNotFoundError):
            directory.stat(f"{self._path}/{name}")
            return True
        return False

    def last_results(self) -> set[str] | None:
        """The jobs that have had a result, if the allocation has ended."""
        path = f"{self._path}/{layout.ENDED}"
        with self._sessions(0) as directory, contextlib.suppress(FileNotFoundError):
            listed = b"".join(directory.read_range(path, 0, min(directory.stat(path).size, _MAX_ENDED)))
            return {*listed.decode(errors="replace").split()}
        return None

    def send(self, batch: Batch) -> Batch:
        """Write the batch unless it is there, and which of its jobs are still wanted."""
        is_there = self.has(layout.INDEX)
        if not is_there:
            with self._sessions(0) as directory:
                directory.make_folder(self._path)
            self._wanted = None
            for part in range(len(self._blobs), batch.parts if batch.paused else 0):
                batch = self._send_part(batch, part)
        if {*batch.paused} != self._wanted:
            self._write_record(layout.WANTED, layout.Wanted(batch.paused))
            self._wanted = {*batch.paused}
        if not is_there:
            self._write_record(layout.INDEX, layout.Index(self._blobs))
            self._blobs = []  # A purge would take the parts too.
        return batch

    def _send_part(self, batch: Batch, part: int) -> Batch:
        """One that fails again and again is left out, so that the other owners' jobs can run."""
        blob = None
        while blob is None and self._failures[part] < _TRIES:
            try:
                batch, blob = self._home.pack(self._name, part, functools.partial(self._write, layout.part_name(part)))
            except Declined:
                self._failures[part] += 1
                raise
        self._blobs.append(blob)
        return batch

    def fetch(self, batch: Batch) -> tuple[Batch, dict[int, Error]]:
        """Take home the results that are there, and remove them. Also returns why that has failed for some parts."""
        folder, by_part = f"{self._path}/{layout.RESULTS}", collections.defaultdict[int, dict[str, int]](dict)
        with self._sessions(0) as directory, contextlib.suppress(FileNotFoundError):
            for name, size in sorted(directory.list(folder, _MAX_LISTING).items()):
                bundle = layout.parse_bundle_name(name)
                if bundle is not None and bundle.blob.size == size and bundle.part < batch.parts:
                    by_part[bundle.part][name] = size
        failures: dict[int, Error] = {}
        for part, bundles in by_part.items() if batch.paused else ():
            try:
                for sizes in _groups(bundles):
                    batch, damaged = self._home.receive(self._name, part, [*sizes], self._read(folder, sizes))
                    with self._sessions(0) as directory:
                        directory.remove([f"{folder}/{name}" for name in sizes if name not in damaged])
            except Error as error:  # One owner's trouble must not keep the others' results away.
                failures[part] = error
        return batch, failures

    def _read(self, folder: str, sizes: dict[str, int]) -> Iterator[bytes]:
        with self._sessions(sum(sizes.values())) as directory:
            for name, size in sizes.items():
                yield from directory.read_range(f"{folder}/{name}", 0, size)

    def _write_record(self, name: str, record: object) -> None:
        self._write(name, len(data := codec.seal(record)), [data])

    def _write(self, name: str, size: int, chunks: Iterable[bytes]) -> None:
        path = f"{self._path}/{name}"
        with self._sessions(size) as directory:
            directory.remove([path + PARTIAL])
            directory.write_range(path + PARTIAL, 0, chunks)
            directory.commit(path + PARTIAL, path, size, 0o600)


def _groups(sizes: dict[str, int]) -> Iterator[dict[str, int]]:
    group: dict[str, int] = {}
    for name, size in sizes.items():
        if group and (len(group) == _BUNDLES_AT_ONCE or sum(group.values()) + size > _BYTES_AT_ONCE):
            yield group
            group = {}
        group[name] = size
    yield group
