"""What one owner may do on an SSH host through the site's key.

An owner may create files, and may read and replace those that were stored for her. She may read any other file
only if its mode and its folders' modes let everybody. In a folder that she shares, all files count as hers.
"""

from __future__ import annotations

import stat
from collections.abc import Mapping, Sequence

from condor_hooks.common.disk import PIECE, SECOND, Status
from condor_hooks.data.areas import Areas, fixed_folders
from condor_hooks.data.owners import Owner, OwnerRecords, StoredFile
from condor_hooks.data.prefixes import Prefix
from condor_hooks.data.resolver import Resolver, folders_above, is_within
from condor_hooks.data.storage.base import Storage


class Permissions(Areas):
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
        self.storage, self.records, self.resolver = storage, records, Resolver(storage)
        self._endpoint, self._prefixes = endpoint, prefixes
        self.resolver.prefetch([*fixed_folders(endpoint, prefixes).values(), *paths])
        super().__init__(endpoint, prefixes, owner, self.resolver.resolve)

    def afresh(self, storage: Storage, paths: Sequence[str]) -> Permissions:
        return Permissions(storage, self._endpoint, self._prefixes, self.owner, self.records, paths)

    def closed_folder(self, real: str) -> str:
        """A folder on the way that not everybody may enter, if any. The owner's prefixes themselves are open."""
        top = max((root for root in self._roots.values() if is_within(real, root)), key=len)
        for folder in folders_above(real):
            status = self.resolver.status(folder) if len(folder) > len(top) else None
            if status and stat.S_ISDIR(status.mode) and not status.mode & stat.S_IXOTH:
                return folder
        return ""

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
