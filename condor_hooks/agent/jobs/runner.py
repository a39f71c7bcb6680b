"""The process that sees one attempt through, from its input archive to its output archive."""

import contextlib
import functools
import os
import resource
import socket
import time
from typing import Dict, List, NamedTuple, Optional, Set, Tuple

from condor_hooks.agent import processes
from condor_hooks.agent.context import NodeContext
from condor_hooks.agent.errors import AttemptError, ServiceError
from condor_hooks.agent.gpus.meter import Reading, UsageMeter
from condor_hooks.agent.isolation.confinement import Confinement
from condor_hooks.agent.jobs import cached, packing, scripts, url_inputs
from condor_hooks.agent.jobs.agent_link import Abandoned, AgentLink
from condor_hooks.agent.jobs.archives import Archives
from condor_hooks.agent.jobs.checkpoints import Checkpoints
from condor_hooks.agent.jobs.chirp import ChirpServer
from condor_hooks.agent.jobs.data_access import DataAccess
from condor_hooks.agent.jobs.launch import JobProcess
from condor_hooks.agent.jobs.room import room_for
from condor_hooks.agent.jobs.sandbox import Sandbox
from condor_hooks.agent.jobs.staging_area import StagingArea
from condor_hooks.agent.jobs.suspension import Suspension
from condor_hooks.agent.limits.disk import DiskLimit
from condor_hooks.agent.limits.memory import MemoryLimit
from condor_hooks.agent.limits.scratch import ScratchWatcher
from condor_hooks.agent.rendezvous import LATE_HEARTBEATS
from condor_hooks.agent.services import tunnels
from condor_hooks.agent.services.cvmfs import CvmfsMount
from condor_hooks.agent.streams.access_point import AccessPoint
from condor_hooks.agent.streams.job_streams import JobStreams
from condor_hooks.agent.streams.sessions import Sessions
from condor_hooks.common.files import remove_tree, write_atomically
from condor_hooks.protocol import messages
from condor_hooks.protocol.life_cycle import MAIN, POST, PRE, Exit
from condor_hooks.protocol.messages import RETRY, STOPPED, Blob, Job, Order, Outcome, Progress, Tail, Usage
from condor_hooks.protocol.tunnel import FRONTIER

_TAIL_REPEATS = 3  # An unchanged tail is sent this often, in case a report is lost.
_PROBE_TIME = 30


class Share(NamedTuple):
    """A job's part of the node, and what measures it."""

    cpus: Set[int]
    fraction: float  # Of the slot's cores.
    scratch: ScratchWatcher
    gpu_meter: Optional[UsageMeter]


def is_urgent(progress: Progress, earlier: Progress) -> bool:
    """Whether somebody waits for the bridge to hear of the change."""
    names = "stages", "inputs_in_use", "suspended", "wanted_streams"
    return any(getattr(progress, name) != getattr(earlier, name) for name in names)


def _job_processes() -> List[processes.Process]:
    return processes.ProcessTable().job(os.getpid())


