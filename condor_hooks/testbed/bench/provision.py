"""The policies over 48 simulated hours at the size of the largest published deployment, and one decision's time."""

from __future__ import annotations

import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from condor_hooks.condor.ads import parse_ads
from condor_hooks.config import loading
from condor_hooks.config.settings import Site
from condor_hooks.protocol.messages import Resources
from condor_hooks.provision import matching
from condor_hooks.provision.budget import overlap
from condor_hooks.provision.decide import decide
from condor_hooks.provision.demand import Demand
from condor_hooks.provision.records import (
    RUNNING,
    SUBMIT,
    Allocation,
    LiveAllocation,
    NodeCapacity,
    NodeSummary,
    Situation,
)
from condor_hooks.testbed.bench import Figure
from condor_hooks.testbed.bench.centre import HOUR, STEP, Centre

NODES, CORES, HOURS = 270, 48, 48
_BUDGET = 200_000  # a day, of the 311,040 that all nodes could use
_MAX_CORES = 10_000
_POLICIES = ("demand", "vacuum", "fixed")
# The knob of each further row. Under steady demand no wait saves hours, since the nodes are always full.
# The last burst comes 12 h before the end, and its jobs have to wait and run within those.
_TUNED = {"steady": ("MAX_LOST_TIME", "1h"), "flowing": ("MAX_JOB_WAIT", "30m"), "bursty": ("MAX_JOB_WAIT", "9.5h")}
_SEVERAL = {"NODES": 6, "MAX_CORES": NODES * CORES}  # Allocations that shrink are best capped by their cores.
_SHARES, _FEWER_JOBS = {"steady": 98, "flowing": 96, "bursty": 88}, 2  # its targets, in percent
_IDLE_JOBS, _AUTOCLUSTERS = 100_000, 2000
_JOB_AD = """DESIRED_Sites = "T2_XX_{number}, HPC"
JobCount = {count}
MaxWallTimeMins = {minutes}
RequestCpus = {cpus}
RequestDisk = 1000000
RequestMemory = {memory}
Requirements = TARGET.Arch == "X86_64" && TARGET.OpSys == "LINUX" && TARGET.Disk >= RequestDisk \
&& TARGET.Memory >= RequestMemory && TARGET.Cpus >= RequestCpus && TARGET.HasFileTransfer
"""

Arrivals = Callable[[Centre, random.Random, int], int]


def _steady(centre: Centre, _chance: random.Random, nodes: int) -> int:
    """Always more than all nodes can take."""
    return max(0, 10 * nodes - centre.idle)


def _flowing(_centre: Centre, chance: random.Random, nodes: int) -> int:
    """Random arrivals that would fill three quarters of the nodes."""
    mean = 0.75 * nodes * 6 * STEP / (2.5 * HOUR)
    return sum(chance.random() < mean / 100 for _ in range(100))


def _bursty(centre: Centre, _chance: random.Random, nodes: int) -> int:
    """Two rounds of jobs for all nodes, every twelve hours."""
    return 0 if (centre.now - centre.start) % (12 * HOUR) else 12 * nodes


ARRIVALS: dict[str, Arrivals] = {"steady": _steady, "flowing": _flowing, "bursty": _bursty, "empty": lambda *_: 0}


@dataclass(frozen=True)
class Replay:
    allocated: float  # core-hours
    useful: float  # of those, the ones spent on jobs that finish
    finished: int
    most_held: int
    busiest_day: float  # core-hours
    mean_wait: float  # of all jobs that came in the 48 hours, as far as it lies within them
    idle: dict[str, float]  # core-hours, by what their nodes were doing
    evicted: int
    lost: float  # the core-hours of those jobs
    lifelong_share: float  # that is useful, from the start to the end of each allocation that has ended


