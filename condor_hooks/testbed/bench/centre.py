"""A simulated supercomputer and pool, on a clock of their own, around the real provisioner."""

from __future__ import annotations

import bisect
import collections
import math
import random
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from condor_hooks.backends import AllocationRequest, BatchId, BatchState, Holding, ListedJob
from condor_hooks.bridge import run_times
from condor_hooks.common.errors import Error
from condor_hooks.config.settings import Site
from condor_hooks.protocol.messages import Resources, usable
from condor_hooks.provision import early_end
from condor_hooks.provision.budget import Budget
from condor_hooks.provision.demand import Demand, JobShape, SlotKind
from condor_hooks.provision.loop import Provisioner
from condor_hooks.provision.operator_files import OperatorFiles
from condor_hooks.provision.records import Allocation, NodeCapacity, NodeSummary, RunTimes, SlotSample, WorkloadKind
from condor_hooks.provision.tracker import ProvisionerSettings

HOUR = 3600
STEP = 60  # between the provisioner's cycles, and between the negotiator's
JOB = Resources(8, 14000)
_BOOT = 60  # from an allocation's start to its slot
_START = 1767225600.0  # of a year, and so of a month and a day


@dataclass
class Host:
    ends_of_jobs: dict[int, float] = field(default_factory=dict)  # by index into Centre.jobs
    busy: float = 0.0  # when it last was; 0 until it has reported
    has_left: bool = False
    returned: float = 0.0  # when the batch system got it back, if before the allocation's end


@dataclass
class Run:
    """One allocation, as the batch system knows it. The first of its hosts cannot be given back."""

    starts: float
    lifetime: float
    hosts: dict[str, Host]
    ended: float = 0.0
    withdrawn: bool = False
    starts_of_jobs: dict[int, float] = field(default_factory=dict)  # of all that it has had
    has_reported: bool = False

    @property
    def jobs(self) -> list[int]:
        return [job for host in self.hosts.values() for job in host.ends_of_jobs]

    def spans(self, now: float) -> list[tuple[float, float]]:
        """For which each host is paid."""
        return [(self.starts, host.returned or self.ended or now) for host in self.hosts.values()]

    @property
    def dies(self) -> float:
        return self.starts + usable(self.lifetime)