class JobRunner:
    _disk: DiskLimit  # Both are made once the job is known.
    _memory: MemoryLimit

    def __init__(self, context: NodeContext, attempt: str, order: Order, agent: socket.socket, share: Share) -> None:
        self._context, self._share = context, share
        self._gpu_meter = share.gpu_meter
        self._link = AgentLink(agent, order)
        self._sandbox = Sandbox(os.path.join(context.scratch, attempt))
        self._heartbeat = context.settings.heartbeat_interval
        self._staging = StagingArea(context, attempt)
        self._archives = Archives(context, attempt, self._sandbox, self._staging, self._link)
        self._checkpoints = Checkpoints(context, attempt)
        self._exits: Dict[str, Exit] = {}
        self._progress, self._suspension = Progress(), Suspension()
        self._steps = {messages.RECEIVED: time.monotonic()}
        self._confinement: Optional[Confinement] = None
        self._cvmfs: Optional[CvmfsMount] = None
        self._gpus_at_start: Reading = {}
        self._stream_starts: Dict[str, int] = {}
        self._tails: Dict[str, Tuple[Optional[Tail], int]] = {}

    def run(self) -> None:
        processes.adopt_orphans()
        try:
            try:
                outcome = self._run()
            except AttemptError as error:
                outcome = Outcome(error.kind, reason=str(error)[:1000], service=error.service, hold=error.hold)
            except OSError as error:
                outcome = Outcome(RETRY, reason=str(error)[:1000])
            self._link.wait_for_ending_signal()
            self._report(outcome._replace(exits=self._exits or None))
        except (Abandoned, ConnectionError):
            remove_tree(self._archives.output_path)
            if self._link.is_allocation_ending:  # The agent may get its own signal later.
                with contextlib.suppress(ConnectionError):
                    self._report(Outcome(RETRY, reason="The node's allocation is ending"))
        finally:
            self._end_processes()
            remove_tree(self._sandbox.home)

    def _run(self) -> Outcome:
        job = self._archives.receive_input()
        cached.receive(job, self._sandbox.scratch, LATE_HEARTBEATS * self._heartbeat, self._link.wait)
        url_inputs.stage_in(job, self._sandbox, self._staging, self._context.scratch, self._link.wait)
        self._sandbox.catalog()
        if self._link.order.stop:
            return Outcome(STOPPED)
        share_kb = max(job.disk_kb, int(self._share.scratch.room * self._share.fraction) >> 10)
        self._disk = DiskLimit(self._sandbox.filled, self._share.scratch, share_kb, job.disk_limit_kb, _job_processes)
        self._memory = MemoryLimit(job.memory_mb, job.policy.enforce_memory)
        self._run_to_end(job)
        if MAIN not in self._exits:
            return Outcome(STOPPED)
        kind, code = ended = self._exits[MAIN]
        core_dumped = None
        if job.core_name and self._sandbox.name_core_file(job.core_name, crashed=kind == messages.SIGNALLED):
            core_dumped = True
            job = job._replace(outputs=None if job.outputs is None else [*job.outputs, job.core_name])
        if self._link.order.stop:
            # HTCondor sends nothing to a URL when it evicts a job.
            output = self._send_output(job._replace(routes=None))[0] if job.output_on_stop else None
            return Outcome(STOPPED, output=output, core_dumped=core_dumped)
        if job.success is not None and ended != job.success.exit:
            job = packing.after_failure(job, job.success)
        seconds = self._steps[messages.ENDED] - self._steps[messages.STARTED]
        output, staged = self._send_output(job)
        return Outcome(kind, code, seconds=seconds, output=output, core_dumped=core_dumped, staged=staged)

    def _run_to_end(self, job: Job) -> None:
        """Run the job, and again after each checkpoint."""
        data = DataAccess(job, self._sandbox, self._staging, self._link.wake)
        access_point = AccessPoint(self._link.wake)
        chirp = ChirpServer(job.policy.chirp_attributes, data.stages.serve, access_point)
        streams = JobStreams(self._context, job, self._sandbox, access_point)
        write_atomically(self._sandbox.path(".chirp.config"), [chirp.config])
        self._stream_starts = {name: self._sandbox.size(name) if job.append else 0 for name in (job.stdout, job.stderr)}
        self._gpus_at_start = self._gpu_meter.read(job.gpus or ()) if self._gpu_meter else {}
        with contextlib.closing(data), contextlib.closing(streams):
            while True:
                try:
                    has_checkpoint = self._execute(job, chirp, data, streams)
                finally:
                    # Whatever else went wrong, a shortage may be the cause, and only now is all of the job's use known.
                    self._disk.check_room(has_ended=True)
                    self._memory.check_end(self._progress.usage.memory_kb)
                if not has_checkpoint:
                    return
                self._save_checkpoint(job)
                self._sandbox.clear_for_restart()

    def _execute(self, job: Job, chirp: ChirpServer, data: DataAccess, streams: JobStreams) -> bool:
        """Returns once no process of the job is left, and says whether the job has stopped for a checkpoint."""
        self._prepare_services(job)
        room = room_for(job, self._sandbox, self._context, self._cvmfs)
        self._sandbox.view, confinement = room.view, self._context.mechanism(room)
        self._confinement, watch = confinement, functools.partial(self._watch, job, chirp, data, streams)

        def run(name: str) -> None:
            script = (job.scripts or {}).get(name)
            if name == MAIN or (script is not None and name not in self._exits):
                program = scripts.as_job(job, script, self._exits) if script else job
                process = JobProcess(program, self._sandbox, self._context, confinement, self._cvmfs, self._share.cpus)
                self._steps.setdefault(messages.STARTED, time.monotonic())
                if name == MAIN:
                    streams.sessions = Sessions(
                        self._context, confinement, process.beside, process.pid, self._share.cpus
                    )
                self._exits[name] = process.ending(watch(process, stopped=name == POST))
                if script is not None and not self._link.order.stop:
                    scripts.check(name, script, self._exits[name])

        try:
            run(PRE)
            if self._link.order.stop:
                return False
            run(MAIN)
            if job.checkpointing and self._exits[MAIN] == job.checkpointing.exit and not self._link.order.stop:
                del self._exits[MAIN]
                return True
            watch(None)
            run(POST)
            watch(None)
            return False
        finally:
            if messages.STARTED in self._steps:
                self._steps[messages.ENDED] = time.monotonic()
            streams.sessions = None
            self._end_processes()
            self._measure(job, chirp)
            used = resource.getrusage(resource.RUSAGE_CHILDREN)
            usage = Usage(used.ru_utime, used.ru_stime, used.ru_maxrss, *self._progress.usage[3:])
            waited = data.queue.describe(self._progress).data_wait
            self._progress = Progress(
                usage, chirps=self._progress.chirps, suspended=self._suspension.ended(), data_wait=waited
            )

    def _save_checkpoint(self, job: Job) -> None:
        self._link.wait_for_ending_signal()
        self._checkpoints.drop_up_to(self._link.order.checkpoint or 0)
        output = packing.checkpoint(job, self._sandbox)
        self._checkpoints.add(lambda path: self._archives.write_archive(path, output))
        del self._steps[messages.ENDED]
        self._report()

    def _report(self, outcome: Optional[Outcome] = None) -> None:
        checkpoints = self._checkpoints.offered or None
        self._link.send(self._progress._replace(outcome=outcome, steps=self._steps, checkpoints=checkpoints))

    def _prepare_services(self, job: Job) -> None:
        """The slot has said that the job's services work, but that was some time ago."""
        services = job.supplies
        if services is not None and services.frontier_port:
            problem = tunnels.squid_problem(services.frontier_port, services.probe_url, _PROBE_TIME)
            if problem:
                raise ServiceError(FRONTIER, "The job needs frontier, and %s" % problem)
        if services is not None and services.cvmfs is not None:
            self._cvmfs = CvmfsMount(services.cvmfs, os.path.join(self._sandbox.home, "cvmfs"))

    def _end_processes(self) -> None:
        for part in (self._confinement, self._cvmfs):
            if part is not None:
                part.close()
        self._confinement = self._cvmfs = None
        processes.kill_descendants()

    def _watch(
        self,
        job: Job,
        chirp: ChirpServer,
        data: DataAccess,
        streams: JobStreams,
        process: Optional[JobProcess],
        stopped: bool = True,
    ) -> int:
        """Serve the running job until this process ends, and return its wait status. Unless `stopped`, it can be.

        Without a process, serve it for as long as its streams, or files that it has closed, delay its end.
        """
        next_measurement = time.monotonic() + min(1, self._heartbeat)
        if process is None:
            data.xrootd.take_last_closes()
        while True:
            status = processes.reap(process.pid if process else 0)
            streams.follow(self._link.order, job_runs=process is not None and status is None)
            is_storing = data.xrootd.is_storing and not self._link.order.stop
            if status is not None or not (process or is_storing or streams.delays_end(self._link.order)):
                return status or 0
            self._suspension.follow(bool(self._link.order.suspended) and not self._link.order.stop)
            if process and self._link.order.stop and not stopped:
                process.stop()
                stopped = True
            self._disk.check_room()
            sample = self._link.take_sample()
            if sample is not None:
                self._memory.check(processes.read_all(sample))
            reported = self._progress
            data.queue.take_results(self._link.order.verdicts)
            is_due = time.monotonic() >= next_measurement
            if is_due:
                next_measurement = time.monotonic() + self._heartbeat
                self._measure(job, chirp)
                self._disk.check_limit()
            self._progress = data.queue.describe(
                self._progress._replace(suspended=self._suspension.count, wanted_streams=streams.wanted)
            )
            if is_due or is_urgent(self._progress, reported):
                self._report()
            self._checkpoints.drop_up_to(self._link.order.checkpoint or 0)
            self._archives.refresh_credentials()
            for ready in self._link.wait(next_measurement - time.monotonic(), [*chirp.sockets, *data.sockets]):
                (data.xrootd.accept if ready in data.sockets else chirp.serve)(ready)

    def _measure(self, job: Job, chirp: ChirpServer) -> None:
        self._disk.measure()
        stdout, stderr = self._tail(job.stdout, job), self._tail(job.stderr, job) if job.stderr != job.stdout else None
        gpus = self._gpu_meter.average_since(self._gpus_at_start) if self._gpu_meter else None
        usage = Usage(disk_kb=self._disk.peak_kb, gpus=gpus)
        self._progress = Progress(usage, stdout, stderr, dict(chirp.attributes) or None)

    def _tail(self, stream: str, job: Job) -> Optional[Tail]:
        tail = self._sandbox.tail(stream, self._stream_starts[stream], job.policy.tail_bytes)
        previous, repeats = self._tails.get(stream, (None, 0))
        repeats = repeats + 1 if tail == previous else 0
        self._tails[stream] = tail, repeats
        return tail if repeats < _TAIL_REPEATS else None

    def _send_output(self, job: Job) -> Tuple[Blob, Optional[List[str]]]:
        sent = self._archives.send_output(job)
        self._steps[messages.PACKED] = time.monotonic()
        return sent