def site(nodes: int, **knobs: object) -> Site:
    """Beyond these, every knob has its default."""
    knobs = {"LOGIN_HOSTS": "login", "DIRECTORY": "/simulated", "NODE_CPUS": CORES, "NODE_MEMORY": "96GB", **knobs}
    knobs = {"LIFETIME": "48h", "DRAIN_PERIOD": "4h", "MAX_ALLOCATIONS": nodes, **knobs}
    config = {f"CONDOR_HOOKS_SITE_HPC_{name}": str(value) for name, value in knobs.items()}
    return loading.load({"CONDOR_HOOKS_SITES": "HPC", **config}).hpc_sites["HPC"]


def replay(arrivals: str, seed: int, nodes: int = NODES, **knobs: object) -> Replay:
    """It starts from no allocation, and runs on until the fate of each job that began in the 48 hours is known."""
    chance = random.Random(seed)
    with tempfile.TemporaryDirectory() as folder:
        centre = Centre(site(nodes, **knobs), seed, Path(folder))
        window = centre.start, centre.start + HOURS * HOUR
        while centre.now <= window[1] + 4 * HOUR:
            centre.add_jobs(ARRIVALS[arrivals](centre, chance, nodes))
            centre.step()
            if centre.now == window[1]:
                mean_wait = centre.waited / max(1, centre.arrived)
                idle = {state: seconds / HOUR for state, seconds in centre.states.items()}

    def allocated(span: tuple[float, float]) -> float:
        return sum(CORES * overlap(paid, span) for run in centre.runs for paid in run.spans(centre.now)) / HOUR

    finished = [job for job in centre.jobs if job is not None]
    ended = [run for run in centre.runs if run.ended > run.starts]
    lifelong = sum(job[1] - job[0] for run in ended for index in run.starts_of_jobs if (job := centre.jobs[index]))
    days = [(window[0] + day * 24 * HOUR, window[0] + (day + 1) * 24 * HOUR) for day in range(3)]
    return Replay(
        allocated=allocated(window),
        useful=sum(8 * overlap(job, window) for job in finished) / HOUR,
        finished=sum(end <= window[1] for _, end in finished),
        most_held=centre.most_held,
        busiest_day=max(map(allocated, days)),
        mean_wait=mean_wait,
        idle=idle,
        evicted=sum(end <= window[1] for _, end in centre.killed),
        lost=sum(8 * overlap(job, window) for job in centre.killed) / HOUR,
        lifelong_share=8 * lifelong / max(1.0, sum(CORES * (b - a) for run in ended for a, b in run.spans(0))),
    )


def run(seed: int) -> Iterator[Figure]:
    seconds = statistics.median(_decision_time(random.Random(seed)) for _ in range(5))
    yield Figure(f"one decision over {_IDLE_JOBS} idle jobs in {_AUTOCLUSTERS} autoclusters", seconds, "s", at_most=0.3)
    with ProcessPoolExecutor() as processes:

        def start(arrivals: str, policy: str, **knobs: object) -> Future[Replay]:
            held = NODES if policy == "fixed" else 0
            return processes.submit(replay, arrivals, seed, NODES, POLICY=policy, ALLOCATIONS=held, **knobs)

        plain = {(arrivals, policy): start(arrivals, policy) for arrivals in ARRIVALS for policy in _POLICIES}
        tuned = {arrivals: start(arrivals, "demand", **{knob: value}) for arrivals, (knob, value) in _TUNED.items()}
        several = {shrink: start("bursty", "demand", SHRINK=shrink, **_SEVERAL) for shrink in (False, True)}
        capped = start("steady", "demand", MAX_CORES=_MAX_CORES)
        budgeted = {policy: start("steady", policy, BUDGET=_BUDGET, BUDGET_PERIOD="day") for policy in _POLICIES}
        for (arrivals, policy), future in plain.items():
            yield from _figures(arrivals, policy, future.result())
        for arrivals, future in tuned.items():
            policy = "demand with a {} of {}".format(*_TUNED[arrivals])
            yield from _figures(arrivals, policy, future.result(), _SHARES[arrivals])
            fewer = 100 * (1 - future.result().finished / plain[arrivals, "demand"].result().finished)
            yield Figure(f"{arrivals}, {policy}: fewer jobs than without", fewer, "%", at_most=_FEWER_JOBS)
        for shrink, future in several.items():
            policy = f"demand with allocations of {_SEVERAL['NODES']} nodes{' that SHRINK' * shrink}"
            yield from _figures("bursty", policy, future.result())
        most_held = max(future.result().most_held for future in (*plain.values(), *tuned.values(), *several.values()))
        yield Figure("most nodes at once, in any of those", most_held, at_most=NODES)
        yield Figure("with MAX_CORES: most cores at once", capped.result().most_held * CORES, at_most=_MAX_CORES)
        for policy, future in budgeted.items():
            busiest = future.result().busiest_day
            yield Figure(f"with a BUDGET, {policy}: the busiest day", busiest, "core-hours", at_most=_BUDGET)


