"""The process that sees one attempt through, from its input archive to its output archive."""

import functools
import logging
import os
import resource
import signal
import time
from typing import Any, Callable, Dict, Iterator, List, NamedTuple, Optional, Tuple, TypeVar

from condor_hooks.agent import Failure, JobFault, NodeFault, ServiceFault, processes, routes, tunnels
from condor_hooks.agent.chirp import ChirpServer
from condor_hooks.agent.cvmfs import View
from condor_hooks.agent.depot import Depot
from condor_hooks.agent.description import free_bytes
from condor_hooks.agent.errands import Errands
from condor_hooks.agent.gpus.meter import Mark, Meter
from condor_hooks.agent.launch import Launch, Tools
from condor_hooks.agent.pipe import Instruction, Pipe, readable
from condor_hooks.agent.sandbox import CHIRP_CONFIG, Sandbox
from condor_hooks.common import codec
from condor_hooks.common.errors import Damaged, Refused
from condor_hooks.common.files import remove_tree, write_atomically
from condor_hooks.protocol.archive import Archive
from condor_hooks.protocol.layout import NodeId
from condor_hooks.protocol.messages import (
    ENDED,
    PACKED,
    RECEIVED,
    STARTED,
    STOPPED,
    AgentSettings,
    Blob,
    Changes,
    Job,
    Order,
    Outcome,
    Progress,
    Tail,
    TransferResult,
    Usage,
)
from condor_hooks.protocol.tunnel import FRONTIER

T = TypeVar("T")
log = logging.getLogger(__name__)
FULL = 1 << 20  # a filesystem with less room than this counts as full
_TAIL_REPEATS = 3  # looks for which an unchanged tail is still sent, in case a report is lost
_PROBE_TIME = 30
_LATE_BEATS = 3  # heartbeats for which a missing or damaged archive may yet appear whole


class Place(NamedTuple):
    """Where the agent runs."""

    directory: str  # the rendezvous directory
    node: NodeId
    scratch: str
    settings: AgentSettings
    tools: Tools
    meter: Optional[Meter] = None


class _Abandoned(Exception):
    """The attempt is no longer wanted, or the allocation is ending."""


