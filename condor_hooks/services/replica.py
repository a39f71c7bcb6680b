"""A CVMFS repository's replica: cvmfs_preload fills a cache on the bridge, and what is new there is sent on."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import itertools
import os
import posixpath
import re
import time
from collections.abc import Iterator
from pathlib import Path

from condor_hooks.common.errors import Error
from condor_hooks.services.commands import CopyCommands
from condor_hooks.services.records import CopyRecord
from condor_hooks.services.settings import Repository, ServiceSettings

_BATCH = 50000  # objects for each rsync, since a login host kills a process that uses much CPU time
_CLOCK_SLACK = 60  # the cache may lie on a file server
_CHECK_INTERVAL = 86400  # a purge removes single objects


def published_revision(repository: Repository) -> int:
    """From the manifest's head, whose lines each start with a letter. cvmfs_preload checks its signature."""
    import requests  # which costs a daemon without replicas a quarter of a second

    url = f"{repository.url}/.cvmfspublished"
    try:
        with requests.get(url, headers={"Cache-Control": "no-cache"}, timeout=30, stream=True) as answer:
            if answer.status_code != 200:
                raise Error(f"{url} answers {answer.status_code} {answer.reason}")
            head = next(answer.iter_content(1 << 16), b"").partition(b"\n--")[0].decode("ascii", "replace")
    except (requests.RequestException, ValueError) as error:
        cause: BaseException = error
        while cause.__context__ is not None:
            cause = cause.__context__
        raise Error(f"cannot read {url}: {cause}") from None
    fields = {line[0]: line[1:] for line in head.splitlines() if line}
    if not re.fullmatch(r"[0-9]{1,18}", fields.get("S", "")) or fields.get("N") != repository.name:
        raise Error(f"{url} is not the manifest of {repository.name}")
    return int(fields["S"])


class Replica:
    def __init__(
        self, repository: Repository, knobs: ServiceSettings, folder: str, locks: Path, commands: CopyCommands
    ) -> None:
        self.name, self._repository, self._knobs, self._commands = repository.name, repository, knobs, commands
        self._cache, self._path = Path(knobs.cvmfs_cache, self.name), posixpath.join(folder, self.name)
        # Sites may share a cache.
        self._lock = locks / f"preload.{hashlib.sha256(bytes(self._cache)).hexdigest()[:8]}.lock"
        self._breadcrumb = f"cvmfschecksum.{self.name}"  # tells a client without a network which revision to mount

    def marker_path(self, copy: CopyRecord) -> str:
        return posixpath.join(copy.path, self._breadcrumb)

    def is_in_place(self, copy: CopyRecord) -> bool:
        return copy.path == self._path

    def update(self, copy: CopyRecord | None) -> CopyRecord:
        seen = time.time()
        try:
            revision = str(published_revision(self._repository))
        except Error as error:
            raise Error(f"{error}; check CVMFS_REPOSITORIES") from None
        dirtab = self._dirtab()
        source = hashlib.sha256(bytes(self._cache) + b"\0" + (dirtab.read_bytes() if dirtab else b"")).hexdigest()
        if copy is not None and copy.source != source:
            copy = None
        if copy is not None and abs(seen - (copy.checked or 0)) > _CHECK_INTERVAL:
            with self._locked():
                if not self._knobs.cvmfs_cache_mounted:
                    self._send_objects(0)
            copy = copy._replace(checked=seen)
        if copy is not None and copy.version == revision:
            return copy._replace(current=seen)
        with self._locked() as lock:
            self._preload(dirtab, lock)
            new = CopyRecord(
                self._path, revision, source, seen, sent=time.time(), checked=copy.checked if copy else seen
            )
            if not self._knobs.cvmfs_cache_mounted:
                self._send(copy.sent - _CLOCK_SLACK if copy else 0)
        if not self._commands.exists(self.marker_path(new)):
            raise Error(
                f"the login host does not see {self.marker_path(new)}: check CVMFS_CACHE and CVMFS_CACHE_MOUNTED"
            )
        return new

    def _dirtab(self) -> Path | None:
        folder = self._knobs.cvmfs_dirtabs
        if folder and not os.path.isdir(folder):  # or all of the repository would be fetched
            raise Error(f"there is no folder {folder}: check CVMFS_DIRTABS")
        return Path(folder, self.name) if folder and Path(folder, self.name).exists() else None

    @contextlib.contextmanager
    def _locked(self) -> Iterator[int]:
        """cvmfs_preload inherits the lock, so a run that outlives its daemon keeps the next one waiting."""
        with open(self._lock, "a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield lock.fileno()

    def _preload(self, dirtab: Path | None, lock: int) -> None:
        try:
            self._cache.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise Error(f"cannot make {self._cache}: {error.strerror}; check CVMFS_CACHE") from None
        options = ["-u", self._repository.url, "-r", str(self._cache), "-m", self.name]
        try:
            self._commands.on_bridge(
                [*self._knobs.cvmfs_preload, *options, *(["-d", str(dirtab)] if dirtab else [])], b"", [lock]
            )
        except Error as error:
            raise Error(f"CVMFS_PRELOAD: {error}") from None

    def _send(self, since: float) -> None:
        """The breadcrumb goes last, and switches revisions."""
        self._send_objects(since)
        self._commands.rsync(["--dirs", "--checksum"], f"{self._cache}/", f"{self._path}/")

    def _send_objects(self, since: float) -> None:
        """Objects are named for their content and never change."""
        commands, paths = self._commands, (f"{self._cache}/", f"{self._path}/")
        commands.on_login_host("mkdir", "-p", self._path)
        objects = self._objects(since)
        while batch := b"\0".join(itertools.islice(objects, _BATCH)):
            commands.rsync(["--files-from=-", "--from0", "--ignore-existing"], *paths, stdin=batch)

    def _objects(self, since: float) -> Iterator[bytes]:
        for folder in sorted(self._cache.glob("[0-9a-f][0-9a-f]")):
            if folder.stat().st_ctime >= since:
                for entry in os.scandir(folder):
                    if entry.stat().st_ctime >= since:
                        yield os.fsencode(f"{folder.name}/{entry.name}")
