"""One job on a connected node, as its starter's wrapper sees it: its limits, its outcome and the agent's notes."""

import array
import contextlib
import os
import re
import resource
import time
from typing import Dict, Iterator, List, Optional, Sequence, Set

from condor_hooks.agent import processes
from condor_hooks.agent.connected import setup
from condor_hooks.agent.connected.starter_folder import StarterFolder, open_fifo, read_waiting
from condor_hooks.agent.errors import AttemptError, JobError, NodeError
from condor_hooks.agent.limits import cores
from condor_hooks.agent.limits.disk import DiskLimit
from condor_hooks.agent.limits.memory import MemoryLimit
from condor_hooks.agent.limits.scratch import ScratchGauge
from condor_hooks.common import codec
from condor_hooks.common.files import remove_tree, write_atomically
from condor_hooks.common.text import bytes_of, plain, quoted
from condor_hooks.protocol import disk_request, starter_log
from condor_hooks.protocol.life_cycle import OVER_DISK, OVER_MEMORY
from condor_hooks.protocol.messages import (
    EXITED,
    HOLD,
    IDENTITY,
    RETRY,
    SIGNALLED,
    STOPPED,
    ConnectedJob,
    Outcome,
    Usage,
)

_NOTE_ROOM = 8 << 10
_SPARED_KB = 64 << 10
# For the starter's transfers and their plugins. A job could pose as these, so they cannot go uncounted.
_TRANSFER_MB = 512
_OF_POD_DISK = 0.8  # No write fails at a pod's limit. The kubelet evicts the pod, and its jobs would rerun for ever.
_HOLD_TIME = 60  # If the job has not gone by then, it is evicted.
_REPORT_TIME = 5  # For a starter to tell its shadow of a failed transfer.
_EVENT = re.compile(r"(?:ended (-?[0-9]{1,3}) ([0-9]{1,12}) ([0-9]{1,12})|unstartable ([0-9]{1,3}) (.*))\Z")


def note_failure(node: str, reason: str) -> None:
    """Tell the agent that a starter could not run, which counts against the node."""
    outcome = Outcome(RETRY, reason=plain(reason[:1000]))
    _write_note(_note_path(node) + ".failed", ConnectedJob("", {}, 0, 0.0, outcome=outcome))


def admits(node: str, settings: setup.Setup, folder: StarterFolder) -> bool:
    """A pod that cannot keep jobs apart serves one user. START says so too, but two can match before it knows."""
    if settings.has_mounts or not settings.is_pod:
        return True
    user = _text(_attributes(folder.read("job.ad")).get("user", ""))
    return bool(user) and setup.only_user(node, user) == user