class Centre:
    """To the provisioner it is the back end, the nodes and the queues. Jobs declare no run time."""

    def __init__(self, site: Site, seed: int, folder: Path) -> None:
        (self._type,) = site.types.values()
        self._random = random.Random(seed)
        self.start = self.now = _START
        self._idle: collections.deque[float] = collections.deque()  # when each idle job came, oldest first
        self._max_wait, self.waited = site.limits.max_job_wait, 0.0  # the sum over all jobs, as far as it has gone
        self.arrived = 0
        self.states: collections.Counter[str] = collections.Counter()  # idle core-seconds, by what their node does
        self._learnt = -math.inf, RunTimes(0, 0.0, 0.0)
        self.runs: list[Run] = []
        self.jobs: list[tuple[float, float] | None] = []  # each start and end, or None if it was killed
        self.killed: list[tuple[float, float]] = []  # the start and end of each of those
        self.most_held = 0  # in nodes
        self.slot_samples: dict[str, SlotSample] = {}
        self._queue: dict[str, Run] = {}
        self._known: dict[str, Run] = {}  # until the provisioner releases them
        self._records: dict[str, Allocation] = {}
        settings = ProvisionerSettings(site.id, site.limits, site.types, STEP, site.heartbeat_timeout)
        operator = OperatorFiles(folder, site.id)
        budget = Budget(settings.limits.terms, settings.node_types, {}, {})
        self._provisioner = Provisioner(
            settings, self, self, self, operator, self._records, budget, lambda: self.now, run_times=self._run_times
        )

    @property
    def idle(self) -> int:
        return len(self._idle)

    def add_jobs(self, count: int) -> None:
        self.arrived += count
        self._idle += [self.now] * count

    def step(self) -> None:
        self.now += STEP
        for name, run in [*self._queue.items()]:
            if self.now >= run.starts + _BOOT:
                self._advance(name, run)
        self._negotiate()
        self.waited += STEP * self.idle
        for name, run in self._queue.items():
            for key, host in run.hosts.items() if self.now >= run.starts else ():
                if not host.returned and (cores := self._type.slot.cpus - JOB.cpus * len(host.ends_of_jobs)):
                    self.states[self._state(name, run, key)] += STEP * cores
        self._provisioner.cycle()
        nodes = sum(not host.returned for run in self._queue.values() for host in run.hosts.values())
        self.most_held = max(self.most_held, nodes)

    def _state(self, name: str, run: Run, key: str) -> str:
        if not run.hosts[key].ends_of_jobs:
            return "empty"
        return "partly filled" if key in self._open_hosts(name, run) else "draining"

    def _run_times(self) -> dict[str, RunTimes]:
        """What the ledger would say."""
        if self.now - self._learnt[0] >= run_times.INTERVAL:
            spans = [(min(end, self.now) - start, end <= self.now) for start, end in filter(None, self.jobs)]
            spans += [(end - start, False) for start, end in self.killed]
            finished = [seconds for seconds, has_ended in spans if has_ended]
            self._learnt = self.now, RunTimes(len(finished), sum(finished), sum(seconds for seconds, _ in spans))
        return {self._type.id: self._learnt[1]}

    def _advance(self, name: str, run: Run) -> None:
        if run.withdrawn and not run.has_reported:
            self._end(name)
            return
        record, until, run.has_reported = self._records[name], min(self.now, run.dies), True
        for key, host in run.hosts.items():
            host.busy = self.now if host.ends_of_jobs else host.busy or self.now
            host.ends_of_jobs = {job: end for job, end in host.ends_of_jobs.items() if end > until}
            is_closed = bool(record.draining) or key in (record.closed_hosts or ())
            host.has_left = is_closed and not host.ends_of_jobs
        if self.now >= run.dies or all(host.has_left for host in run.hosts.values()):
            self._end(name)

    def _negotiate(self) -> None:
        """Like HTCondor's default rank, it fills the fullest node first."""
        places = self._type.slot.cpus // JOB.cpus
        ready = [(run, host) for name, run in self._queue.items() for host in self._open_hosts(name, run).values()]
        for run, host in sorted(ready, key=lambda pair: -len(pair[1].ends_of_jobs)):
            while self.idle and len(host.ends_of_jobs) < places:
                end = host.ends_of_jobs[len(self.jobs)] = self.now + self._random.uniform(HOUR, 4 * HOUR)
                run.starts_of_jobs[len(self.jobs)] = host.busy = self.now
                self.jobs.append((self.now, end))
                self._idle.popleft()

    def _open_hosts(self, name: str, run: Run) -> dict[str, Host]:
        """Those that take jobs."""
        record = self._records[name]
        if not run.has_reported or run.ended or record.draining or self.now >= run.dies - record.drain:
            return {}
        closed = record.closed_hosts
        return {key: host for key, host in run.hosts.items() if key not in closed} if closed else run.hosts

    def _end(self, name: str) -> None:
        run = self._queue.pop(name)
        run.ended = min(self.now, run.starts + run.lifetime)
        for job in run.jobs:
            self.jobs[job] = None
            self.killed.append((run.starts_of_jobs[job], run.ended))
            self._idle.append(self.now)
        for host in run.hosts.values():
            host.ends_of_jobs, host.has_left = {}, True

    # The back end.

    @property
    def mailbox(self) -> NoReturn:
        raise Error("simulated nodes have no rendezvous directory")

    @property
    def resizer(self) -> Centre:
        return self

    def holding(self, batch_id: BatchId) -> Holding:
        hosts = [key for key, host in self._known[batch_id.id].hosts.items() if not host.returned]
        return Holding(hosts, hosts[0], len(hosts) * self._type.node_cpus)

    def keep(self, batch_id: BatchId, hosts: Sequence[str]) -> None:
        for key, host in self._known[batch_id.id].hosts.items():
            if key not in hosts and not host.returned:
                assert not host.ends_of_jobs
                host.returned = self.now

    def prepare(self) -> None:
        """Simulated nodes need no folder."""

    def leftovers(self, known: Collection[str]) -> Collection[str]:
        return self._known.keys() - known

    def submit(self, name: str, request: AllocationRequest, files: Mapping[str, bytes]) -> BatchId:
        seconds = 60 * math.ceil(request.seconds / 60)  # as Slurm grants it
        run = Run(self.now + self._random.uniform(300, HOUR), seconds, {f"cn{n}": Host() for n in range(request.nodes)})
        self._queue[name] = self._known[name] = run
        self.runs.append(run)
        return BatchId(name)

    def list(self, clusters: Collection[str], known: Mapping[str, BatchId]) -> dict[str, ListedJob]:
        states = {name: "pending" if self.now < run.starts else "running" for name, run in self._queue.items()}
        return {name: ListedJob(BatchId(name), name, BatchState(state), state) for name, state in states.items()}

    def partition(self, request: AllocationRequest) -> None:
        """The simulated nodes are what the knobs say."""

    def downtimes(self, request: AllocationRequest) -> None:
        """The simulated centre has none."""

    def purged(self, names: Sequence[str]) -> Collection[str]:
        return ()

    def describe(self, name: str) -> str:
        return "It is simulated"

    def withdraw(self, name: str) -> None:
        self._known[name].withdrawn = True

    def cancel(self, name: str, batch_id: BatchId) -> bool:
        self._end(name)
        return True

    def remove(self, name: str) -> bool:
        del self._known[name]
        return True

    # The nodes.

    def link_problem(self) -> str:
        return ""

    def slot_problem(self, workload: WorkloadKind) -> str:
        return ""

    def summaries(self) -> Mapping[str, NodeSummary]:
        return {name: self._nodes(name, run) for name, run in self._known.items() if run.has_reported}

    def _nodes(self, name: str, run: Run) -> NodeSummary:
        hosts, jobs = self._open_hosts(name, run), run.jobs
        counts = [len(host.ends_of_jobs) for host in hosts.values()]
        summary = NodeSummary(
            rooms=[NodeCapacity(self._type.slot, Resources(n * JOB.cpus, n * JOB.memory_mb)) for n in counts],
            seen=len(run.hosts),
            alive=sum(not host.has_left for host in run.hosts.values()),
            beating=not run.ended,
            busy=bool(jobs),
            worked=bool(run.starts_of_jobs),
            idle_for=self.now - max(host.busy for host in run.hosts.values()),
            began=run.starts,
            dies=run.dies,
            job_ages=early_end.job_ages([(JOB.cpus, run.starts_of_jobs[job]) for job in jobs], self.now),
        )
        if len(run.hosts) == 1:
            return summary
        return summary._replace(
            idle_hosts={key: self.now - host.busy for key, host in hosts.items() if not host.ends_of_jobs},
            gone_hosts=[key for key, host in run.hosts.items() if host.has_left],
        )

    def files(self, name: str, allocation: Allocation) -> dict[str, bytes]:
        return {}

    def release(self, name: str) -> bool:
        return True

    # The queues.

    def slots(self) -> dict[str, Resources]:
        return {self._type.id: self._type.slot}

    def look(self, now: float, held: set[SlotKind], running: Mapping[str, Allocation]) -> Demand | None:
        shape = JobShape(JOB, 0, frozenset([SlotKind(self._type.id, self._type.site_name)]))
        overdue = bisect.bisect_right(self._idle, now - self._max_wait)
        return Demand(+collections.Counter({shape: overdue, shape._replace(may_wait=True): self.idle - overdue}))
