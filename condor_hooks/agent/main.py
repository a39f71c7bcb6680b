"""Where the agent starts, chooses its workload, and runs that until it has a reason to leave.

usage: agent.pyz ALLOCATION_FOLDER [HOST]
"""

import contextlib
import fcntl
import logging
import os
import resource
import signal
import sys
import tempfile
from typing import List

from condor_hooks import __version__
from condor_hooks.agent import processes
from condor_hooks.agent.connected.workload import ConnectedWorkload
from condor_hooks.agent.context import NodeContext
from condor_hooks.agent.description import describe, find_container_runtime
from condor_hooks.agent.isolation.account import account_paths
from condor_hooks.agent.isolation.choice import choose
from condor_hooks.agent.jobs.workload import SplitWorkload
from condor_hooks.agent.rendezvous import RendezvousClient
from condor_hooks.agent.workload import Workload
from condor_hooks.common import codec
from condor_hooks.common.files import remove_tree
from condor_hooks.common.text import native
from condor_hooks.protocol import layout
from condor_hooks.protocol.capabilities import AgentInfo
from condor_hooks.protocol.layout import NodeId
from condor_hooks.protocol.messages import AgentSettings


def main() -> None:
    folder = os.path.abspath(sys.argv[1])
    directory, allocation = os.path.split(folder)
    node = NodeId(allocation, sys.argv[2] if len(sys.argv) > 2 else os.uname().nodename.split(".")[0])
    logging.basicConfig(level=logging.INFO, format="%(asctime)s " + node.host + ": %(message)s")
    os.umask(0o022)
    os.chdir("/")
    if os.path.exists(os.path.join(folder, layout.WITHDRAWN)):
        logging.info("leaving: the allocation was withdrawn before it started")
        return
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    unknown: List[str] = []
    settings = codec.read(AgentSettings, os.path.join(folder, layout.SETTINGS), unknown)
    parent = os.path.expandvars(native(settings.scratch)) or os.environ.get("TMPDIR") or "/tmp"
    scratch = _make_scratch(os.path.realpath(parent), node.host)
    try:
        processes.adopt_orphans()
        runtime, private = find_container_runtime(settings.container_runtime), account_paths(directory, scratch)
        mechanism, problem = choose(scratch, private, runtime or "")
        context = NodeContext(directory, node, scratch, settings, runtime, mechanism, private)
        os.mkdir(context.bin)
        description = describe(scratch, runtime is not None)
        description = description._replace(confinement=mechanism.NAME, confinement_problem=problem[:500] or None)
        logging.info("started: %s", description)
        workload = SplitWorkload if settings.startd is None else ConnectedWorkload
        rendezvous = RendezvousClient(context, description, AgentInfo(__version__, [*workload.CAPABILITIES]), unknown)
        for number in processes.ENDING_SIGNALS:
            signal.signal(number, lambda *_: setattr(rendezvous, "leaving", "the allocation is ending"))
        _run(workload(context, rendezvous), rendezvous)
    finally:
        remove_tree(scratch)


def _run(workload: Workload, rendezvous: RendezvousClient) -> None:
    try:
        while not rendezvous.leaving:
            workload.step()
            if not rendezvous.time_left:
                rendezvous.leaving = "the allocation has reached its time limit"
    finally:
        rendezvous.leaving = rendezvous.leaving or "the agent failed"
        logging.info("leaving: %s", rendezvous.leaving)
        workload.stop()


def _make_scratch(parent: str, host: str) -> str:
    """Make this agent's folder, and remove those of agents on this host that were killed."""
    prefix = "condor-hooks.%s." % host
    for name in (name for name in os.listdir(parent) if name.startswith(prefix)):
        folder = os.path.join(parent, name)
        with contextlib.suppress(OSError), open(os.path.join(folder, "lock"), "r+b") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.lstat(folder).st_uid == os.getuid():
                remove_tree(folder)
    folder = tempfile.mkdtemp(prefix=prefix, dir=parent)
    with contextlib.suppress(OSError):  # On a filesystem without locks, no later agent removes the folder.
        descriptor, path = tempfile.mkstemp(dir=folder)
        fcntl.flock(descriptor, fcntl.LOCK_EX)  # It is held for as long as this process lives.
        os.rename(path, os.path.join(folder, "lock"))
    return folder
