"""Which of a job's outputs HTCondor will send to a URL of the transfer queue. The rules here are HTCondor's."""

import posixpath
import re
from typing import Dict, Optional, Sequence

from condor_hooks.protocol.messages import Job

SSH_SCHEMES = ("scp", "sftp")
HTTP_SCHEMES = ("davs", "https")
_MAX_REMAPS = 128
_SCHEME = re.compile(r"(?:[\w.-]+\+)?([A-Za-z]+)://")  # Before the plus stands the name of a token's service.


def scheme_of(url: str) -> str:
    found = _SCHEME.match(url)
    return found.group(1).lower() if found else ""


def is_queued(url: str, schemes: Optional[Sequence[str]]) -> bool:
    """Whether the bridge's transfer queue moves the files of this URL. HTCondor's own plugins move all others."""
    return scheme_of(url) in (schemes or SSH_SCHEMES)


def server_of(url: str) -> str:
    return "/".join(url.split("/", 3)[:3])


def join(url: str, name: str) -> str:
    """In an HTTP URL, a few characters of a file's name would mean something else."""
    if scheme_of(url) in HTTP_SCHEMES:
        name = re.sub("[%?#]", lambda found: "%%%02X" % ord(found.group()), name)
    return posixpath.join(url, name)


class Destinations:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._spellings = {posixpath.normpath(name): name for name in reversed(job.outputs or ())}

    def url(self, name: str, is_folder: bool) -> str:
        """That of a file or an empty folder in the sandbox, or nothing if it does not go through the queue."""
        job, routes, listed = self._job, self._job.routes, self._as_listed(name)
        if routes is None:
            return ""
        if routes.destination and listed not in (job.stdout, job.stderr):
            url = join(routes.destination, listed)
        else:
            url = _remap(routes.remaps, listed, 0) or ""
        url = join(url, posixpath.basename(name)) if url.endswith("/") and not is_folder else url
        return url if is_queued(url, routes.schemes) else ""

    def _as_listed(self, name: str) -> str:
        """The name as transfer_output_files spells it, or spells its folder."""
        if name in self._spellings:
            return self._spellings[name].rstrip("/")
        parent, slash, entry = name.rpartition("/")
        return self._as_listed(parent) + "/" + entry if slash else name


def _remap(remaps: Dict[str, str], name: str, depth: int) -> Optional[str]:
    """A result is mapped again, and a name without a rule follows its folder."""
    if depth > _MAX_REMAPS:
        return None
    if name in remaps:
        return _remap(remaps, remaps[name], depth + 1) or remaps[name]
    parent, slash, entry = name.rpartition("/")
    found = _remap(remaps, parent, depth + 1) if slash else None
    return found and join(found, entry)
