"""A child process keeps the node's tunnels and checks its /cvmfs, because the agent may not block or have threads."""

import contextlib
import os
import signal
import socket
import time
from typing import Dict, NamedTuple, Optional

from condor_hooks.agent import processes
from condor_hooks.agent.context import NodeContext
from condor_hooks.agent.pipe import Pipe, readable, start_child
from condor_hooks.agent.services import cvmfs
from condor_hooks.agent.services.tunnels import STREAM_SOCKET, NodeTunnels, start_thread
from condor_hooks.common.files import remove_tree
from condor_hooks.protocol.messages import ServiceOrders
from condor_hooks.protocol.tunnel import CVMFS

_STEP = 0.2
_RESTART_DELAY = 1.0
_HEARTBEATS_PER_CHECK = 30  # This holds while /cvmfs works. While it fails, it is checked at every heartbeat.


class _Instruction(NamedTuple):
    orders: ServiceOrders
    rechecks: int  # Each time that this rises, the services are checked at once.


class _Health(NamedTuple):
    problems: Dict[str, str]  # By service, and empty for one that works.


class NodeServices:
    """The agent's handle on that process."""

    def __init__(self, context: NodeContext) -> None:
        self._context = context
        self._orders: Optional[ServiceOrders] = None
        self._pipe: Optional[Pipe[_Health]] = None
        self._next_start = 0.0
        self._rechecks = self.pid = 0
        self.problems: Optional[Dict[str, str]] = None

    def apply_orders(self, orders: Optional[ServiceOrders]) -> None:
        if orders == self._orders:
            return
        if orders is None or self._orders is None or _ports(orders) != _ports(self._orders):
            self.stop()
        self._orders = orders
        self._instruct()

    def recheck(self) -> None:
        """A job has found that a service does not work."""
        self._rechecks += 1
        self._instruct()

    def _instruct(self) -> None:
        if self._pipe is not None and self._orders is not None:
            with contextlib.suppress(OSError):  # The process is gone, and the next one starts with these orders.
                self._pipe.send(_Instruction(self._orders, self._rechecks))

    def poll(self) -> bool:
        """Start the process if it is needed and absent, and return whether there is news for the bridge."""
        if self._pipe is None and self._orders is not None and time.monotonic() >= self._next_start:
            first, self._next_start = _Instruction(self._orders, self._rechecks), time.monotonic() + _RESTART_DELAY
            with contextlib.suppress(OSError):
                self.pid, self._pipe = start_child(lambda agent: _serve(self._context, first, agent), _Health)
        try:
            news = self._pipe.receive() if self._pipe else []
        except EOFError:
            self.stop()
            return True
        self.problems = news[-1].problems if news else self.problems
        return bool(news)

    def stop(self) -> None:
        """The process ends when its pipe closes."""
        if self._pipe is not None:
            self._pipe.close()
        self._pipe = self.problems = None


def _ports(orders: ServiceOrders) -> Dict[str, int]:
    return orders.tunnels.ports if orders.tunnels else {}


def _serve(context: NodeContext, instruction: _Instruction, connection: socket.socket) -> None:
    for number in processes.ENDING_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    folder, interval = os.path.join(context.scratch, "services.%d" % os.getpid()), context.settings.heartbeat_interval
    os.mkdir(folder, 0o700)
    os.chdir(folder)
    agent, reported, orders = Pipe(connection, _Instruction), None, instruction.orders
    tunnels = NodeTunnels(orders.tunnels, interval) if orders.tunnels else None
    if tunnels is not None:
        start_thread(tunnels.serve_streams, os.path.join(os.pardir, STREAM_SOCKET))
    cvmfs_problems: Dict[str, str] = {}

    def watch_cvmfs() -> None:
        nonlocal cvmfs_problems
        checked, due = None, 0.0
        while True:
            wanted, rechecks = instruction.orders.cvmfs, instruction.rechecks
            if (wanted, rechecks) != checked or time.monotonic() >= due:
                trial = os.path.join(folder, "cvmfs")
                cvmfs_problems = cvmfs.problems(wanted, trial, context.mechanism) if wanted else {}
                checked = wanted, rechecks
                due = time.monotonic() + interval * (1 if cvmfs_problems.get(CVMFS) else _HEARTBEATS_PER_CHECK)
            time.sleep(_STEP)

    start_thread(watch_cvmfs)
    try:
        while True:
            orders = instruction.orders
            if tunnels is not None and orders.tunnels is not None:
                tunnels.apply_orders(orders.tunnels, instruction.rechecks)
            problems = {**cvmfs_problems, **(tunnels.problems() if tunnels else {})}
            if (orders.run, problems) != reported:
                reported = orders.run, problems
                agent.send(_Health(problems))
            if readable([agent], _STEP):
                instruction = [instruction, *agent.receive()][-1]
    except (EOFError, ConnectionError):
        processes.kill(processes.ProcessTable().descendants(os.getpid()))
        remove_tree(folder)
