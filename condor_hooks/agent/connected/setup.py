"""What the agent and the launcher hand down to each starter's wrapper, in a file of the node's folder."""

import contextlib
import os
import shlex
import sys
from typing import Dict, List, NamedTuple, Optional

from condor_hooks.common import codec
from condor_hooks.common.files import write_atomically
from condor_hooks.protocol.messages import LANDLOCK, UNCONFINED, SelfTest


class Setup(NamedTuple):
    """Paths are those that the startd sees, which may run in a container."""

    private: List[str]  # What no job may reach.
    binds: List[str]
    container_runtime: str
    account_environment: Dict[str, str]  # That of the agent, before the site's prologue.
    memory_mb: int
    enforce_memory: bool
    enforce_disk: bool
    disk_interval: float
    # The launcher finds out the rest.
    confinement: str = ""
    confinement_problem: str = ""
    closed: Optional[List[str]] = None
    release: str = ""
    hook_keyword: str = ""
    site_hook: str = ""  # What STARTD_CONFIG has put where ours go, and what ours therefore call.
    site_wrapper: str = ""
    self_test: Optional[SelfTest] = None  # This one is the agent's, too.
    is_pod: bool = False  # And so are these.
    has_pod_disk: bool = False

    @property
    def has_mounts(self) -> bool:
        return self.confinement not in (UNCONFINED, LANDLOCK)


def read(node: str) -> Setup:
    return codec.read(Setup, os.path.join(node, "setup"))


def write(node: str, setup: Setup) -> None:
    codec.write(os.path.join(node, "setup"), setup)


def only_user(node: str, applicant: str = "") -> str:
    """The first applicant there has been. It is kept as a link, which is made in one step and never changes."""
    path = os.path.join(node, "only_user")
    if applicant:
        with contextlib.suppress(FileExistsError):
            os.symlink(applicant, path)
    return os.readlink(path) if os.path.islink(path) else ""


def python(program: str, *arguments: str) -> List[str]:
    return [sys.executable, "-IS", program, *arguments]


def python_libraries() -> str:
    """Shell lines that let a Python from a module start under a job's variables. job_wrapper.py undoes them."""
    paths = os.environ.get("LD_LIBRARY_PATH")
    lines = 'export _JOBS_LIBRARY_PATH="${LD_LIBRARY_PATH+=}${LD_LIBRARY_PATH-}" LD_LIBRARY_PATH=%s'
    return lines % shlex.quote(paths) if paths else ""


def write_script(path: str, argv: List[str], before: str = "") -> str:
    """A knob of HTCondor's names a program, but no arguments. Returns the path."""
    script = '#!/bin/sh\n%s\nexec %s "$@"\n' % (before, " ".join(map(shlex.quote, argv)))
    write_atomically(path, [os.fsencode(script)], 0o755)
    return path
