"""Decides where an owner's output may go, and records each file for her before it gets its name.

While a file is replaced, both versions are recorded. So after a crash she owns whichever of them is there.
"""

from __future__ import annotations

import contextlib
import errno
import posixpath
import stat
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence

from condor_hooks.common.disk import FOLDER, PIECE, Problem, Status, each, fingerprint
from condor_hooks.common.errors import StoreError
from condor_hooks.data.areas import denied
from condor_hooks.data.copy import CopyFile
from condor_hooks.data.owners import StoredFile
from condor_hooks.data.permissions import Permissions
from condor_hooks.data.storage.base import Storage
from condor_hooks.protocol.messages import OutputFile

_renaming: set[str] = set()  # the places at which a thread of this process, for any site, is naming a file
_renamed = threading.Condition()


class OutputGuard:
    def __init__(self, permissions: Permissions, algorithm: str) -> None:
        self._permissions, self._algorithm = permissions, algorithm

    def targets(self, asked: Sequence[str], files: Sequence[OutputFile]) -> list[str | Problem]:
        """The real path for each file or empty folder, or why it may not be written."""
        permissions = self._permissions
        found = each(self._target, [(path, not file.checksum) for path, file in zip(asked, files)])
        plain = {real: file.checksum for real, file in zip(found, files) if isinstance(real, str) and file.checksum}
        existing, own = self._existing(permissions, plain)
        return [self._refusal(real, existing, own, plain) or real if real in plain else real for real in found]

    def commit(self, storage: Storage, files: Sequence[CopyFile]) -> list[Problem | None]:
        """Name whole files. All is checked again, since the copy may have taken long."""
        with alone_at({self._permissions.place(file.target) for file in files}):
            paths = [path for file in files for path in (file.temporary, file.target)]
            permissions = self._permissions.afresh(storage, paths)
            written = dict(zip(files, each(_written, [(permissions, file) for file in files])))
            problems = {file: found for file, found in written.items() if isinstance(found, Problem)}
            checksums = {file.target: file.checksum for file in files if file not in problems}
            existing, own = self._existing(permissions, checksums)
            for file in files:
                if file not in problems and (refusal := self._refusal(file.target, existing, own, checksums)):
                    problems[file] = refusal
            allowed = [file for file in files if file not in problems]
            places = {file: permissions.place(file.target) for file in allowed}
            # Where a file is missing, what is recorded is out of date. In a shared folder it may be another's.
            old = {
                file: [own[file.target]] if file.target in own else permissions.records.find(places[file])[-2:]
                for file in allowed
                if file.target in existing
            }
            new = {
                file: StoredFile(permissions.owner.user, file.size, written[file].changed, self._algorithm, digest)
                for file in allowed
                for digest in [file.digests[0]]
            }
            permissions.records.replace({places[file]: [*old.get(file, ()), new[file]] for file in allowed})
            # A new file replaces nothing, not even what someone has put there by other means just now.
            renames = [(file.temporary, file.target, file.size, file.mode, file in old) for file in allowed]
            problems |= {file: found for file, found in zip(allowed, storage.each(storage.commit, renames)) if found}
            settled = {places[file]: old.get(file, []) for file in allowed if file in problems}
            settled |= {places[file]: [new[file]] for file in old if file not in problems}
            with contextlib.suppress(StoreError):  # a version too many fits no file
                permissions.records.replace(settled)
        return [problems.get(file) for file in files]

    def _target(self, asked: str, is_folder: bool) -> str:
        """A link in the place of a file is not followed, just as a rename would not."""
        permissions, (parent, name) = self._permissions, posixpath.split(asked)
        resolve = permissions.resolver.resolve
        real = resolve(asked) if is_folder else posixpath.join(resolve(parent), name)
        permissions.check_writable(asked, real, is_folder)
        status = permissions.resolver.status(real)
        if is_folder and status and not stat.S_ISDIR(status.mode):
            raise OSError(errno.EEXIST, "it is not a folder")
        return real

    def _existing(
        self, permissions: Permissions, paths: Collection[str]
    ) -> tuple[dict[str, Status], dict[str, StoredFile]]:
        existing = {path: status for path in paths if (status := permissions.resolver.status(path))}
        return existing, permissions.own_versions(existing)

    def _refusal(
        self, real: str, existing: Mapping[str, Status], own: Collection[str], checksums: Mapping[str, str]
    ) -> Problem | None:
        permissions = self._permissions
        if real not in existing or real in own:
            return None
        if not stat.S_ISREG(existing[real].mode):
            return Problem(errno.EEXIST, "it exists, and is not a plain file")
        if permissions.area(real).shared:
            return None
        if permissions.owner.began_unrecorded and self._is_unrecorded_copy(real, existing[real], checksums[real]):
            return None
        error = denied(f"it exists, and was not stored for {permissions.owner.user or 'the owner of this job'}")
        return Problem(errno.EACCES, error.strerror or "")

    def _is_unrecorded_copy(self, real: str, status: Status, checksum: str) -> bool:
        """Whether version 0.1.0 has stored this very output, in a transfer that an upgrade has cut short."""
        storage = self._permissions.storage
        if self._permissions.records.find(self._permissions.place(real)):
            return False
        offsets = range(0, max(status.size, 1), PIECE)
        pieces = [(real, offset, min(PIECE, status.size - offset), self._algorithm) for offset in offsets]
        return fingerprint(map(str, storage.each(storage.checksum, pieces))) == checksum


def _written(permissions: Permissions, file: CopyFile) -> Status:
    assert file.size != FOLDER
    permissions.resolver.status(file.target)
    status = permissions.resolver.status(file.temporary)
    if status is None or not stat.S_ISREG(status.mode):
        raise OSError(errno.ENOENT, "its temporary file has been removed")
    return status


@contextlib.contextmanager
def alone_at(places: set[str]) -> Iterator[None]:
    """Only a transfer to one of the same names waits for this."""
    with _renamed:
        _renamed.wait_for(lambda: _renaming.isdisjoint(places))
        _renaming.update(places)
    try:
        yield
    finally:
        with _renamed:
            _renaming.difference_update(places)
            _renamed.notify_all()