def _figures(arrivals: str, policy: str, result: Replay, share: float | None = None) -> Iterator[Figure]:
    label, nothing = f"{arrivals}, {policy}", 0 if (arrivals, policy) == ("empty", "demand") else None
    yield Figure(f"{label}: allocated", result.allocated, "core-hours", at_most=nothing)
    if arrivals != "empty":
        target = share or (95 if arrivals == "steady" and policy != "fixed" else None)
        yield Figure(
            f"{label}: spent on jobs that finish", 100 * result.useful / result.allocated, "%", at_least=target
        )
        yield Figure(f"{label}: mean wait of a job", result.mean_wait / 60, "min")
        yield Figure(f"{label}: jobs finished", result.finished)
        if result.evicted:
            yield Figure(f"{label}: jobs evicted", result.evicted)
            yield Figure(f"{label}: spent on jobs that are evicted", 100 * result.lost / result.allocated, "%")
        if arrivals == "steady" and policy.startswith("demand"):
            yield Figure(f"{label}: spent on jobs that finish, over whole lives", 100 * result.lifelong_share, "%")
        for state, hours in sorted(result.idle.items()) if policy.startswith("demand") else ():
            yield Figure(f"{label}: idle on nodes that are {state}", 100 * hours / result.allocated, "%")


def _decision_time(chance: random.Random) -> float:
    """From the text that condor_q prints, through ClassAd matching and packing, with 250 nodes half full."""
    hpc, now = site(NODES), time.time()
    (node_type,) = hpc.types.values()
    text = "\n".join(
        _JOB_AD.format(
            number=number,
            count=_IDLE_JOBS // _AUTOCLUSTERS,
            minutes=chance.randrange(60, 2400),
            cpus=(cpus := chance.choice((1, 2, 4, 8, 16))),
            memory=cpus * chance.randrange(500, 4000),
        )
        for number in range(_AUTOCLUSTERS)
    )
    allocation = Allocation(node_type.id, "HPC", False, 1, CORES, 48 * HOUR, 4 * HOUR, now, started=now)
    room = NodeCapacity(node_type.slot, Resources(24, 48000))
    held = [
        LiveAllocation(
            f"{number:08x}", allocation, "running", "RUNNING", NodeSummary([room], 1, 1, True, True, True, 0, now, dies)
        )
        for number, dies in enumerate(now + chance.uniform(5, 48) * HOUR for _ in range(250))
    ]
    began = time.perf_counter()
    model = matching.ModelSlot("HPC", node_type, "HPC", "", now, {})
    demand = Demand(matching.count(matching.Autocluster(job, [model]) for job in parse_ads(text)))
    plan = decide(hpc.limits, hpc.types, Situation(now, RUNNING, held, 0, {}, {}, {node_type.id: model.size}), demand)
    seconds = time.perf_counter() - began
    assert sum(demand.jobs.values()) == _IDLE_JOBS and [one.action for one in plan.decisions] == [SUBMIT] * 20
    return seconds
