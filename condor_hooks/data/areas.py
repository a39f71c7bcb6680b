"""Which of a site's prefixes decides about a path on one server, and on which terms for one owner. No I/O."""

from __future__ import annotations

import errno
import os
import posixpath
from collections.abc import Callable, Sequence
from typing import NamedTuple

from condor_hooks.common.disk import is_temporary
from condor_hooks.data.owners import Owner
from condor_hooks.data.prefixes import Prefix
from condor_hooks.data.resolver import is_within
from condor_hooks.data.storage import urls


class Area(NamedTuple):
    """The terms that hold for a path. They come from the nearest prefix around it."""

    root: str
    read_only: bool
    shared: bool
    is_foreign: bool = False  # a prefix with a field gives it to another owner


class Areas:
    def __init__(
        self, endpoint: str, prefixes: Sequence[Prefix], owner: Owner, resolve: Callable[[str], str] = str
    ) -> None:
        """`resolve` follows the server's symbolic links, if it shows any."""
        self.owner, self._url = owner, urls.of_endpoint(endpoint)
        bases = fixed_folders(endpoint, prefixes)
        self._real_bases = {prefix: resolve(base) for prefix, base in bases.items()}
        self._own = {prefix: own for prefix in bases if (own := prefix.for_owner(owner))}
        # Only the links that the administrator has spelled out may lead anywhere.
        self._roots = {
            prefix: posixpath.join(
                self._real_bases[prefix], *urls.steps(urls.parse(own.url).path)[len(urls.steps(bases[prefix])) :]
            )
            for prefix, own in self._own.items()
        }

    def place(self, path: str) -> str:
        """A real path's key in the records. It is the same for all accounts on the server."""
        return f"{self._url.server}{path}"

    def confine(self, asked: str, real: str) -> None:
        """Check that `real`, to which the path `asked` has led, is still in a prefix of that path."""
        url = str(self._url._replace(path=asked))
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

    def check_writable(self, asked: str, real: str, is_folder: bool) -> None:
        self.confine(asked, real)
        if not is_folder:  # its temporary name lies beside it
            self.confine(asked, posixpath.dirname(real))
        if (area := self.area(real)).read_only:
            raise denied(f"{area.root} is read-only for this job")

    def is_prefix(self, real: str) -> bool:
        return real in self._roots.values()

    def _is_this_account(self, prefix: Prefix) -> bool:
        return urls.parse(prefix.url).user == self._url.user


def fixed_folders(endpoint: str, prefixes: Sequence[Prefix]) -> dict[Prefix, str]:
    """Another account's prefixes on this server count too, or they would be a way around "read-only"."""
    server, found = urls.of_endpoint(endpoint).server, {prefix: urls.parse(prefix.fixed_url) for prefix in prefixes}
    return {prefix: "/" + "/".join(urls.steps(url.path)) for prefix, url in found.items() if url.server == server}


def denied(reason: str) -> OSError:
    return OSError(errno.EACCES, f"{os.strerror(errno.EACCES)}: {reason}")
