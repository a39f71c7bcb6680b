"""What one job may do on a grid server.

With its own credential, the server decides, except that the job replaces no file that was stored for another owner.
With the site's, the rules for owners apply. Since such a server shows no modes, a file is everybody's to read if the
server gives it without any credential.
"""

from __future__ import annotations

import contextlib
import errno
import posixpath
import stat
import sys
from collections.abc import Callable

from condor_hooks.common.disk import MAX_DEPTH, Status, is_temporary
from condor_hooks.data.areas import Areas, denied
from condor_hooks.data.grid.base import GridStorage
from condor_hooks.data.inputs import InputFile, named
from condor_hooks.data.owners import OwnerRecords, StoredFile

_MAX_FILES = 100_000
Anonymous = Callable[[], contextlib.AbstractContextManager[GridStorage]]


class GridAccess:
    """Its methods raise OSError for what is not allowed or cannot be seen."""

    def __init__(
        self, storage: GridStorage, areas: Areas, records: OwnerRecords, is_own: bool, anonymous: Anonymous | None
    ) -> None:
        """`is_own` says that the session has the job's credential. `anonymous` is None if it has none at all."""
        self.storage, self.areas, self.records = storage, areas, records
        self._is_own, self._anonymous = is_own, anonymous
        self.may_replace = True

    def examine(self, path: str, with_checksum: bool) -> tuple[Status, str | None]:
        """A job learns the size or the checksum of a file by the site's credential only if it may read the file."""
        self.areas.confine(path, path)
        status = self.storage.stat(path)
        is_file = stat.S_ISREG(status.mode)
        if is_file and not self._is_own:
            return status, self._check_readable(path, status)
        return status, self.storage.adler32(path, status.size) if is_file and with_checksum else None

    def survey(self, path: str, takes_folders: bool) -> dict[InputFile, str | None]:
        """The input and then all in it, each file with the server's checksum, provided that the job may read all."""
        found: dict[InputFile, str | None] = {}
        waiting = [""]
        for name in waiting:
            inner = posixpath.join(path, name) if name else path
            try:
                self.areas.confine(path, inner)
                status = self.storage.stat(inner)
                if stat.S_ISREG(status.mode):
                    found[InputFile(name, inner, status)] = self._check_readable(inner, status)
                elif takes_folders:
                    found[InputFile(name, inner, status)] = None
                    waiting += [posixpath.join(name, entry) for entry in self._entries(inner, name.count("/"))]
                else:
                    raise OSError(errno.EISDIR, "it is a folder")
            except OSError as error:
                # The site's credential must not show the name of a file that the job may not read.
                raise named(name if self._is_own or error.errno != errno.EACCES else "", error) from None
            if len(waiting) > _MAX_FILES:
                raise OSError(errno.EINVAL, f"it has more than {_MAX_FILES} files")
        return found

    def versions_to_replace(self, path: str, status: Status) -> list[StoredFile]:
        """The records of a file that exists, provided that the job may try to replace it."""
        if not stat.S_ISREG(status.mode):
            raise OSError(errno.EEXIST, "it exists, and is not a plain file")
        if not self.may_replace:
            raise OSError(errno.EEXIST, "it exists")
        versions = self.records.find(self.areas.place(path))[-2:]
        # A server may ignore a credential that it does not know, and then trust the bridge's address.
        is_anothers = any(
            it.owner not in self.areas.owner.names and (it.size, it.changed) == status[1:] for it in versions
        )
        if self.areas.area(path).shared or (self._is_own and not is_anothers):
            return versions
        if own := self.own_versions(path, status, None):
            return own
        raise denied(f"it exists, and was not stored for {self._user}")

    def own_versions(self, path: str, status: Status, checksum: str | None) -> list[StoredFile]:
        alike = [
            version
            for version in self.records.find(self.areas.place(path))
            if version.owner in self.areas.owner.names and (version.size, version.changed) == status[1:]
        ]
        checksum = checksum or (self.storage.whole_checksum(path, status.size) if alike else None)
        return [version for version in alike if version.digest == checksum]

    @property
    def _user(self) -> str:
        return self.areas.owner.user or "this job's owner"

    def _entries(self, folder: str, depth: int) -> list[str]:
        names = sorted(name for name in self.storage.list(folder, sys.maxsize) if not is_temporary(name))
        if depth >= MAX_DEPTH or any("/" in name or name in ("", ".", "..") for name in names):
            raise OSError(errno.EINVAL, f"it has more than {MAX_DEPTH} levels, or the server lists a name outside it")
        return names

    def _check_readable(self, path: str, status: Status) -> str | None:
        """Returns the server's checksum."""
        self.storage.try_to_read(path, status.size)
        checksum = self.storage.adler32(path, status.size)
        if self._is_own or self._anonymous is None or self.areas.area(path).shared:
            return checksum
        if not self.own_versions(path, status, checksum):
            try:
                with self._anonymous() as storage:
                    storage.try_to_read(path, status.size)
            except OSError:
                raise denied(f"it was not stored for {self._user}, and not everybody may read it") from None
        return checksum
