"""The agent's main loop: it reads orders, keeps a shepherd for each attempt, and reports."""

import contextlib
import fcntl
import logging
import os
import pkgutil
import re
import resource
import selectors
import signal
import sys
import tempfile
import time
from typing import Dict, List, Optional

from condor_hooks.node import processes, shepherd
from condor_hooks.node.description import describe, find_container_runtime, free_bytes
from condor_hooks.node.launch import Tools
from condor_hooks.node.pipe import Instruction, Pipe
from condor_hooks.node.sandbox import native
from condor_hooks.node.shepherd import Place
from condor_hooks.rendezvous import Refused, codec, layout
from condor_hooks.rendezvous.files import discard, publish
from condor_hooks.rendezvous.layout import NodeId
from condor_hooks.rendezvous.messages import RETRY, AgentSettings, Order, Orders, Outcome, Progress, Report, Usage

log = logging.getLogger(__name__)
SLOWEST_POLL = 0.8
_SAMPLE_INTERVAL = 2.0
_MIN_SCRATCH = 16 * shepherd.FULL
_MAX_ORDERS = 16 << 20


class _Attempt:
    def __init__(self, order: Order) -> None:
        self.order = order
        self.progress = Progress()
        self.pid = 0
        self.pipe: Optional[Pipe[Progress]] = None

    def record(self, progress: Progress) -> None:
        """The agent and the shepherd each measure a part, and neither figure ever falls."""
        usage = Usage._make(map(max, self.progress.usage, progress.usage))
        self.progress = progress._replace(usage=usage)

    def instruct(self, memory_kb: int = 0) -> None:
        if self.pipe is not None:
            with contextlib.suppress(OSError):  # it is busy or gone, and will be told again
                self.pipe.send(Instruction(self.order, memory_kb))


class Agent:
    def __init__(self, place: Place) -> None:
        self._place = place
        self._description = describe(place.scratch, place.tools.container_runtime is not None)
        self._attempts: Dict[str, _Attempt] = {}
        self._shepherds: List[int] = []
        self._selector = selectors.PollSelector()
        self._orders_seen = 0
        self._serial = 0
        self._last_report: Optional[str] = None
        self._heard = self._active = time.monotonic()
        self._next_report = self._next_sample = self._next_poll = 0.0
        self._leaving = ""

    def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: setattr(self, "_leaving", "the allocation is ending"))
        processes.adopt_orphans()
        for folder in (self._place.node.orders, self._place.node.data):
            os.makedirs(self._shared(folder), 0o700, exist_ok=True)
        log.info("started: %s", self._description)
        try:
            while not self._leaving:
                self._step()
        finally:
            self._leave()

    def _step(self) -> None:
        now = time.monotonic()
        if now >= self._next_poll:
            self._read_orders()
            self._next_poll = now + layout.poll_delay(now - self._active, SLOWEST_POLL)
        if now >= self._next_sample:
            self._next_sample = now + _SAMPLE_INTERVAL
            self._sample()
        if now >= self._next_report:
            self._report()
            if time.monotonic() - self._heard > self._place.settings.lease:
                self._leaving = "nothing was heard from the bridge for %g s" % self._place.settings.lease
        for key, _ in self._selector.select(min(self._next_poll, self._next_report) - time.monotonic()):
            self._hear_shepherd(key.data)
        self._reap()

    def _read_orders(self) -> None:
        folder = self._shared(self._place.node.orders)
        try:
            serials = sorted(int(name) for name in os.listdir(folder) if re.match(r"[0-9]{1,18}\Z", name))
            if serials and serials[-1] > self._orders_seen:
                with open(os.path.join(folder, str(serials[-1])), "rb") as source:
                    orders = codec.unseal(Orders, source.read(_MAX_ORDERS))
                self._orders_seen = serials[-1]
                self._heard = self._active = time.monotonic()
                self._obey(orders)
        except (OSError, Refused) as error:
            log.debug("cannot read orders yet: %s", error)
            return
        for serial in serials:
            discard(os.path.join(folder, str(serial)))

    def _obey(self, orders: Orders) -> None:
        if orders.leave:
            self._leaving = "the bridge said so"
        for name in set(self._attempts) - set(orders.attempts):
            self._dismiss(self._attempts.pop(name))
        for name, order in orders.attempts.items():
            known = self._attempts.get(name)
            if known is None and layout.ATTEMPT.match(name):
                self._start(name, order)
            elif known is not None and known.order != order:
                known.order = order
                known.instruct()

    def _start(self, name: str, order: Order) -> None:
        attempt = self._attempts[name] = _Attempt(order)
        try:
            attempt.pid, connection = shepherd.fork(self._place, name, order)
        except OSError as error:
            self._conclude(attempt, Outcome(RETRY, reason="Cannot start a process: %s" % error))
            return
        connection.setblocking(False)
        attempt.pipe = Pipe(connection, Progress)
        self._selector.register(attempt.pipe, selectors.EVENT_READ, name)
        self._shepherds.append(attempt.pid)

    def _hear_shepherd(self, name: str) -> None:
        attempt = self._attempts[name]
        assert attempt.pipe is not None
        try:
            for progress in attempt.pipe.receive():
                attempt.record(progress)
                if progress.outcome is not None:
                    self._conclude(attempt, progress.outcome)
        except EOFError:
            self._dismiss(attempt)
            if attempt.progress.outcome is None:
                self._conclude(attempt, Outcome(RETRY, reason="The process that watched the job was killed"))
                self._kill_strays(attempt.pid)
                discard(os.path.join(self._place.scratch, name))

    def _conclude(self, attempt: _Attempt, outcome: Outcome) -> None:
        attempt.progress = attempt.progress._replace(outcome=outcome)
        self._active = time.monotonic()
        self._next_report = self._next_poll = 0.0

    def _dismiss(self, attempt: _Attempt) -> None:
        """A shepherd whose pipe closes kills its job and cleans up."""
        if attempt.pipe is not None:
            self._selector.unregister(attempt.pipe)
            attempt.pipe.connection.close()
            attempt.pipe = None

    def _kill_strays(self, dead_shepherd: int) -> None:
        table = processes.Table()
        living = [pid for pid in self._shepherds if pid != dead_shepherd]
        watched = {*living, *(process.pid for pid in living for process in table.descendants(pid))}
        processes.kill(process for process in table.descendants(os.getpid()) if process.pid not in watched)

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            for pid, _ in iter(lambda: os.waitpid(-1, os.WNOHANG), (0, 0)):
                if pid in self._shepherds:
                    self._shepherds.remove(pid)

    def _sample(self) -> None:
        """One pass over /proc serves all jobs."""
        running = [attempt for attempt in self._attempts.values() if attempt.progress.outcome is None]
        if not running:
            return
        table = processes.Table()
        for attempt in (attempt for attempt in running if attempt.pid in table.by_pid):
            top, tree = table.by_pid[attempt.pid], list(table.descendants(attempt.pid))
            usage = Usage(
                user_cpu=top.reaped_user_cpu + sum(p.user_cpu + p.reaped_user_cpu for p in tree),
                system_cpu=top.reaped_system_cpu + sum(p.system_cpu + p.reaped_system_cpu for p in tree),
                memory_kb=sum(p.rss_kb for p in tree),
            )
            attempt.record(attempt.progress._replace(usage=usage))
            attempt.instruct(usage.memory_kb)

    def _report(self) -> None:
        self._next_report = time.monotonic() + self._place.settings.heartbeat_interval
        report = Report(
            self._description,
            self._orders_seen,
            {name: attempt.progress for name, attempt in self._attempts.items()},
            problem=self._leaving or self._problem(),
            leaving=bool(self._leaving),
        )
        self._serial += 1
        path = self._shared(self._place.node.report(self._serial))
        try:
            publish(path, [codec.seal(report)])
        except OSError as error:
            log.warning("cannot report: %s", error)
            return
        if self._last_report is not None:
            try:
                os.unlink(self._last_report)
            except FileNotFoundError:  # the bridge removes what it has read, which renews the lease
                self._heard = time.monotonic()
            except OSError as error:
                log.warning("cannot remove a report: %s", error)
        self._last_report = path

    def _problem(self) -> str:
        if free_bytes(self._place.scratch) < _MIN_SCRATCH:
            return "the node's scratch space is full"
        if not os.access(os.path.join(self._place.tools.bin, "condor_chirp"), os.X_OK):
            return "programs cannot run from the node's scratch space: set SCRATCH to a folder without noexec"
        return ""

    def _leave(self) -> None:
        self._leaving = self._leaving or "the agent failed"
        log.info("leaving: %s", self._leaving)
        for attempt in self._attempts.values():
            self._dismiss(attempt)
        self._report()
        deadline = time.monotonic() + 20
        while self._shepherds and time.monotonic() < deadline:
            time.sleep(0.02)
            self._reap()
        processes.kill_descendants()

    def _shared(self, name: str) -> str:
        return os.path.join(self._place.directory, name)


