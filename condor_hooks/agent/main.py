"""Where the agent starts.

usage: agent.pyz ALLOCATION_FOLDER [HOST]
"""

import contextlib
import fcntl
import logging
import os
import pkgutil
import resource
import sys
import tempfile

from condor_hooks.agent import processes
from condor_hooks.agent.agent import Agent
from condor_hooks.agent.connected import ConnectedAgent
from condor_hooks.agent.courier import Courier
from condor_hooks.agent.description import describe, find_container_runtime
from condor_hooks.agent.launch import Tools
from condor_hooks.agent.sandbox import native
from condor_hooks.agent.shepherd import Place
from condor_hooks.common import codec
from condor_hooks.common.files import remove_tree, write_atomically
from condor_hooks.protocol import layout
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
    with open(os.path.join(folder, layout.SETTINGS), "rb") as source:
        settings = codec.unseal(AgentSettings, source.read())
    parent = os.path.expandvars(native(settings.scratch)) or os.environ.get("TMPDIR") or "/tmp"
    scratch = _claim_scratch(os.path.realpath(parent), node.host)
    try:
        tools = Tools(os.path.join(scratch, "bin"), find_container_runtime(settings.container_runtime))
        os.mkdir(tools.bin)
        place = Place(directory, node, scratch, settings, tools)
        courier = Courier(place, describe(scratch, tools.container_runtime is not None))
        processes.adopt_orphans()
        if settings.startd is None:
            for name in ("condor_chirp", "condor-hooks-stage"):
                script = pkgutil.get_data("condor_hooks.agent", name + ".sh") or b""
                write_atomically(os.path.join(tools.bin, name), [script], 0o755)
            Agent(place, courier).run()
        else:
            ConnectedAgent(place, courier, settings.startd).run()
    finally:
        remove_tree(scratch)


def _claim_scratch(parent: str, host: str) -> str:
    """Make this agent's folder, and remove those of agents on this host that were killed."""
    prefix = "condor-hooks.%s." % host
    for name in (name for name in os.listdir(parent) if name.startswith(prefix)):
        folder = os.path.join(parent, name)
        with contextlib.suppress(OSError), open(os.path.join(folder, "lock"), "r+b") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.lstat(folder).st_uid == os.getuid():
                remove_tree(folder)
    folder = tempfile.mkdtemp(prefix=prefix, dir=parent)
    with contextlib.suppress(OSError):  # without locks, the folder is merely never swept
        descriptor, path = tempfile.mkstemp(dir=folder)
        fcntl.flock(descriptor, fcntl.LOCK_EX)  # held for as long as this process lives
        os.rename(path, os.path.join(folder, "lock"))
    return folder
