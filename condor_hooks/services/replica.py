"""A CVMFS repository's replica: cvmfs_preload fills a cache on the bridge, and what is new there is sent on."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import itertools
import math
import os
import posixpath
import re
import time
from collections.abc import Iterator
from pathlib import Path

from condor_hooks.common.errors import Error
from condor_hooks.services.commands import CopyCommands
from condor_hooks.services.preload import command, published_revision
from condor_hooks.services.records import CopyRecord
from condor_hooks.services.settings import Repository, ServiceSettings

_BATCH = 50000  # objects for each rsync, since a login host kills a process that uses much CPU time
_CLOCK_SLACK = 60  # the cache may lie on a file server
_OBJECT_FOLDERS = "[0-9a-f][0-9a-f]"
_CATALOGUE = b"SQLite format 3\0"
_MISSING = "missing: "


class Replica:
    check_interval = 86400.0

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

    def folder_digest(self, copy: CopyRecord) -> str:
        return self._commands.folder_digest(copy.path, "-maxdepth", "1", "-name", _OBJECT_FOLDERS)

    def lacks_files(self, copy: CopyRecord) -> bool:
        if self._cache_has_lost_files(copy):
            # If the bridge has lost its own, there is nothing to compare with, and only the folders' times tell.
            return self._knobs.cvmfs_cache_mounted or self.folder_digest(copy) != copy.folders
        if self._knobs.cvmfs_cache_mounted:
            return False
        options = ["--dry-run", f"--out-format={_MISSING}%n"]
        said = self._rsync_objects(self._objects(0, until=copy.sent), options)
        return any(re.search(rf"(?m)^{_MISSING}.*[^/\n]$", text) for text in said)

    def update(self, copy: CopyRecord | None) -> CopyRecord:
        seen = time.time()
        if copy is not None and copy.damaged and not self._knobs.cvmfs_cache_mounted:
            with self._locked():
                if not self._cache_has_lost_files(copy):  # Then the repair needs no server.
                    self._send(0)
                    return copy._replace(damaged=None, checked=seen)
        try:
            revision = str(published_revision(self._repository))
        except Error as error:
            raise Error(f"{error}; check CVMFS_REPOSITORIES") from None
        dirtab = self._dirtab()
        source = hashlib.sha256(bytes(self._cache) + b"\0" + (dirtab.read_bytes() if dirtab else b"")).hexdigest()
        base = copy if copy is not None and copy.source == source and not copy.damaged else None
        if base is not None and base.version == revision and base.objects is not None:
            return base._replace(current=seen)
        with self._locked() as lock:
            if copy is not None and self._cache_has_lost_files(copy):
                self._forget_catalogues()
                base = None
            self._preload(dirtab, lock)
            new = CopyRecord(self._path, revision, source, seen, time.time(), checked=base.checked if base else seen)
            if not self._knobs.cvmfs_cache_mounted:
                self._send(base.sent - _CLOCK_SLACK if base else 0)
            if not self._commands.exists(self.marker_path(new)):
                raise Error(
                    f"the login host does not see {self.marker_path(new)}: check CVMFS_CACHE and CVMFS_CACHE_MOUNTED"
                )
            return new._replace(objects=self._count())

    def _cache_has_lost_files(self, copy: CopyRecord) -> bool:
        """Objects are only ever added."""
        if not (self._knobs.cvmfs_cache_mounted or (self._cache / self._breadcrumb).exists()):
            return True
        if copy.objects is None:  # Version 0.1.0 has not counted them.
            return bool(copy.damaged) and self._knobs.cvmfs_cache_mounted
        return self._count() < copy.objects

    def _count(self) -> int:
        """A mount may show files that are gone. A name with a dot is that of a temporary file."""
        if self._knobs.cvmfs_cache_mounted:
            tests = [
                "-path",
                f"*/{self.name}/{_OBJECT_FOLDERS}/*",
                "-type",
                "f",
                "!",
                "-name",
                "*.*",
                "-printf",
                r"\001",
            ]
            with contextlib.suppress(Error):  # The folder is gone, or the site's key may not run find.
                return self._commands.on_login_host("find", self._path, *tests).count("\x01")
        return sum("." not in name for folder in self._cache.glob(_OBJECT_FOLDERS) for name in os.listdir(folder))

    def _forget_catalogues(self) -> None:
        """cvmfs_preload takes a catalogue in its cache for proof that it has all of that catalogue's objects."""
        with contextlib.suppress(FileNotFoundError):
            if root := re.match(r"([0-9a-f]{2})([0-9a-f]+)", (self._cache / self._breadcrumb).read_text("latin-1")):
                Path(self._cache, *root.groups()).unlink()
        for path in self._cache.glob(f"{_OBJECT_FOLDERS}/*"):
            with contextlib.suppress(FileNotFoundError), path.open("rb", buffering=0) as file:
                if file.read(len(_CATALOGUE)) == _CATALOGUE:
                    path.unlink()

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
            # A purge takes empty folders too, and cvmfs_preload makes them only if the last one is missing.
            for name in ("txn", *(f"{number:02x}" for number in range(256))):
                (self._cache / name).mkdir(0o770, parents=True, exist_ok=True)
        except OSError as error:
            raise Error(f"cannot make {self._cache}: {error.strerror}; check CVMFS_CACHE") from None
        options = ["-r", str(self._cache), *(["-d", str(dirtab)] if dirtab else [])]
        try:
            self._commands.on_bridge([*command(self._knobs.cvmfs_preload, self._repository), *options], b"", [lock])
        except Error as error:
            raise Error(f"CVMFS_PRELOAD: {error}") from None

    def _send(self, since: float) -> None:
        """The breadcrumb goes last, and switches revisions."""
        self._commands.on_login_host("mkdir", "-p", self._path)
        for _ in self._rsync_objects(self._objects(since), []):
            pass
        self._commands.rsync(["--dirs", "--checksum"], f"{self._cache}/", f"{self._path}/")

    def _rsync_objects(self, objects: Iterator[bytes], options: list[str]) -> Iterator[str]:
        """What rsync says of each batch. Objects are named for their content and never change."""
        options = ["--files-from=-", "--from0", "--ignore-existing", *options]
        while batch := b"\0".join(itertools.islice(objects, _BATCH)):
            yield self._commands.rsync(options, f"{self._cache}/", f"{self._path}/", stdin=batch)

    def _objects(self, since: float, until: float = math.inf) -> Iterator[bytes]:
        for folder in sorted(self._cache.glob(_OBJECT_FOLDERS)):
            if folder.stat().st_ctime >= since:
                for entry in os.scandir(folder):
                    if since <= entry.stat().st_ctime <= until:
                        yield os.fsencode(f"{folder.name}/{entry.name}")