class Claim:
    def __init__(
        self,
        node: str,
        settings: setup.Setup,
        folder: StarterFolder,
        cpus: Set[int],
        own: Set[int],
        starters: Sequence[int],
    ) -> None:
        """`own` are the processes that the job cannot trace, and `starters` those of them that are condor_starter."""
        self._node, self._settings, self._folder, self._cpus = node, settings, folder, cpus
        self._own, self._starters = own, starters
        machine_ad = folder.read("machine.ad")
        write_atomically(folder.path + "/.machine.ad", [bytes_of(machine_ad)])  # For the agent.
        slot, job = _attributes(machine_ad), _attributes(folder.read("job.ad"))
        self._slot = slot["name"]
        identity = {name: _text(job[name.lower()]) for name in IDENTITY if job.get(name.lower(), "")[:1] == '"'}
        self._record = ConnectedJob(_text(job.get("globaljobid", "")), identity, int(slot["cpus"]), time.monotonic())

        scratch, disk_kb = ScratchGauge.attach(node), int(slot["disk"])
        part = self._record.cpus / float(slot["totalcpus"])
        share_kb = max(disk_kb, int(scratch.room * part) >> 10)
        numbers = {name: int(value) for name, value in job.items() if re.match(r"[0-9]{1,18}\Z", value)}
        is_stated = disk_request.is_stated(lambda name: numbers.get(name.lower()))
        limit_kb = disk_kb if settings.enforce_disk and is_stated else None
        if settings.has_pod_disk and limit_kb is None:
            limit_kb = max(disk_kb, int(_OF_POD_DISK * int(slot["totaldisk"]) * part))
        folders = [folder.writable, *folder.temporary.values()]
        self._disk = DiskLimit(folders, scratch, share_kb, limit_kb, self._job_processes)
        self._memory = MemoryLimit(int(slot["memory"]), settings.enforce_memory)
        self._shared_memory = _open_shared_memory(self._job_processes()) if settings.has_mounts else None
        self._next_measurement = time.monotonic() + min(1, settings.disk_interval)

        self._has_started = False
        self._ending: Optional[Outcome] = None  # What the job's wrapper has said.
        self._verdict: Optional[Outcome] = None  # Why the job was stopped.
        self.evict_at = float("inf")  # From then on the starter should be shut down fast, which requeues the job.
        self._notes = _note_path(node)
        self.samples = open_fifo(self._notes + ".samples")
        write_atomically(self._notes + ".room", [bytes(_NOTE_ROOM)])  # The disk may be full when the job ends.
        _write_note(self._notes + ".began", self._record)

    def follow(self, events: Sequence[str]) -> None:
        """Take in what the job's wrapper and the agent have sent, and stop the job if it must not go on."""
        sample = {*array.array("i", read_waiting(self.samples))} - self._own
        if self._verdict is not None:
            if sample:
                self._kill_job()
            return
        try:
            self._check_disk(has_ended=False)
            if sample - {0}:
                job = processes.read_all(sample)
                cores.keep_on(self._cpus, job)
                if not self._has_result():
                    self._memory.check_kills(job)
                with self._holding_with(OVER_MEMORY):
                    self._memory.check_size(job, 0 if self._has_started and self._ending is None else _TRANSFER_MB)
                    self._check_shared_memory()
            for event in events:
                self._apply(event)
        except AttemptError as error:
            self._verdict = Outcome(error.kind, reason=plain(str(error)[:900]))
            self.evict_at = time.monotonic() + (_HOLD_TIME if isinstance(error, JobError) else 0)
            self._kill_job()

    def hasten_vacating(self) -> None:
        """After a transfer that holds the job, a starter of HTCondor 23 can wait out its vacate time for the shadow."""
        if self._failed_transfer():
            self.evict_at = min(self.evict_at, time.monotonic() + _REPORT_TIME)

    def close(self, events: Sequence[str]) -> None:
        if "evicted" in events:
            self._apply("evicted")
        outcome = self._verdict or self._failed_transfer() or self._ending
        outcome = outcome or Outcome(STOPPED, reason="its starter has ended without a result")
        used = resource.getrusage(resource.RUSAGE_CHILDREN)
        usage = Usage(used.ru_utime, used.ru_stime, used.ru_maxrss, self._disk.peak_kb)
        seconds = round(time.monotonic() - self._record.began, 3)
        with contextlib.suppress(OSError):
            with open(self._notes + ".room", "r+b") as note:
                note.write(codec.seal(self._record._replace(seconds=seconds, usage=usage, outcome=outcome)))
                note.truncate()
            os.rename(self._notes + ".room", self._notes + ".ended")
        remove_tree(self._notes + ".samples")
        if self._verdict is not None:
            self._tell_startd("undefined")

    def _failed_transfer(self) -> Optional[Outcome]:
        reason = starter_log.hold_reason(self._folder.log()[1])
        return Outcome(HOLD, reason=reason, service="file transfer") if reason else None

    def _has_result(self) -> bool:
        """The job's output is then whole, and on its way."""
        return self._ending is not None and self._ending.kind != STOPPED

    def _kill_job(self) -> None:
        """The starter must not see the job end yet, so its own children are spared, unless they are the excess."""
        job = self._job_processes()
        spared = [process for process in job if process.parent in self._starters and process.rss_kb < _SPARED_KB]
        processes.kill({*job} - {*spared})

    def _apply(self, event: str) -> None:
        found = _EVENT.match(event)
        if event == "started":
            self._has_started, self._ending = True, None
        elif event == "evicted":
            self._ending = Outcome(STOPPED, reason="its starter has evicted it")
        elif found and found.group(4):
            number = int(found.group(4))
            with self._holding_with(number):
                raise JobError(
                    "Failed to execute '%s': (errno=%d: '%s')" % (found.group(5), number, os.strerror(number))
                )
        elif found and self._ending is None:
            code, milliseconds, largest_kb = map(int, found.groups()[:3])
            self._check_disk(has_ended=True)
            with self._holding_with(OVER_MEMORY):
                self._memory.check_end(largest_kb)
            self._ending = Outcome(SIGNALLED if code < 0 else EXITED, abs(code), seconds=milliseconds / 1000)
            self._folder.answer()

    def _check_shared_memory(self) -> None:
        """The job's /dev/shm was made before its slot was known, and so has the size of the node's memory."""
        if self._shared_memory is not None and self._settings.enforce_memory:
            status = os.statvfs(self._shared_memory)
            self._memory.check_use((status.f_blocks - status.f_bfree) * status.f_frsize // 1024)

    def _check_disk(self, has_ended: bool) -> None:
        with self._holding_with(OVER_DISK):
            try:
                self._disk.check_room(has_ended)
            except NodeError:
                if not self._has_result():
                    raise
            if time.monotonic() >= self._next_measurement:
                self._disk.measure()
                self._next_measurement = time.monotonic() + self._settings.disk_interval
                self._disk.check_limit()

    @contextlib.contextmanager
    def _holding_with(self, subcode: int) -> Iterator[None]:
        try:
            yield
        except JobError as error:
            self._tell_startd(
                "[Time = %d; SubCode = %d; Reason = %s]" % (time.time(), subcode, quoted(str(error)[:900]))
            )
            raise

    def _tell_startd(self, hold: str) -> None:
        """Each slot has an ad of its own, which is short enough to pass the pipe in one piece."""
        ad = "SlotMergeConstraint = TARGET.Name == %s\nCondorHooksHold = %s\n- %s\n"
        with contextlib.suppress(OSError):
            pipe = os.open(self._node + "/holds", os.O_WRONLY | os.O_NONBLOCK)
            with open(pipe, "wb") as holds:
                holds.write(bytes_of(ad % (self._slot, hold, _text(self._slot).partition("@")[0])))

    def _job_processes(self) -> List[processes.Process]:
        return [process for process in processes.ProcessTable().job(os.getpid()) if process.pid not in self._own]


def _open_shared_memory(inside: Sequence[processes.Process]) -> int:
    """The job's /dev/shm, by way of a process in the confinement, such as the waiting hook."""
    for process in inside:
        with contextlib.suppress(OSError):
            return os.open("/proc/%d/root/dev/shm" % process.pid, os.O_RDONLY)
    raise NodeError("The job's /dev/shm cannot be watched")


def _attributes(ad: str) -> Dict[str, str]:
    return {name.lower(): value for name, value in re.findall(r"(?m)^(\w+) = (.*)$", ad)}


def _text(literal: str) -> str:
    return literal[1:-1][:255]


def _note_path(node: str) -> str:
    return "%s/notes/%d%07d" % (node, time.time(), os.getpid())


def _write_note(path: str, job: ConnectedJob) -> None:
    """The agent reports these notes to the bridge, which keeps the accounts and rests a node that fails its jobs."""
    with contextlib.suppress(OSError):
        codec.write(path, job)