def _claim_scratch(parent: str, host: str) -> str:
    """Make this agent's folder, and remove those of agents on this host that were killed."""
    prefix = "condor-hooks.%s." % host
    for name in (name for name in os.listdir(parent) if name.startswith(prefix)):
        folder = os.path.join(parent, name)
        with contextlib.suppress(OSError), open(os.path.join(folder, "lock"), "r+b") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.lstat(folder).st_uid == os.getuid():
                discard(folder)
    folder = tempfile.mkdtemp(prefix=prefix, dir=parent)
    with contextlib.suppress(OSError):  # without locks, the folder is merely never swept
        descriptor, path = tempfile.mkstemp(dir=folder)
        fcntl.flock(descriptor, fcntl.LOCK_EX)  # held for as long as this process lives
        os.rename(path, os.path.join(folder, "lock"))
    return folder


def main() -> None:
    """usage: agent.pyz ALLOCATION_FOLDER [HOST]"""
    directory, allocation = os.path.split(os.path.abspath(sys.argv[1]))
    host = sys.argv[2] if len(sys.argv) > 2 else os.uname().nodename.split(".")[0]
    logging.basicConfig(level=logging.INFO, format="%(asctime)s " + host + ": %(message)s")
    os.umask(0o022)
    os.chdir("/")
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with open(os.path.join(directory, allocation, layout.SETTINGS), "rb") as source:
        settings = codec.unseal(AgentSettings, source.read())
    parent = os.path.expandvars(native(settings.scratch)) or os.environ.get("TMPDIR") or "/tmp"
    scratch = _claim_scratch(os.path.realpath(parent), host)
    try:
        tools = Tools(os.path.join(scratch, "bin"), find_container_runtime(settings.container_runtime))
        os.mkdir(tools.bin)
        chirp = pkgutil.get_data("condor_hooks.node", "condor_chirp.sh") or b""
        publish(os.path.join(tools.bin, "condor_chirp"), [chirp], 0o755)
        Agent(Place(directory, NodeId(allocation, host), scratch, settings, tools)).run()
    finally:
        discard(scratch)
