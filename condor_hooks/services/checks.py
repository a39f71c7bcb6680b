"""Tries from the bridge what a site's service knobs name."""

from __future__ import annotations

import os
import shutil
import socket
from collections.abc import Iterator

from condor_hooks.common.errors import Error
from condor_hooks.protocol.tunnel import ask_proxy
from condor_hooks.services import preload
from condor_hooks.services.mirror import survey
from condor_hooks.services.settings import ServiceSettings, Target

_TIMEOUT = 10


def problems(knobs: ServiceSettings) -> Iterator[tuple[str, str]]:
    """Each is a knob, and what is wrong with it. This process should be HTCondor's user."""
    yield from ((knob, problem) for knob, problem in _all(knobs) if problem)


def _all(knobs: ServiceSettings) -> Iterator[tuple[str, str]]:
    for squid in knobs.squids:
        problem = _connect(squid, "")
        yield ("SQUIDS", problem) if problem else ("PROBE_URL", knobs.probe_url and _connect(squid, knobs.probe_url))
    for forward in knobs.forwards:
        yield "FORWARDS", _connect(forward.target, None)
    for repository in knobs.cvmfs_repositories:
        try:
            preload.published_revision(repository)
            yield "CVMFS_REPOSITORIES", preload.server_problem(repository)
            yield "CVMFS_PRELOAD", preload.key_problem(knobs.cvmfs_preload, repository)
        except Error as error:
            yield "CVMFS_REPOSITORIES", str(error)
    if knobs.cvmfs_repositories:
        yield "CVMFS_PRELOAD", _program(knobs.cvmfs_preload[0])
        yield from (("CVMFS_PRELOAD", problem) for problem in preload.option_problems(knobs.cvmfs_preload))
        if not (os.path.isdir(knobs.cvmfs_cache) and os.access(knobs.cvmfs_cache, os.W_OK)):
            yield "CVMFS_CACHE", f"{knobs.cvmfs_cache} is not a folder in which HTCondor's user can write"
        yield "CVMFS_DIRTABS", knobs.cvmfs_dirtabs and _dirtabs(knobs)
        yield "CVMFS_REPOSITORIES", "" if knobs.cvmfs_cache_mounted else _program("rsync")
    for mirrored in knobs.mirrors:
        try:
            survey(mirrored.source)
        except Error as error:
            yield "MIRRORS", str(error)
    if knobs.mirrors:
        yield "MIRRORS", _program("rsync")


def _dirtabs(knobs: ServiceSettings) -> str:
    """A repository whose dirtab is misnamed would be fetched whole."""
    try:
        strays = {*os.listdir(knobs.cvmfs_dirtabs)} - {repository.name for repository in knobs.cvmfs_repositories}
    except OSError as error:
        return f"cannot read {knobs.cvmfs_dirtabs}: {error.strerror}"
    return f"{min(strays)} is not the name of one of CVMFS_REPOSITORIES" if strays else ""


def _connect(target: Target, url: str | None) -> str:
    try:
        with socket.create_connection(target, _TIMEOUT) as connection:
            problem = "" if url is None else ask_proxy(connection, url)
    except OSError as error:
        problem = str(error.strerror or error)
    return problem and f"{target}: {problem}"


def _program(name: str) -> str:
    return "" if shutil.which(name) else f"the bridge has no program {name}"
