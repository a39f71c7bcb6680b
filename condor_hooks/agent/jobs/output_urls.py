"""Takes the files that go to URLs out of a job's output."""

import os
from typing import Dict, List, Sequence, Tuple

from condor_hooks.agent.errors import JobError
from condor_hooks.common.text import text_of
from condor_hooks.protocol.archive import Member
from condor_hooks.protocol.life_cycle import OUTPUT_TOO_LARGE
from condor_hooks.protocol.messages import MAX_STAGED_FOLDERS, Job
from condor_hooks.protocol.url_rules import Destinations, server_of

_MAX_URL_OUTPUTS = 10000


def divert(job: Job, members: Sequence[Member]) -> Tuple[List[Member], List[List[Tuple[str, str]]]]:
    """The members for the archive, and for each server the names that go there with their URLs.

    The archive has an unreadable stand-in for each such file, so HTCondor fails if it ever tries to return one.
    """
    parents, destinations = {os.path.dirname(member.name) for member in members}, Destinations(job)
    kept: List[Member] = []
    servers: Dict[str, List[Tuple[str, str]]] = {}
    for member in members:
        name = text_of(os.fsencode(member.name))
        # A member that is in memory stands for an unreadable file.
        stays = member.name in parents or isinstance(member.source, bytes)
        url = "" if stays else destinations.url(name, is_folder=member.source is None)
        if url:
            servers.setdefault(server_of(url), []).append((name, url))
        kept.append(Member(member.name, 0, 0, b"") if url and member.source is not None else member)
    if sum(map(len, servers.values())) > _MAX_URL_OUTPUTS:
        raise JobError("The output sends more than %d files to URLs" % _MAX_URL_OUTPUTS, OUTPUT_TOO_LARGE)
    if len(servers) >= MAX_STAGED_FOLDERS:
        raise JobError("The output goes to %d servers or more" % MAX_STAGED_FOLDERS, OUTPUT_TOO_LARGE)
    return kept, list(servers.values())
