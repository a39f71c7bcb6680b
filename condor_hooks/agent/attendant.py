"""The process that keeps a node's tunnels and tries its /cvmfs, since the agent must neither block nor have threads."""

import contextlib
import os
import signal
import socket
import time
from typing import Dict, NamedTuple, Optional

from condor_hooks.agent import cvmfs, processes
from condor_hooks.agent.pipe import Pipe, fork, readable
from condor_hooks.agent.shepherd import Place
from condor_hooks.agent.tunnels import NodeTunnels, start_thread
from condor_hooks.common.files import remove_tree
from condor_hooks.protocol.messages import Cvmfs, ServiceOrders
from condor_hooks.protocol.tunnel import CVMFS

_STEP = 0.2
_RESTART_DELAY = 1.0
_BEATS_PER_TRIAL = {True: 1, False: 30}  # of /cvmfs, while it fails and while it works


class Findings(NamedTuple):
    problems: Dict[str, str]  # by service


class Brief(NamedTuple):
    orders: ServiceOrders
    doubts: int  # each time that it rises, the services are tried at once


class Attendant:
    """The agent's side."""

    def __init__(self, place: Place) -> None:
        self._place = place
        self._orders: Optional[ServiceOrders] = None
        self._pipe: Optional[Pipe[Findings]] = None
        self._next_start = 0.0
        self._doubts = 0
        self.pid = 0
        self.problems: Optional[Dict[str, str]] = None

    def obey(self, orders: Optional[ServiceOrders]) -> None:
        if orders == self._orders:
            return
        if orders is None or self._orders is None or _ports(orders) != _ports(self._orders):
            self.dismiss()
        self._orders = orders
        self._brief()

    def doubt(self) -> None:
        """A job has found that a service does not work."""
        self._doubts += 1
        self._brief()

    def _brief(self) -> None:
        if self._pipe is not None and self._orders is not None:
            with contextlib.suppress(OSError):  # it is gone, and the next starts afresh
                self._pipe.send(Brief(self._orders, self._doubts))

    def step(self) -> bool:
        """Keep the process, and return whether there is news for the bridge."""
        if self._pipe is None and self._orders is not None and time.monotonic() >= self._next_start:
            brief, self._next_start = Brief(self._orders, self._doubts), time.monotonic() + _RESTART_DELAY
            with contextlib.suppress(OSError):
                self.pid, connection = fork("the attendant", lambda agent: _attend(self._place, brief, agent))
                self._pipe = Pipe(connection, Findings)
        try:
            findings = self._pipe.receive() if self._pipe else []
        except EOFError:
            self._pipe, self.problems = None, None
            return True
        self.problems = findings[-1].problems if findings else self.problems
        return bool(findings)

    def dismiss(self) -> None:
        """It ends when its pipe closes."""
        if self._pipe is not None:
            self._pipe.connection.close()
        self._pipe = self.problems = None


def _ports(orders: ServiceOrders) -> Dict[str, int]:
    return orders.tunnels.ports if orders.tunnels else {}


class _Trials:
    def __init__(self, folder: str, interval: float) -> None:
        self.orders: Optional[Cvmfs] = None
        self.doubts = 0
        self.problems: Dict[str, str] = {}
        start_thread(self._run, folder, interval)

    def _run(self, folder: str, interval: float) -> None:
        tried, due = None, 0.0
        while True:
            orders, doubts = self.orders, self.doubts
            if (orders, doubts) != tried or time.monotonic() >= due:
                self.problems = cvmfs.problems(orders, folder) if orders else {}
                tried = orders, doubts
                due = time.monotonic() + interval * _BEATS_PER_TRIAL[bool(self.problems.get(CVMFS))]
            time.sleep(_STEP)


def _attend(place: Place, brief: Brief, connection: socket.socket) -> None:
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
    folder, interval = os.path.join(place.scratch, "services.%d" % os.getpid()), place.settings.heartbeat_interval
    os.mkdir(folder, 0o700)
    os.chdir(folder)
    agent, told, orders = Pipe(connection, Brief), None, brief.orders
    tunnels = NodeTunnels(orders.tunnels, interval) if orders.tunnels else None
    trials = _Trials(os.path.join(folder, "cvmfs"), interval)
    try:
        while True:
            orders = brief.orders
            trials.orders, trials.doubts = orders.cvmfs, brief.doubts
            if tunnels is not None and orders.tunnels is not None:
                tunnels.obey(orders.tunnels, brief.doubts)
            problems = {**trials.problems, **(tunnels.problems() if tunnels else {})}
            if (orders.run, problems) != told:
                told = orders.run, problems
                agent.send(Findings(problems))
            if readable([agent], _STEP):
                brief = [brief, *agent.receive()][-1]
    except (EOFError, ConnectionError):
        processes.kill(processes.Table().descendants(os.getpid()))
        remove_tree(folder)
