"""Runs the private pool on an allocation's first node, after the site's prologue and inside any STARTD_IMAGE.

If one of its daemons ends, so does the pool. The jobs that have no result are then idle again at home.
"""

import contextlib
import logging
import math
import os
import signal
import subprocess
import threading
import time
from typing import Dict, List, Optional, Set

from condor_hooks.agent import processes
from condor_hooks.agent.connected import launcher
from condor_hooks.agent.errors import NodeError
from condor_hooks.agent.lumberjack import job_queue
from condor_hooks.agent.lumberjack.results import ResultWriter
from condor_hooks.agent.lumberjack.run_folder import PoolSetup, Pulse, RunFolder
from condor_hooks.common import codec
from condor_hooks.common.errors import Refused
from condor_hooks.common.files import read_end, remove_tree, write_atomically
from condor_hooks.protocol import batch

log = logging.getLogger(__name__)
_STEP, _PULSE = 1.0, 2.0
_START_TIME, _TOOL_TIME = 120, 120
_SLOWEST_UPLOAD = 30  # The seconds between two signs that the batch is on its way.
_IDS_AT_ONCE = 1000
_WAITING = ("1", "5")  # Values of JobStatus.


def main(arguments: List[str]) -> None:
    node, release = arguments
    logging.basicConfig(level=logging.INFO, format="%(asctime)s pool: %(message)s")
    processes.adopt_orphans()
    launcher.use_configuration(node + "/pool", release)
    PrivatePool(node + "/pool", release).run()


