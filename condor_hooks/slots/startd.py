"""One node's condor_startd. All that is known of it lies in its folder, so that a later supervisor can adopt it."""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import time
from collections.abc import Iterable
from pathlib import Path

from condor_hooks.common import codec
from condor_hooks.common.errors import Refused
from condor_hooks.common.files import remove_tree, write_atomically
from condor_hooks.common.text import bytes_of, quoted
from condor_hooks.condor import processes
from condor_hooks.condor.processes import Process
from condor_hooks.config.settings import Bridge
from condor_hooks.hook.holds import HOLD_REQUEST, StartdHold
from condor_hooks.hook.interruption import STOP_FAST, STOP_REASON
from condor_hooks.protocol import readiness
from condor_hooks.services.attributes import of_services
from condor_hooks.slots.configuration import Host, render, url_schemes
from condor_hooks.slots.folder import count_starters, read_pid_file
from condor_hooks.slots.records import SETTLE, WAITING_TO_SHUT_DOWN, Slot

log = logging.getLogger(__name__)
_RESTART_DELAY = 10
_LONGEST_TURN = 60  # A job that takes longer to leave waits for its node or its shadow.
_EVICTIONS = {"": signal.SIGQUIT, "graceful": signal.SIGTERM}
_HOLDS_AT_ONCE = 64  # These fit into the pipe.
# The stages of a shutdown: each signal, and how long the startd then has. The first must outlast a job's vacate time.
_SHUTDOWN = ((signal.SIGTERM, 1800), (signal.SIGQUIT, 60), (signal.SIGKILL, float("inf")))


def record_process(folder: Path, process: Process) -> None:
    write_atomically(str(folder / "pid"), [b"%d %d\n" % (process.pid, process.started)], 0o644)


def recorded_process(folder: Path) -> int | None:
    """The pid of the folder's startd, if that still runs."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, ValueError):
        pid, started = read_pid_file(folder)
        if (process := processes.find(pid)) and process.started == started:
            return pid
    return None


def end_orphans(folders: Iterable[Path], patient: bool) -> bool:
    """End dead startds' starters and hooks, whose uids will be used again. Returns whether there were any."""
    marks = {f"CONDOR_CONFIG={folder}/condor_config" for folder in folders}
    orphans = [process for process in processes.running() if marks.intersection(process.words("environ"))]
    for orphan in orphans:
        if not patient or orphan.name in ("condor_starter", "cat"):
            _signal(orphan.pid, signal.SIGQUIT if patient else signal.SIGKILL)
    return bool(orphans)


