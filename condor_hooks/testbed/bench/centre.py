"""A simulated supercomputer and pool, on a clock of their own, around the real provisioner."""

from __future__ import annotations

import bisect
import collections
import itertools
import math
import random
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from condor_hooks.backends import AllocationRequest, BatchId, BatchState, ListedJob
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
class Run:
    """One allocation, as the batch system knows it."""

    starts: float
    lifetime: float
    ended: float = 0.0
    withdrawn: bool = False
    ends_of_jobs: dict[int, float] = field(default_factory=dict)  # by index into Centre.jobs
    starts_of_jobs: dict[int, float] = field(default_factory=dict)  # the same, also of those that have ended
    busy: float = 0.0  # when it last was; 0 until its node has reported
    worked: bool = False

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
        self.most_held = 0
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
            if self.now >= run.starts:
                self.states[self._state(name, run)] += STEP * (self._type.slot.cpus - JOB.cpus * len(run.ends_of_jobs))
        self._provisioner.cycle()
        self.most_held = max(self.most_held, len(self._queue))

    def _state(self, name: str, run: Run) -> str:
        if not run.ends_of_jobs:
            return "empty"
        return "partly filled" if self._takes_jobs(name, run) else "draining"

    def _run_times(self) -> dict[str, RunTimes]:
        """What the ledger would say."""
        if self.now - self._learnt[0] >= run_times.INTERVAL:
            spans = [(min(end, self.now) - start, end <= self.now) for start, end in filter(None, self.jobs)]
            spans += [(end - start, False) for start, end in self.killed]
            finished = [seconds for seconds, has_ended in spans if has_ended]
            self._learnt = self.now, RunTimes(len(finished), sum(finished), sum(seconds for seconds, _ in spans))
        return {self._type.id: self._learnt[1]}

    def _advance(self, name: str, run: Run) -> None:
        if run.withdrawn and not run.busy:
            self._end(name)
            return
        run.busy = self.now if run.ends_of_jobs else run.busy or self.now
        until = min(self.now, run.dies)
        run.ends_of_jobs = {job: end for job, end in run.ends_of_jobs.items() if end > until}
        if self.now >= run.dies or (self._records[name].draining and not run.ends_of_jobs):
            self._end(name)

    def _negotiate(self) -> None:
        """Like HTCondor's default rank, it fills the fullest node first."""
        places = self._type.slot.cpus // JOB.cpus
        ready = [run for name, run in self._queue.items() if self._takes_jobs(name, run)]
        for run in sorted(ready, key=lambda run: -len(run.ends_of_jobs)):
            while self.idle and len(run.ends_of_jobs) < places:
                end = run.ends_of_jobs[len(self.jobs)] = self.now + self._random.uniform(HOUR, 4 * HOUR)
                run.starts_of_jobs[len(self.jobs)] = self.now
                self.jobs.append((self.now, end))
                self._idle.popleft()
                run.busy, run.worked = self.now, True

    def _takes_jobs(self, name: str, run: Run) -> bool:
        record = self._records[name]
        return bool(run.busy and not run.ended and not record.draining and self.now < run.dies - record.drain)

    def _end(self, name: str) -> None:
        run = self._queue.pop(name)
        run.ended = min(self.now, run.starts + run.lifetime)
        for job in run.ends_of_jobs:
            self.jobs[job] = None
            self.killed.append((run.starts_of_jobs[job], run.ended))
            self._idle.append(self.now)
        run.ends_of_jobs = {}

    # The back end.

    @property
    def mailbox(self) -> NoReturn:
        raise Error("simulated nodes have no rendezvous directory")

    def prepare(self) -> None:
        """Simulated nodes need no folder."""

    def leftovers(self, known: Collection[str]) -> Collection[str]:
        return self._known.keys() - known

    def submit(self, name: str, request: AllocationRequest, files: Mapping[str, bytes]) -> BatchId:
        seconds = 60 * math.ceil(request.seconds / 60)  # as Slurm grants it
        run = Run(self.now + self._random.uniform(300, HOUR), seconds)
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
        return {name: self._nodes(name, run) for name, run in self._known.items() if run.busy}

    def _nodes(self, name: str, run: Run) -> NodeSummary:
        used = Resources._make(len(run.ends_of_jobs) * amount for amount in JOB)
        return NodeSummary(
            rooms=[*itertools.repeat(NodeCapacity(self._type.slot, used), self._takes_jobs(name, run))],
            seen=1,
            alive=int(not run.ended),
            beating=not run.ended,
            busy=bool(run.ends_of_jobs),
            worked=run.worked,
            idle_for=self.now - run.busy,
            began=run.starts,
            dies=run.dies,
            job_ages=early_end.job_ages([(JOB.cpus, run.starts_of_jobs[job]) for job in run.ends_of_jobs], self.now),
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