class PrivatePool:
    def __init__(self, folder: str, release: str) -> None:
        self._folder, self._release = folder, release
        self._setup = codec.read(PoolSetup, folder + "/setup")
        self._run = RunFolder(self._setup.run)
        self._results = ResultWriter(self._run, folder + "/history")
        self._daemons: Dict[str, "subprocess.Popen[bytes]"] = {}
        self._collector, self._is_busy, self._ending = "", False, ""
        self._is_stopping, self._has_ended = False, threading.Event()
        self._last_busy = time.monotonic()
        for number in (*processes.ENDING_SIGNALS, signal.SIGQUIT):
            signal.signal(number, lambda *_: setattr(self, "_is_stopping", True))
        write_atomically(folder + "/pid", [b"%d" % os.getpid()])

    def run(self) -> None:
        pulses = threading.Thread(target=self._send_pulses, daemon=True)
        try:
            self._start_central_manager()
            pulses.start()
            self._ending = self._load() or self._serve()
        except (NodeError, OSError, Refused) as error:
            self._ending = "the private pool has failed: %s" % error
        log.info("ending: %s", self._ending)
        self._close()
        self._has_ended.set()
        if pulses.is_alive():
            pulses.join()
        self._run.write(Pulse(0, "", False, self._ending))

    def _start_central_manager(self) -> None:
        for name in ("history", "log", "spool", "tokens"):
            os.mkdir(os.path.join(self._folder, name))
        write_atomically(self._folder + "/key", [os.urandom(32).hex().encode()])
        token = self._tool("condor_token_create", "-identity", "condor@" + job_queue.DOMAIN).encode()
        for path in (self._folder + "/tokens/pool", self._run.token):
            write_atomically(path, [token])
        os.environ["_CONDOR_COLLECTOR_HOST"] = "$(FULL_HOSTNAME):0"
        self._collector = os.environ["_CONDOR_COLLECTOR_HOST"] = self._start("collector")

    def _load(self) -> str:
        """Waits for the batch, and starts the schedd on it. Returns why the pool ends instead, if it does."""
        index: Optional[batch.Index] = None
        size, grown = 0, -math.inf
        while index is None:
            arrived = self._arrived()
            size, grown = arrived, grown if arrived == size else time.monotonic()
            self._is_busy = time.monotonic() - grown < _SLOWEST_UPLOAD
            with contextlib.suppress(OSError, Refused):
                index = codec.read(batch.Index, os.path.join(self._run.batch, batch.INDEX))
            ending = "" if index else self._pause("no batch has arrived")
            if ending:
                return ending
        self._is_busy = True
        wanted = self._wanted()
        jobs = job_queue.unpack(self._run, index, lambda job: wanted is None or job in wanted)
        self._results.parts = job_queue.write(self._folder + "/spool/job_queue.log", self._run, jobs)
        log.info("%d jobs are in the queue", len(self._results.parts))
        self._daemons["negotiator"] = self._spawn("negotiator")
        self._start("schedd")
        self._last_busy = time.monotonic()
        return ""

    def _arrived(self) -> int:
        """The bytes of the batch so far."""
        with contextlib.suppress(OSError):
            return sum(entry.stat().st_size for entry in os.scandir(self._run.batch) if entry.is_file())
        return 0

    def _serve(self) -> str:
        next_look = next_bundle = 0.0
        while True:
            now = time.monotonic()
            if now >= next_look:
                states = self._look()
                next_look = now + 20 * (time.monotonic() - now)  # A long queue is costly to list.
                if states == {} and not (self._results.write(with_unfinished=True) or self._results.is_behind):
                    return "its batch is finished"
            if now >= next_bundle and self._results.write(with_unfinished=True):
                self._last_busy, next_bundle = now, now + self._setup.interval
            ending = self._pause("none of its jobs has run")
            if ending:
                return ending

    def _look(self) -> Optional[Dict[str, str]]:
        """Remove the jobs that are no longer wanted. Returns the status of each, unless the schedd is too busy."""
        try:
            states = dict(
                line.split() for line in self._tool("condor_q", "-allusers", "-af:j", "JobStatus").splitlines()
            )
            wanted = self._wanted()
            unwanted = [job for job in states if wanted is not None and job not in wanted and states[job] != "3"]
            for start in range(0, len(unwanted), _IDS_AT_ONCE):
                self._tool("condor_rm", *unwanted[start : start + _IDS_AT_ONCE])
        except NodeError as error:
            log.warning("%s", error)
            return None
        self._is_busy = any(state not in _WAITING for state in states.values())
        return states

    def _wanted(self) -> Optional[Set[str]]:
        with contextlib.suppress(OSError, Refused):
            return {*codec.read(batch.Wanted, os.path.join(self._run.batch, batch.WANTED)).jobs} - self._results.earlier
        return None

    def _pause(self, idleness: str) -> str:
        """Returns why the pool ends, if it does."""
        time.sleep(_STEP)
        if self._is_stopping:
            return "the allocation is ending"
        for name, daemon in self._daemons.items():
            if daemon.poll() is not None:
                raise NodeError(self._death(name))
        if self._is_busy:
            self._last_busy = time.monotonic()
        is_idle = time.monotonic() - self._last_busy > self._setup.idle_timeout
        return "%s for %g s" % (idleness, self._setup.idle_timeout) if is_idle else ""

    def _close(self) -> None:
        """A hold in the allocation's last moments may be an effect of its end, so such a job has no result."""
        self._results.write(with_unfinished=not self._is_stopping)
        processes.kill_descendants()
        self._results.write(with_unfinished=False)
        with contextlib.suppress(OSError):
            self._results.close()
        for path in (self._run.work, self._run.token):
            remove_tree(path)

    def _send_pulses(self) -> None:
        serial = 0
        while serial == 0 or not self._has_ended.wait(_PULSE):
            serial += 1
            self._run.write(Pulse(serial, self._collector, self._is_busy))

    def _start(self, name: str) -> str:
        """Returns the daemon's address."""
        daemon = self._daemons[name] = self._spawn(name)
        if not processes.wait_for_file(os.path.join(self._folder, name), daemon, _START_TIME):
            raise NodeError(self._death(name))
        return read_end(os.path.join(self._folder, name)).partition("\n")[0]

    def _spawn(self, name: str) -> "subprocess.Popen[bytes]":
        return subprocess.Popen(["%s/sbin/condor_%s" % (self._release, name), "-f"], stdin=subprocess.DEVNULL)

    def _death(self, name: str) -> str:
        logs = {"collector": "CollectorLog", "negotiator": "NegotiatorLog", "schedd": "SchedLog"}
        lines = read_end(os.path.join(self._folder, "log", logs[name])).splitlines()
        return "its %s has ended: %s" % (name, " ".join(lines[-2:])[-300:] or "it wrote no log")

    def _tool(self, name: str, *arguments: str) -> str:
        argv = ["%s/bin/%s" % (self._release, name), *arguments]
        try:
            done = subprocess.run(argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE, timeout=_TOOL_TIME, check=False)
        except subprocess.TimeoutExpired:
            raise NodeError("%s got no answer" % name) from None
        if done.returncode:
            raise NodeError("%s failed: %s" % (name, " ".join(done.stderr.decode("ascii", "replace").split())[:300]))
        return done.stdout.decode("ascii", "replace")
