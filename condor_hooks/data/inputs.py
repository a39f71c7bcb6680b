"""Lists an input's files, provided that its owner may read them all. The copy and the cache use only this list."""

from __future__ import annotations

import errno
import os
import posixpath
import stat
import sys
from collections.abc import Sequence
from typing import NamedTuple

from condor_hooks.common.disk import FOLDER, MAX_DEPTH, Problem, Status, is_temporary
from condor_hooks.data.areas import denied
from condor_hooks.data.permissions import Permissions
from condor_hooks.data.resolver import Resolver, is_within
from condor_hooks.data.storage.base import Storage

_MAX_FILES = 1_000_000  # Links within a folder can multiply its files without end.


class InputFile(NamedTuple):
    """A file or folder of an input."""

    name: str  # relative to the input, and empty for the input itself
    path: str  # without links
    status: Status

    @property
    def size(self) -> int:
        return FOLDER if stat.S_ISDIR(self.status.mode) else self.status.size


def survey(permissions: Permissions, asked: str) -> list[InputFile]:
    """The input comes first. Raises OSError."""
    files: list[InputFile] = []
    closed: dict[str, str] = {}  # for each name that only an owner may know of, the folder that hides it
    try:
        _walk(permissions, asked, files, closed)
        private = [file for file in files if file.size != FOLDER and _is_private(permissions, file, closed)]
        own = permissions.own_versions({file.path: file.status for file in private})
        for file in private:
            if file.path not in own:
                user = permissions.owner.user or "this job's owner"
                raise named(file.name, denied(f"it was not stored for {user}, and not everybody may read it"))
        # Folders have no owners. A closed one is hers to read if it has files, which are then all her own.
        if {*closed.values()} - {closed.get(file.name) for file in private}:
            raise denied("")
    except OSError:
        if closed:  # One answer for all cases tells nothing of what the folder holds.
            folder, user = next(iter(closed.values())), permissions.owner.user or "this job's owner"
            raise denied(f"the folder {folder} is closed to others, and this was not stored for {user}") from None
        raise
    return files


def is_unchanged(storage: Storage, files: Sequence[InputFile]) -> bool:
    """Whether these are still the files that were surveyed, and still have no link in their paths."""
    resolver, plain = Resolver(storage), [file for file in files if file.size != FOLDER]
    resolver.prefetch(file.path for file in plain)
    try:
        return all(resolver.status(file.path) == file.status for file in plain)
    except OSError:
        return False


def _walk(permissions: Permissions, asked: str, files: list[InputFile], closed: dict[str, str]) -> None:
    """One level at a time, so that a server which takes batches is asked twice for each."""
    storage, level = permissions.storage, {"": asked}
    for _ in range(MAX_DEPTH + 1):
        permissions.resolver.prefetch(level.values())
        found = [_examine(permissions, asked, name, path, closed) for name, path in level.items()]
        files += found
        folders, level = [file for file in found if file.size == FOLDER], {}
        if not folders:
            return
        for folder, names in zip(folders, storage.each(storage.list, [(f.path, sys.maxsize) for f in folders])):
            if isinstance(names, Problem):
                raise named(folder.name, OSError(*names))
            for name in sorted(name for name in names if not is_temporary(name)):
                if "/" in name or name in ("", ".", ".."):
                    raise OSError(errno.EINVAL, "the server lists a name outside it")
                level[posixpath.join(folder.name, name)] = posixpath.join(folder.path, name)
            if len(files) + len(level) > _MAX_FILES:
                raise OSError(errno.EINVAL, f"it has more than {_MAX_FILES} files")
    raise OSError(errno.EINVAL, f"it has more than {MAX_DEPTH} levels of folders")


def _examine(permissions: Permissions, asked: str, name: str, path: str, closed: dict[str, str]) -> InputFile:
    try:
        real = permissions.resolver.resolve(path)
        if hidden_by := name and closed.get(posixpath.dirname(name)):
            closed[name] = hidden_by
        permissions.confine(asked, real)
        is_shared = permissions.area(real).shared
        if not is_shared and (hidden_by := permissions.closed_folder(real)):
            closed.setdefault(name, hidden_by)
        status = permissions.resolver.status(real)
        if status is None:
            raise OSError(errno.ENOENT, os.strerror(errno.ENOENT))
        if stat.S_ISDIR(status.mode):
            if name and is_within(posixpath.dirname(path), real):
                raise OSError(errno.ELOOP, "it is a link to a folder that it lies in")
            if ~status.mode & (stat.S_IROTH | stat.S_IXOTH) and not (is_shared or permissions.is_prefix(real)):
                closed.setdefault(name, real)
        elif not stat.S_ISREG(status.mode):
            raise OSError(errno.EINVAL, "neither a plain file nor a folder")
    except OSError as error:
        raise named(name, error) from None
    return InputFile(name, real, status)


def _is_private(permissions: Permissions, file: InputFile, closed: dict[str, str]) -> bool:
    return (file.name in closed or not file.status.mode & stat.S_IROTH) and not permissions.area(file.path).shared


def named(name: str, error: OSError) -> OSError:
    return OSError(error.errno, ": ".join(filter(None, (name, error.strerror))))