class Startd:
    def __init__(self, folder: Path, host: Host) -> None:
        """Take charge of a slot's folder, and of the startd that may be running there."""
        self.slot: Slot | None = None  # as it was last configured
        self.uids = {int(name) for name in os.listdir(folder / "hooks")}
        self._folder, self._logs, self._host = folder, host.logs / folder.name, host
        self._pid = recorded_process(folder)
        self._invalidation: int | None = None  # the pid of condor_advertise
        self._configuration = ""
        self._holds: dict[int, str] = {}  # by the pid of the starter
        self._stage = -1  # of the shutdown
        self._due = 0.0  # the next start, or the next stage
        self._orphaned_at: float | None = None
        self._retiring_since: float | None = None
        self._turn_ends = 0.0
        self._readiness = os.open(folder / "readiness", os.O_RDWR | os.O_NONBLOCK)

    @property
    def stopping(self) -> bool:
        return self._stage >= 0

    @property
    def leaving_jobs(self) -> int:
        """Those that the slot's stop keeps busy."""
        return count_starters(self._folder) if time.monotonic() < self._turn_ends else 0

    def configure(self, bridge: Bridge, host: Host, slot: Slot, force: bool = False) -> None:
        """Reconfigure the startd if its configuration has changed, and tell it whether to take jobs."""
        text = render(bridge, host, slot)
        if text != self._configuration or force:
            write_atomically(str(self._folder / "schemes"), [",".join(url_schemes(bridge, slot)).encode()], 0o644)
            write_atomically(str(self._folder / "condor_config"), [bytes_of(text)], 0o644)
            if not self.stopping:
                _signal(self._pid, signal.SIGHUP)
        self.slot, self._configuration = slot, text
        self.tell_readiness(slot)

    def stop(self, reason: str, fast: bool = False) -> None:
        """Evict the jobs, whose logs get the reason."""
        if not self.stopping:
            self._tell_hooks(STOP_REASON, f"The slot was stopped: {reason}")
            self._turn_ends = time.monotonic() + _LONGEST_TURN
        if self._stage < int(fast):
            self._enter_stage(int(fast))

    def await_stop(self, reason: str) -> None:
        """Take no more jobs, unless the slot is configured again."""
        self.slot = self.slot and self.slot._replace(problem=reason)
        self.tell_readiness(self.slot)

    def retire(self) -> None:
        """Take no more jobs, and stop after the last. It must be called until then.

        The startd's own peaceful shutdown is a command that only the administrators of its pool may give.
        """
        if self._retiring_since is None:
            self._retiring_since = time.monotonic()
            self.tell_readiness(self.slot)
        if not self.stopping and time.monotonic() - self._retiring_since > SETTLE and not count_starters(self._folder):
            self.stop(WAITING_TO_SHUT_DOWN)

    def step(self) -> bool:
        """Keep the process running, or go on with its shutdown. Returns False once all is cleaned up."""
        self._serve_evictions()
        if self._pid is not None and (status := self._exit_status(self._pid)) is not None:
            if not self.stopping:
                folder = self._folder
                log.error("ERROR: the startd of %s has ended: see %s and %s/stderr", folder.name, self._logs, folder)
                self._tell_hooks(STOP_REASON, "The slot's startd on the bridge has died")
                self._tell_hooks(STOP_FAST)
            self._pid, self._orphaned_at = None, time.monotonic() if status else None
        if self._orphaned_at is not None:
            if end_orphans([self._folder], patient=time.monotonic() - self._orphaned_at < _RESTART_DELAY):
                return True
            self._orphaned_at = None
        if self.stopping and self._pid is None:
            return self._clean_up()
        if time.monotonic() >= self._due:
            if self.stopping:
                self._enter_stage(self._stage + 1)
            elif self._pid is None and self.slot is not None:
                self._start(self.slot)
        return True

    def _start(self, slot: Slot) -> None:
        self._due = time.monotonic() + _RESTART_DELAY
        for name in (STOP_REASON, STOP_FAST):
            (self._folder / name).unlink(missing_ok=True)
        self._pid = self._spawn(self._host.startd, "-f")
        self.tell_readiness(slot)
        try:
            if process := processes.find(self._pid):
                record_process(self._folder, process)
        except OSError:  # no later supervisor could adopt it
            _signal(self._pid, signal.SIGKILL)
            raise

    def _exit_status(self, pid: int) -> int | None:
        """None while the startd runs. The status of an adopted one that is not our child counts as a failure."""
        try:
            ended, status = os.waitpid(pid, os.WNOHANG)
        except ChildProcessError:
            return None if recorded_process(self._folder) else -1
        return status if ended else None

    def tell_readiness(self, slot: Slot | None) -> None:
        problem = slot.problem if slot and self._retiring_since is None else WAITING_TO_SHUT_DOWN
        attributes = (slot.attributes if slot else None) or of_services({}, [])
        holds = "; ".join([*self._holds.values()][:_HOLDS_AT_ONCE])
        readiness.publish(self._readiness, problem, {**attributes, "CondorHooksHolds": f"[{holds}]"})

    def _tell_hooks(self, name: str, text: str = "") -> None:
        with contextlib.suppress(OSError):  # a slot must stop on a full disk too
            write_atomically(str(self._folder / name), [bytes_of(text)], 0o644)

    def _clean_up(self) -> bool:
        """Returns whether that is still under way."""
        if self._invalidation is None:
            # A startd that was killed, or that exits with an update under way, leaves its slots in the collector.
            host, _, allocation = self._folder.name.rpartition("-")
            query = self._folder / "invalidation"
            with contextlib.suppress(OSError):
                query.write_text(
                    'MyType = "Query"\nTargetType = "Machine"\n'
                    f'Requirements = CondorHooksAllocation == "{allocation}" && CondorHooksNode == "{host}"\n'
                )
            self._invalidation = self._spawn(self._host.advertise, "INVALIDATE_STARTD_ADS", str(query))
        if not os.waitpid(self._invalidation, os.WNOHANG)[0]:
            return True
        os.close(self._readiness)
        remove_tree(str(self._folder))
        with contextlib.suppress(OSError):
            os.utime(self._logs)  # they are kept for some days from now
        return False

    def _serve_evictions(self) -> None:
        """Shut down the starters whose hooks ask for it, or have their jobs held.

        A fast shutdown requeues a job and transfers nothing. A graceful one takes a checkpoint along.
        """
        holds = {pid: hold for pid, hold in self._holds.items() if processes.find(pid)}
        for request in os.scandir(self._folder / "evictions"):
            with contextlib.suppress(OSError, ValueError, KeyError, Refused):
                pid, _, kind = request.name.partition(".")
                starter, asker = processes.find(int(pid)), request.stat(follow_symlinks=False).st_uid
                sandbox = self._folder / "execute" / f"dir_{int(pid)}"
                owners = {folder.lstat().st_uid for folder in (sandbox, sandbox / "scratch") if folder.exists()}
                if asker in owners and starter and starter.parent == self._pid:
                    if kind == "hold":
                        holds[starter.pid] = self._read_hold(asker)
                    else:
                        _signal(starter.pid, _EVICTIONS[kind])
            remove_tree(request.path)
        if holds != self._holds:
            self._holds = holds
            self.tell_readiness(self.slot)

    def _read_hold(self, uid: int) -> str:
        """An attribute for CondorHooksHolds. The file is a job's uid's, and this process is root."""
        path = self._folder / "hooks" / str(uid) / HOLD_REQUEST
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            hold = codec.unseal(StartdHold, file.read(10000) or b"")
        ad = f"[Time = {int(time.time())}; SubCode = {hold.subcode}; Reason = {quoted(hold.reason[:500])}]"
        return f"slot1_{uid - min(self.uids) + 1} = {ad}"

    def _enter_stage(self, stage: int) -> None:
        number, seconds = _SHUTDOWN[stage]
        self._stage, self._due = stage, time.monotonic() + seconds
        if number != signal.SIGTERM:
            self._tell_hooks(STOP_FAST)
        _signal(self._pid, number)

    def _spawn(self, program: str, *arguments: str) -> int:
        # Without the master's inheritance, the startd does not take our parent for its own.
        environment = {
            name: value
            for name, value in os.environ.items()
            if name not in ("CONDOR_INHERIT", "CONDOR_PRIVATE_INHERIT", "CONDOR_PARENT_ID")
            and (not name.upper().startswith("_CONDOR_") or name.startswith("_CONDOR_ANCESTOR_"))
        }
        return os.posix_spawn(
            program,
            [os.path.basename(program), *arguments],
            {**environment, "CONDOR_CONFIG": f"{self._folder}/condor_config"},
            file_actions=[
                (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
                (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0),
                (os.POSIX_SPAWN_OPEN, 2, f"{self._folder}/stderr", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644),
            ],
            setsigmask={signal.SIGHUP},  # until the startd has its handlers, a reconfiguration would kill it
            setsigdef={signal.SIGPIPE, signal.SIGXFSZ},  # which Python ignores
        )


def _signal(pid: int | None, number: int) -> None:
    if pid is not None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)
