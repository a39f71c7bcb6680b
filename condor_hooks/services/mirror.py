"""A file or folder of the bridge, on the shared filesystem: each version whole, and a link to the newest."""

from __future__ import annotations

import errno
import hashlib
import os
import posixpath
import re
import secrets
import stat
import time
from collections.abc import Iterator

from condor_hooks.common.errors import Error
from condor_hooks.services.commands import CopyCommands
from condor_hooks.services.records import CopyRecord
from condor_hooks.services.scheduler import SourceChanging
from condor_hooks.services.settings import Mirrored

_VERSION = re.compile(r"^\d{8}T\d{6}Z-[0-9a-f]{4}$", re.MULTILINE)
_DIFFERS = "differs: "
# Versions share their unchanged files, so no job should write to one.
_OPTIONS = ("--recursive", "--links", "--perms", "--chmod=Du+rwx,Fa-w", "--checksum", "--delete")


def survey(source: str) -> tuple[str, float]:
    """A digest that changes whenever the source does, and the time of its last change."""
    digest, changed, entries = hashlib.sha256(), 0.0, 0
    try:
        for path, status in _walk(os.path.realpath(source)):
            digest.update(repr((path, status.st_ino, status.st_size, status.st_ctime_ns)).encode())
            changed, entries = max(changed, status.st_ctime), entries + 1
    except OSError as error:
        raise Error(f"cannot read {error.filename}: {error.strerror}") from None
    if entries == 1 and os.path.isdir(source):  # a mount that has died looks like this
        raise Error(f"{source} is empty")
    return digest.hexdigest(), changed


def _walk(path: str) -> Iterator[tuple[str, os.stat_result]]:
    status = os.lstat(path)
    if stat.S_ISREG(status.st_mode) and not os.access(path, os.R_OK, effective_ids=True):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES), path)
    yield path, status
    if os.path.isdir(path) and not os.path.islink(path):
        for name in sorted(os.listdir(path)):
            yield from _walk(os.path.join(path, name))


class Mirror:
    check_interval = 3600.0

    def __init__(self, mirrored: Mirrored, folder: str, settle: float, keep: float, commands: CopyCommands) -> None:
        """The source must be unchanged for `settle` seconds. A version stays for `keep` after it was replaced."""
        self.name, self._source = mirrored
        self._settle, self._keep, self._commands = settle, keep, commands
        self._link, self._versions = posixpath.join(folder, self.name), posixpath.join(folder, f".{self.name}")

    def marker_path(self, copy: CopyRecord) -> str:
        return self._link

    def is_in_place(self, copy: CopyRecord) -> bool:
        return copy.path.startswith(f"{self._versions}/")

    def update(self, copy: CopyRecord | None) -> CopyRecord:
        now = time.time()
        copy = copy and self._prune(copy, now)
        source, changed = self._survey()
        if copy is None or copy.source != source:
            if abs(now - changed) < self._settle:
                raise SourceChanging(f"{self._source} has just changed, and is left until it is at rest")
            return self._publish(copy, source, now)
        return self._publish(copy, source, now) if copy.damaged else copy._replace(current=now)

    def folder_digest(self, copy: CopyRecord) -> str:
        return self._commands.folder_digest(copy.path)

    def lacks_files(self, copy: CopyRecord) -> bool:
        try:
            is_comparable = survey(self._source)[0] == copy.source
        except Error:
            is_comparable = False
        if not is_comparable:  # Nothing but a purge changes a version's folders.
            return bool(copy.folders) and self.folder_digest(copy) not in ("", copy.folders)
        if not os.path.isdir(self._source):  # then the scheduler has seen its one file
            return False
        options = ["--recursive", "--links", "--ignore-existing", "--dry-run", f"--out-format={_DIFFERS}%n"]
        return _DIFFERS in self._commands.rsync(options, f"{os.path.realpath(self._source)}/", f"{copy.path}/")

    def _prune(self, copy: CopyRecord, now: float) -> CopyRecord:
        retired = copy.retired or {}
        expired = [version for version, since in retired.items() if now - since > self._keep]
        if expired:
            self._commands.on_login_host("rm", "-rf", "--", *(f"{self._versions}/{version}" for version in expired))
        return copy._replace(retired={version: since for version, since in retired.items() if version not in expired})

    def _survey(self) -> tuple[str, float]:
        try:
            return survey(self._source)
        except Error as error:
            raise Error(f"{error}; check MIRRORS") from None

    def _publish(self, copy: CopyRecord | None, source: str, now: float) -> CopyRecord:
        commands, incoming = self._commands, f"{self._versions}/incoming"
        real = os.path.realpath(self._source)
        inside = "" if os.path.isdir(real) else f"/{os.path.basename(real)}"
        paths = (real if inside else f"{real}/", f"{incoming}/")
        commands.on_login_host("mkdir", "-p", incoming)
        shared = [f"--link-dest=../{copy.version}"] if copy else []
        commands.rsync([*_OPTIONS, *shared, "--partial"], *paths)
        differences = commands.rsync([*_OPTIONS, "--dry-run", f"--out-format={_DIFFERS}%n"], *paths)
        if self._survey()[0] != source:
            raise SourceChanging(f"{self._source} changed while it was copied")
        if _DIFFERS in differences:
            raise Error(f"the copy of {self._source} {differences[differences.index(_DIFFERS) :].splitlines()[0]}")

        version = time.strftime("%Y%m%dT%H%M%SZ-", time.gmtime(now)) + secrets.token_hex(2)
        older = _VERSION.findall(commands.on_login_host("ls", "-1a", self._versions))
        commands.on_login_host("mv", "-T", incoming, f"{self._versions}/{version}")
        commands.on_login_host("ln", "-sfT", f".{self.name}/{version}{inside}", f"{self._versions}/next")
        commands.on_login_host("mv", "-fT", f"{self._versions}/next", self._link)
        known = (copy.retired if copy else None) or {}
        retired = {name: known.get(name, time.time()) for name in older}
        return CopyRecord(f"{self._versions}/{version}{inside}", version, source, now, retired=retired, checked=now)
