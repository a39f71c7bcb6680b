"""What one owner may do on a storage host through the site's credential. The rules hold for every protocol.

An owner may create files, and may read and replace those that were stored for her. She may read any other file
only if its mode and its folders' modes let everybody. In a folder that she shares, all files count as hers.
"""

from __future__ import annotations

import errno
import os
import posixpath
import stat
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from condor_hooks.common.disk import PIECE, SECOND, Status, is_temporary
from condor_hooks.data.owners import Owner, OwnerRecords, StoredFile
from condor_hooks.data.prefixes import Prefix
from condor_hooks.data.resolver import Resolver, folders_above, is_within
from condor_hooks.data.storage import urls
from condor_hooks.data.storage.base import Storage


class Area(NamedTuple):
    """The terms that hold for a path. They come from the nearest prefix around it."""

    root: str
    read_only: bool
    shared: bool
    is_foreign: bool = False  # a prefix with a field gives it to another owner


class Permissions:
    """It describes the storage at one moment. Its methods raise OSError for what is not allowed or cannot be seen."""

    def __init__(
        self,
        storage: Storage,
        endpoint: str,
        prefixes: Sequence[Prefix],
        owner: Owner,
        records: OwnerRecords,
        paths: Sequence[str],
    ) -> None:
        """The server is asked about `paths` together with the prefixes, which saves round trips."""
        self.storage, self.owner, self.records, self.resolver = storage, owner, records, Resolver(storage)
        self._endpoint, self._prefixes, self._server = endpoint, prefixes, urls.server(endpoint)
        # Another account's prefixes on this server count too, or they would be a way around "read-only".
        self._bases = {
            prefix: "/" + "/".join(urls.steps(url.path))
            for prefix in prefixes
            if urls.server((url := urls.parse(prefix.fixed_url)).host) == self._server
        }
        self.resolver.prefetch([*self._bases.values(), *paths])
        self._real_bases = {prefix: self.resolver.resolve(base) for prefix, base in self._bases.items()}
        self._own = {prefix: own for prefix in self._bases if (own := prefix.for_owner(owner))}
        # Only the links that the administrator has spelled out may lead anywhere.
        self._roots = {
            prefix: posixpath.join(self._real_bases[prefix], *urls.steps(own.url[len(prefix.fixed_url) :]))
            for prefix, own in self._own.items()
        }

    def afresh(self, storage: Storage, paths: Sequence[str]) -> Permissions:
        return Permissions(storage, self._endpoint, self._prefixes, self.owner, self.records, paths)

    def place(self, path: str) -> str:
        """A real path's key in the records. It is the same for all accounts on the server."""
        return f"{self._server}{path}"

    def confine(self, asked: str, real: str) -> None:
        """Check that `real`, to which the path `asked` has led, is still in a prefix of that path."""
        url = f"scp://{self._endpoint}{asked}"
        around = [prefix for prefix, own in self._own.items() if urls.is_below(url, own.url)]
        if not any(is_within(real, self._roots[prefix]) for prefix in around if self._is_this_account(prefix)):
            raise denied("a symbolic link leads out of this site's storage folder")
        if any(map(is_temporary, urls.steps(real))):
            raise denied("that name is reserved for temporary files")

    def area(self, real: str) -> Area:
        areas = []
        for prefix, base in self._real_bases.items():
            is_this_account = self._is_this_account(prefix)
            steps = urls.steps(real)[len(urls.steps(base)) :]
            if prefix in self._own and is_within(real, self._roots[prefix]):
                own = self._own[prefix]
                if is_this_account or own.read_only:
                    areas.append(Area(self._roots[prefix], own.read_only, own.shared and is_this_account))
            elif is_within(real, base) and prefix.is_anyones(steps):
                areas.append(Area(posixpath.join(base, *steps[: len(prefix.variable_steps)]), True, False, True))
        return max(areas, key=lambda area: (len(area.root), not area.is_foreign, area.read_only, not area.shared))

    def closed_folder(self, real: str) -> str:
        """A folder on the way that not everybody may enter, if any. The owner's prefixes themselves are open."""
        top = max((root for root in self._roots.values() if is_within(real, root)), key=len)
        for folder in folders_above(real):
            status = self.resolver.status(folder) if len(folder) > len(top) else None
            if status and stat.S_ISDIR(status.mode) and not status.mode & stat.S_IXOTH:
                return folder
        return ""

    def is_prefix(self, real: str) -> bool:
        return real in self._roots.values()

    def own_versions(self, files: Mapping[str, Status]) -> dict[str, StoredFile]:
        """The records of those files, given by their real paths, that were stored for this owner."""
        certain, doubtful = {}, []
        for path, status in files.items():
            for version in self.records.find(self.place(path)) if stat.S_ISREG(status.mode) else ():
                if version.owner not in self.owner.names or version.size != status.size:
                    continue
                if version.changed % SECOND and status.changed % SECOND:
                    if version.changed == status.changed:
                        certain[path] = version
                elif version.changed // SECOND == status.changed // SECOND:
                    doubtful.append((path, version))
        # Whole seconds, as SFTP gives them, do not tell a file from one that was put there in the same second.
        pieces = [(path, 0, min(version.size, PIECE), version.algorithm) for path, version in doubtful]
        digests = self.storage.each(self.storage.checksum, pieces) if pieces else []
        return certain | {path: version for (path, version), found in zip(doubtful, digests) if found == version.digest}

    def _is_this_account(self, prefix: Prefix) -> bool:
        return urls.user(urls.parse(prefix.url).host) == urls.user(self._endpoint)


def denied(reason: str) -> OSError:
    return OSError(errno.EACCES, f"{os.strerror(errno.EACCES)}: {reason}")
