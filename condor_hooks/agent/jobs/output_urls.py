"""Which of a job's outputs HTCondor will send to an scp:// or sftp:// URL. The rules here are HTCondor's."""

import os
import posixpath
from typing import Dict, List, Optional, Sequence, Tuple

from condor_hooks.agent.errors import JobError
from condor_hooks.common.text import text_of
from condor_hooks.protocol.archive import Member
from condor_hooks.protocol.life_cycle import OUTPUT_TOO_LARGE
from condor_hooks.protocol.messages import Job, is_queued_url

_MAX_REMAPS = 128
_MAX_URL_OUTPUTS = 10000


def divert(job: Job, members: Sequence[Member]) -> Tuple[List[Member], List[List[Tuple[str, str]]]]:
    """The members for the archive, and for each host the names that go there with their URLs.

    The archive has an unreadable stand-in for each such file, so HTCondor fails if it ever tries to return one.
    """
    parents = {os.path.dirname(member.name) for member in members}
    spellings = {posixpath.normpath(name): name for name in reversed(job.outputs or ())}
    kept: List[Member] = []
    hosts: Dict[str, List[Tuple[str, str]]] = {}
    for member in members:
        name = text_of(os.fsencode(member.name))
        # A member that is in memory stands for an unreadable file.
        url = (
            "" if member.name in parents or isinstance(member.source, bytes) else _url(job, _as_listed(name, spellings))
        )
        if url:
            hosts.setdefault(url.split("/")[2], []).append((name, url))
        kept.append(Member(member.name, 0, 0, b"") if url and member.source is not None else member)
    if sum(map(len, hosts.values())) > _MAX_URL_OUTPUTS:
        raise JobError("The output sends more than %d files to URLs" % _MAX_URL_OUTPUTS, OUTPUT_TOO_LARGE)
    return kept, list(hosts.values())


def _as_listed(name: str, spellings: Dict[str, str]) -> str:
    """The name as transfer_output_files spells it, or spells its folder."""
    if name in spellings:
        return spellings[name].rstrip("/")
    parent, slash, entry = name.rpartition("/")
    return _as_listed(parent, spellings) + "/" + entry if slash else name


def _url(job: Job, name: str) -> str:
    if job.routes is None:
        return ""
    if job.routes.destination and name not in (job.stdout, job.stderr):
        url = posixpath.join(job.routes.destination, name)
    else:
        url = _remap(job.routes.remaps, name, 0) or ""
    return url if is_queued_url(url) else ""


def _remap(remaps: Dict[str, str], name: str, depth: int) -> Optional[str]:
    """A result is mapped again, and a name without a rule follows its folder."""
    if depth > _MAX_REMAPS:
        return None
    if name in remaps:
        return _remap(remaps, remaps[name], depth + 1) or remaps[name]
    parent, slash, entry = name.rpartition("/")
    found = _remap(remaps, parent, depth + 1) if slash else None
    return found and found + "/" + entry