class Shepherd:
    def __init__(self, place: Place, attempt: str, order: Order, agent: Pipe[Instruction]) -> None:
        self._place, self._attempt, self._order, self._agent = place, attempt, order, agent
        self._sandbox = Sandbox(os.path.join(place.scratch, attempt))
        self._late = _LATE_BEATS * place.settings.heartbeat_interval
        self._depot = Depot(place.directory, attempt, self._late)
        self._progress = Progress()
        self._steps = {RECEIVED: time.monotonic()}
        self._memory_kb = self._disk_kb = 0
        self._credentials_serial = 0
        self._scratch_was_full = False
        self._cvmfs: Optional[View] = None
        self._gpus: Mark = {}
        self._signals: Dict[int, float] = {}
        self._starts: List[int] = []
        self._tails: Dict[int, Tuple[Optional[Tail], int]] = {}
        self._wakeup, self._alarm = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(self._alarm)
        for number in (signal.SIGCHLD, signal.SIGCONT, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda number, _: self._signals.update({number: time.monotonic()}))

    def run(self) -> None:
        processes.adopt_orphans()
        try:
            try:
                outcome = self._run()
            except Failure as failure:
                kind = NodeFault.kind if self._was_cramped() else failure.kind
                outcome = Outcome(kind, reason=str(failure)[:1000], service=failure.service)
            except OSError as error:
                outcome = Outcome(NodeFault.kind, reason=str(error)[:1000])
            self._wait_out_ending()
            self._agent.send(self._progress._replace(outcome=outcome, steps=self._steps))
        except (_Abandoned, ConnectionError):
            remove_tree(self._shared(self._place.node.output(self._attempt)))
        finally:
            self._end_processes()
            remove_tree(self._sandbox.home)

    def _run(self) -> Outcome:
        job = self._receive(self._place.node.input(self._attempt), self._order.input, self._sandbox.unpack)
        self._disk_kb = job.disk_kb
        inputs = job.routes.inputs if job.routes else {}
        size = sum(fetched.size for fetched in inputs.values())
        if size > max(job.disk_kb * 1024, free_bytes(self._place.scratch) - FULL):
            raise JobFault("The inputs from URLs, %d MiB, do not fit on the node. Raise request_disk." % (size >> 20))
        for name, fetched in inputs.items():
            self._stage_in(name, fetched)
        self._sandbox.catalog()
        if self._order.stop:
            return Outcome(STOPPED)
        errands = Errands(self._depot, self._sandbox.scratch, job.routes, lambda: os.write(self._alarm, b"\0"))
        chirp = ChirpServer(job.policy.chirp_attributes, errands.start)
        write_atomically(self._sandbox.path(CHIRP_CONFIG), [chirp.config])
        self._starts = [self._sandbox.size(name) if job.append else 0 for name in (job.stdout, job.stderr)]
        self._supply(job)
        launch = Launch(job, self._sandbox, self._place.tools, self._cvmfs)
        self._steps[STARTED] = time.monotonic()
        self._gpus = self._place.meter.mark(job.gpus or ()) if self._place.meter else {}
        try:
            status = self._watch(job, launch, chirp, errands)
        finally:
            self._steps[ENDED] = time.monotonic()
            self._end_processes()
            errands.close()
            self._look(job, chirp)
            used = resource.getrusage(resource.RUSAGE_CHILDREN)
            usage = self._progress.usage._replace(
                user_cpu=used.ru_utime, system_cpu=used.ru_stime, memory_kb=used.ru_maxrss
            )
            self._progress = self._progress._replace(usage=usage, stdout=None, stderr=None, stages=None)
        if self._was_cramped():
            # Whatever its exit code says, the job may have lost writes, and through no fault of its own.
            raise NodeFault("The node's scratch space filled up while the job ran")
        if self._order.stop:
            # HTCondor sends nothing to a URL when it evicts a job.
            return Outcome(STOPPED, output=self._deliver(job._replace(routes=None)) if job.output_on_stop else None)
        kind, code = launch.ending(status)
        return Outcome(kind, code, seconds=self._steps[ENDED] - self._steps[STARTED], output=self._deliver(job))

    def _supply(self, job: Job) -> None:
        """The slot has said that the job's services work, but some time ago."""
        supplies = job.supplies
        if supplies is None:
            return
        if supplies.frontier_port:
            problem = tunnels.probe(supplies.frontier_port, supplies.probe_url, _PROBE_TIME)
            if problem:
                raise ServiceFault(FRONTIER, "The job needs frontier, and %s" % problem)
        if supplies.cvmfs is not None:
            self._cvmfs = View(supplies.cvmfs, os.path.join(self._sandbox.home, "cvmfs"))

    def _end_processes(self) -> None:
        if self._cvmfs is not None:
            self._cvmfs.close()
            self._cvmfs = None
        processes.kill_descendants()

    def _was_cramped(self) -> bool:
        """Whether the scratch space has been full, and not because this job took more than its share."""
        self._scratch_was_full |= free_bytes(self._place.scratch) < FULL
        return self._scratch_was_full and self._progress.usage.disk_kb <= self._disk_kb

    def _watch(self, job: Job, launch: Launch, chirp: ChirpServer, errands: Errands) -> int:
        """Serve the running job until its main process ends, and return the wait status."""
        interval = self._place.settings.heartbeat_interval
        next_look = time.monotonic() + min(1, interval)
        stopped = False
        while True:
            for pid, status in iter(lambda: os.waitpid(-1, os.WNOHANG), (0, 0)):
                if pid == launch.pid:
                    return status
            if self._order.stop and not stopped:
                launch.stop()
                stopped = True
            if job.policy.enforce_memory:
                self._check_memory(job)
            told, errands.verdicts = self._progress, self._order.verdicts or {}
            is_due = time.monotonic() >= next_look
            if is_due:
                next_look = time.monotonic() + interval
                self._look(job, chirp)
            self._progress = self._progress._replace(stages=errands.stages)
            if is_due or self._progress.stages != told.stages:
                self._agent.send(self._progress._replace(steps=self._steps))
            self._refresh_credentials()
            for ready in self._wait(next_look - time.monotonic(), chirp.sockets):
                chirp.serve(ready)

    def _check_memory(self, job: Job) -> None:
        measured, self._memory_kb = self._memory_kb, 0
        if measured > job.memory_mb * 1024:
            # The agent's sum counts a shared page once for each process.
            used = sum(map(processes.proportional_kb, processes.Table().descendants(os.getpid()))) // 1024
            if used > job.memory_mb:
                raise JobFault(
                    "Job has gone over its memory limit of %d megabytes. Peak usage: %d megabytes. "
                    "Raise request_memory." % (job.memory_mb, used)
                )

    def _look(self, job: Job, chirp: ChirpServer) -> None:
        self._was_cramped()
        tails = [self._tail(0, job.stdout, job), self._tail(1, job.stderr, job) if job.stderr != job.stdout else None]
        gpus = self._place.meter.average(self._gpus) if self._place.meter else None
        usage = Usage(disk_kb=max(self._sandbox.disk_kb(), self._progress.usage.disk_kb), gpus=gpus)
        self._progress = Progress(usage, tails[0], tails[1], dict(chirp.attributes) or None)

    def _tail(self, stream: int, name: str, job: Job) -> Optional[Tail]:
        tail = self._sandbox.tail(name, self._starts[stream], job.policy.tail_bytes)
        previous, repeats = self._tails.get(stream, (None, 0))
        repeats = repeats + 1 if tail == previous else 0
        self._tails[stream] = tail, repeats
        return tail if repeats < _TAIL_REPEATS else None

    def _refresh_credentials(self) -> None:
        blob, serial = self._order.credentials, self._order.credentials_serial
        if blob is not None and serial != self._credentials_serial:
            path = self._shared(self._place.node.credentials(self._attempt, serial))
            try:
                with open(path, "rb") as source:
                    self._sandbox.refresh_credentials(source.read, blob)
            except (OSError, Refused) as error:
                log.info("attempt %s: no new credentials yet: %s", self._attempt, error)
                return
            self._credentials_serial = serial
            remove_tree(path)

    def _receive(self, name: str, blob: Blob, unpack: Callable[[Callable[[int], bytes], Blob], T]) -> T:
        """Unpack an archive, giving a filesystem that shows files late or in part time to catch up."""
        path = self._shared(name)
        for delay in self._patience(self._late):
            try:
                with open(path, "rb") as source:
                    result = unpack(self._watchful(source.read), blob)
                remove_tree(path)
                return result
            except (FileNotFoundError, Damaged) as error:
                problem: Exception = error
                self._wait(delay)
            except Refused as error:
                raise JobFault("The job's input was refused: %s" % error) from None
        raise NodeFault("The job's input did not arrive whole: %s" % problem)

    def _stage_in(self, name: str, fetched: TransferResult) -> None:
        path = self._sandbox.path(name)
        mode = os.stat(path).st_mode  # the starter has made an executable's stand-in executable
        try:
            self._depot.get(fetched, os.fsencode(path), self._wait)
        except Damaged as error:
            raise NodeFault("The input %s did not arrive whole: %s" % (name, error)) from None
        os.chmod(path, mode)

    def _deliver(self, job: Job) -> Blob:
        """Put what is bound for URLs into the staging area, and the rest into the output archive."""
        found, removed = self._sandbox.output(job)
        members, hosts = routes.divert(job, found)
        stages = {}
        for bound in hosts:
            number, algorithm = self._depot.number(), job.routes.algorithm if job.routes else ""
            files = [(name, os.fsencode(self._sandbox.path(name)), url) for name, url in bound]
            stages[number] = self._persist(functools.partial(self._depot.put, number, files, algorithm, self._check))
        output = Archive(codec.seal(Changes(removed, stages or None)), members)
        if output.size > job.max_output:
            raise JobFault(
                "The output, %d MiB, exceeds the %d MiB that request_disk allows here"
                % (output.size >> 20, job.max_output >> 20)
            )
        path = self._shared(self._place.node.output(self._attempt))
        self._persist(lambda: write_atomically(path, map(self._watchful(lambda chunk: chunk), output.chunks())))
        self._steps[PACKED] = time.monotonic()
        return output.blob

    def _persist(self, write: Callable[[], T]) -> T:
        """A full filesystem is waited out: the job's work is worth more."""
        for delay in self._patience(self._place.settings.lease):
            try:
                return write()
            except (OSError, Damaged) as error:
                problem = error
                self._wait(delay)
        raise NodeFault("Cannot write the job's output to the shared filesystem: %s" % problem)

    def _patience(self, seconds: float) -> Iterator[float]:
        """The time counts from the end of the first try, which may itself take longer."""
        deadline, delay = float("inf"), 0.1
        while True:
            yield delay
            deadline = min(deadline, time.monotonic() + seconds)
            if time.monotonic() > deadline:
                return
            delay = min(2 * delay, self._place.settings.heartbeat_interval)

    def _watchful(self, step: Callable[[T], bytes]) -> Callable[[T], bytes]:
        """Make each step of a long copy notice that the attempt was abandoned."""

        def checked(argument: T) -> bytes:
            self._check()
            return step(argument)

        return checked

    def _check(self) -> None:
        self._wait(0)

    def _wait_out_ending(self) -> None:
        """Slurm sends SIGCONT to every process of an allocation that ends, and then SIGTERM.

        A job that got its SIGTERM before we got ours must not be reported, whatever its exit code.
        """
        self._wait(0)
        while time.monotonic() < self._signals.get(signal.SIGCONT, -10.0) + 2:
            self._wait(0.1)

    def _wait(self, seconds: float, others: Optional[List[Any]] = None) -> List[Any]:
        """Take in signals and instructions, and return those of the other sockets that are ready."""
        watched: List[Any] = [self._wakeup, self._agent, *(others or ())]
        ready = readable(watched, seconds)
        if self._wakeup in ready:
            os.read(self._wakeup, 4096)
        if self._signals.keys() & {signal.SIGTERM, signal.SIGINT, signal.SIGHUP}:
            raise _Abandoned
        if self._agent in ready:
            try:
                for instruction in self._agent.receive():
                    self._order, self._memory_kb = instruction
            except EOFError:
                raise _Abandoned from None
        return [item for item in ready if item in (others or ())]

    def _shared(self, name: str) -> str:
        return os.path.join(self._place.directory, name)
