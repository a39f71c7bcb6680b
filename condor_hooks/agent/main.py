"""Where the agent starts, chooses its workload, and runs that until it has a reason to leave.

usage: agent.pyz ALLOCATION_FOLDER [HOST]
"""

import contextlib
import logging
import os
import resource
import signal
import sys
from typing import List

from condor_hooks import __version__
from condor_hooks.agent import processes
from condor_hooks.agent.connected.workload import ConnectedWorkload
from condor_hooks.agent.errors import NodeError
from condor_hooks.agent.jobs.workload import SplitWorkload
from condor_hooks.agent.lumberjack.workload import LumberjackWorkload
from condor_hooks.agent.rendezvous import RendezvousClient
from condor_hooks.agent.scratch import scratch_folder
from condor_hooks.agent.survey import survey
from condor_hooks.agent.workload import Workload
from condor_hooks.common import codec
from condor_hooks.common.text import native
from condor_hooks.protocol import layout
from condor_hooks.protocol.capabilities import AgentInfo
from condor_hooks.protocol.layout import NodeId
from condor_hooks.protocol.messages import AgentSettings

_MOST_FILES = 1 << 20  # containerd may allow a billion, and some programs close each number in turn.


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
        most = min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], _MOST_FILES)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    if os.getpid() == 1:  # A container's first process does not get the signals for which it has no handler.
        signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))
    unknown: List[str] = []
    settings = codec.read(AgentSettings, os.path.join(folder, layout.SETTINGS), unknown)
    try:
        with scratch_folder(native(settings.scratch), node.host) as scratch:
            _serve(directory, node, scratch, settings, unknown)
    except NodeError as error:
        logging.error("leaving: %s", error)
        sys.exit(1)


def _serve(directory: str, node: NodeId, scratch: str, settings: AgentSettings, unknown: List[str]) -> None:
    processes.adopt_orphans()
    context, description = survey(directory, node, scratch, settings)
    logging.info("started: %s", description)
    with_startd = LumberjackWorkload if settings.has_batch else ConnectedWorkload
    workload = SplitWorkload if settings.startd is None else with_startd
    python = "%s at %s" % (sys.version.split()[0], sys.executable[-500:])
    agent = AgentInfo(__version__, [*workload.CAPABILITIES], python, os.path.dirname(scratch)[-500:])
    rendezvous = RendezvousClient(context, description, agent, unknown)
    for number in processes.ENDING_SIGNALS:
        signal.signal(number, lambda *_: setattr(rendezvous, "leaving", "the allocation is ending"))
    _run(workload(context, rendezvous), rendezvous)
    if settings.pod is not None:  # Its rendezvous directory ends with it.
        rendezvous.wait_until_read()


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
