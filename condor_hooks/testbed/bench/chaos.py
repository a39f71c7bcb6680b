"""Many jobs under a seeded series of faults, with every output checked and nothing left at the end."""

from __future__ import annotations

import collections
import contextlib
import hashlib
import random
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

from condor_hooks.common.errors import Error
from condor_hooks.testbed import grid_storage
from condor_hooks.testbed.bench import Figure
from condor_hooks.testbed.bench.footprint import Footprint
from condor_hooks.testbed.boot import NODES
from condor_hooks.testbed.faults import BRISK, Faults, repeatedly
from condor_hooks.testbed.host import wait_for
from condor_hooks.testbed.pool import EVICTED, EXECUTE, HELD, RENDEZVOUS, TERMINATED, Cluster, Pool

# The job hides every failure, and even its death, behind the exit code that it was given. Of every four jobs, three
# send their result to a URL, one has its input from a URL, and one reads it by xrootd.
SCRIPT = """trap 'exit $2' TERM
sleep $3
case $5 in
2) mv by-url input ;;
3) xrdcp -sf root://storage//data/by-url input || rm input ;;
esac
for _ in $(seq $4); do cat input; echo $1; done >result
echo $1 $(sha256sum <input)
exit $2"""
INPUT = "".join(f"line {number} of the input\n" for number in range(2000))
COMMANDS = """output = out.$(Process)
code = $(Process) % 7 == 3 ? 3 : 0
seconds = $(Process) % 5
copies = $(Process) % 20 == 0 ? 40 : 1
way = $(Process) % 4
transfer_input_files = $CHOICE(way, inputs)
transfer_output_files = result
request_disk = 10MB
job_lease_duration = 40
transfer_output_remaps = "result = $CHOICE(way, places)result.$(Cluster).$(Process)"
"""
_URLS = """inputs = input, input, davs://storage:1094/data/by-url, job.sh
places = ./, scp://alice@storage/data/, davs://storage:1094/data/, root://storage//data/
arguments = $(Cluster).$(Process) $INT(code) $INT(seconds) $INT(copies) $INT(way)
"""
_OWNERS = ("alice", "bob")
_STORAGE = "scp://alice@storage/data root://storage//data davs://storage:1094/data"


class Chaos:
    """On split slots. The other workloads change what differs."""

    nodes: Sequence[str] = NODES
    has_urls = True

    def __init__(self, pool: Pool, seed: int, progress: Callable[[str], None]) -> None:
        self._pool, self._faults, self._progress = pool, Faults(pool), progress
        self._random = random.Random(seed)
        self._steps_killed = 0
        self._knobs: dict[str, object] = {**BRISK, "NODE_REST": "10s", "LEASE": "20s", "KEEP_INPUT": "5s"}
        self._knobs.update(STORAGE=_STORAGE, STORAGE_TOKEN=grid_storage.SITE_TOKEN)
        faults = self._faults
        self._kinds: dict[str, Callable[[str], object]] = {
            "agent killed": faults.kill_agent,
            "node killed": faults.kill_node,
            "node silent": lambda node: self._during(faults.frozen_node(node), 11, 14),
            "allocation cancelled": faults.cancel_allocation,
            "time limit": self._time_limit,
            "link cut": lambda _: self._during(faults.cut_link(), 5, 12),
            "link frozen": lambda _: self._during(faults.frozen_link(), 5, 12),
            "link cut beyond the lease": lambda _: self._during(faults.cut_link(), 23, 24),
            "sshd killed again and again": lambda _: self._during(faults.sshd_killed_every(2), 6, 9),
            "xrootd server down": lambda _: self._during(self._stopped_storage(), 4, 10),
            "daemon killed": lambda _: faults.kill_daemon(),
            "daemon reconfigured": lambda _: pool.configure(**self._knobs),
            "bridge rebooted": lambda _: faults.reboot_bridge(),
            "shared filesystem full": lambda _: self._during(faults.full_shared_filesystem(), 4, 12),
            "scratch full": lambda node: self._during(faults.full_scratch(node), 4, 8),
            "files truncated": lambda _: self._damage(late=False),
            "files late": lambda _: self._damage(late=True),
            "clock skewed": self._skew,
            "node fails every job": self._black_hole,
            "slot supervisor killed": lambda _: self._kill("condor_hooks daemon slots", "bridge"),
            "startds killed": lambda _: self._kill("^condor_startd", "bridge"),
            "hooks out of memory": lambda _: self._kill_hooks(),
            "allocation suspended": lambda node: self._during(faults.suspended_allocation(node), 4, 14),
            "site drained": lambda _: self._during(self._drained(), 3, 8),
            "home schedd killed": lambda _: self._kill_home_schedd(),
        }

    def run(self, jobs: int, rounds: int, only: Collection[str] = ()) -> Iterator[Figure]:
        """Each kind of fault, or each in `only`, strikes `rounds` times. Each strike gets its share of the jobs."""
        if unknown := {*only} - self._kinds.keys():
            raise Error(f"--only is {min(unknown)!r}: expected one of {', '.join(map(repr, self._kinds))}")
        kinds = [kind for kind in self._kinds if not only or kind in only]
        pool = self._pool
        pool.rig["storage"].write("/data/by-url", INPUT)
        self._prepare()
        plan = [kind for _ in range(rounds) for kind in self._random.sample(kinds, len(kinds))]
        if jobs < len(plan):
            raise Error(f"--jobs is {jobs}: expected at least one for each of the {len(plan)} faults")
        clusters: dict[Cluster, int] = {}
        footprint = Footprint(pool.bridge)
        for number, kind in enumerate(plan):
            share = jobs * (number + 1) // len(plan) - jobs * number // len(plan)
            self._progress(f"Fault {number + 1} of {len(plan)}: {kind}")
            try:
                clusters[self._submit(share, _OWNERS[number % len(_OWNERS)])] = share
            except Error:
                self._progress(pool.bridge_log()[-5000:] + pool.bridge.attempt("condor-hooks", "status").stdout)
                raise
            footprint.sample()
            self._kinds[kind](self._random.choice(self.nodes))

        self._progress("Waiting for the last jobs")

        def all_ended() -> bool:
            return all(cluster.count(TERMINATED) + cluster.count(HELD) >= size for cluster, size in clusters.items())

        with contextlib.suppress(Error):
            wait_for("the jobs", all_ended, 600 + jobs, 1)
        footprint.sample()
        self._conclude()
        with contextlib.suppress(Error):
            wait_for("the clean-up", lambda: not self._leftovers())
        yield from self._verdict(clusters, plan)
        yield from footprint.figures()

    def _prepare(self) -> None:
        self._pool.configure(**self._knobs)
        self._pool.renew_allocations()

    def _conclude(self) -> None:
        self._prepare()  # a new agent sweeps its node for what a killed one has left
        self._pool.configure(**self._knobs, ALLOCATIONS=0)

    def _reruns(self, clusters: Collection[Cluster]) -> int:
        return sum(cluster.count(EVICTED) for cluster in clusters)

    def _submit(self, jobs: int, user: str) -> Cluster:
        self._pool.settle(timeout=300)
        cluster = self._pool.submit(SCRIPT, COMMANDS + _URLS, jobs=jobs, files={"input": INPUT}, user=user)
        wait_for("a job to begin", lambda: cluster.count(EXECUTE), 600, 0.05)
        return cluster

    def _verdict(self, clusters: dict[Cluster, int], plan: list[str]) -> Iterator[Figure]:
        wrong: collections.Counter[str] = collections.Counter()
        data = self._pool.rig["storage"].path("/data")
        for cluster, jobs in clusters.items():
            endings = [(event["Proc"], event.get("ReturnValue")) for event in cluster.events(TERMINATED)]
            for event in cluster.events(HELD):
                self._progress(f"A job of cluster {cluster.id} was held: {event.get('HoldReason')}")
            for process in range(jobs):
                codes = [code for proc, code in endings if proc == process]
                mistake = _mistake(cluster, process, codes, data if self.has_urls and process % 4 else cluster.folder)
                if mistake:
                    self._progress(f"Job {cluster.id}.{process}: {mistake}")
                    wrong[mistake] += 1
        leftovers = self._leftovers()
        for leftover in leftovers:
            self._progress(f"Left behind: {leftover}")
        yield Figure("jobs", sum(clusters.values()))
        yield Figure(f"faults, of {len({*plan})} kinds", len(plan))
        yield Figure("reruns", self._reruns(clusters), at_least=1)
        yield Figure("takeovers after a restart of the bridge", self._pool.bridge_log().count(" takes over attempt "))
        if "hooks out of memory" in plan:
            yield Figure("steps of hooks killed", self._steps_killed, at_least=1)
        for mistake in ("jobs lost", "jobs completed twice", "jobs with a wrong exit code or output"):
            yield Figure(mistake, wrong[mistake], at_most=0)
        yield Figure("jobs held", sum(cluster.count(HELD) for cluster in clusters), at_most=0)
        yield Figure("files and processes left", len(leftovers), at_most=0)

    def _during(self, fault: contextlib.AbstractContextManager[object], shortest: float, longest: float) -> None:
        with fault:
            time.sleep(self._random.uniform(shortest, longest))

    def _leftovers(self) -> list[str]:
        partial = self._pool.rig["storage"].path("/data").glob(".*.partial")
        staged = self._pool.login.path(RENDEZVOUS).glob("*/stage/*")
        return [*self._faults.leftovers(), *(path.name for path in (*partial, *staged))]

    @contextlib.contextmanager
    def _stopped_storage(self) -> Iterator[None]:
        grid_storage.control(self._pool.rig["storage"], "stop")
        yield
        grid_storage.control(self._pool.rig["storage"], "start")

    def _kill_home_schedd(self) -> None:
        self._kill("^condor_schedd", "ap")
        wait_for("the schedd to return", lambda: self._pool.ap.attempt("condor_q", "-totals").returncode == 0)

    def _kill(self, pattern: str, *hosts: str) -> None:
        for host in (self._pool.rig[name] for name in hosts):
            host.kill("KILL", host.pids(pattern))

    def _kill_hooks(self) -> None:
        """The steps that are under way, for some seconds, and then their fork server."""
        bridge, step = self._pool.bridge, r"python\S* -IS \S+/step\.py( \S+){4}$"

        def kill_steps() -> None:
            self._steps_killed += int(bridge.attempt("pkill", "--count", "-KILL", "-f", step).stdout)

        self._during(repeatedly(kill_steps, 0.1), 2, 4)
        bridge.attempt("pkill", "-KILL", "-U", "root", "-f", r"/fork_server\.py")

    @contextlib.contextmanager
    def _drained(self) -> Iterator[None]:
        self._pool.bridge.run("condor-hooks", "drain", "DEMO")
        yield
        self._pool.bridge.run("condor-hooks", "resume", "DEMO")

    def _time_limit(self, node: str) -> None:
        before = self._pool.allocations()
        self._faults.expire_allocation(node)
        wait_for("the time limit", lambda: not {*before} <= {*self._pool.allocations()}, 90)

    def _damage(self, late: bool) -> None:
        patterns = ("*/*/*.data/*.in", "*/*/*.data/*.out", "*/*/*.orders/*[0-9]", "*/reports/*[0-9]")
        with contextlib.ExitStack() as stack:
            for pattern in patterns:
                stack.enter_context(self._faults.damaged_files(pattern, late))
            time.sleep(self._random.uniform(2, 6))

    def _skew(self, node: str) -> None:
        self._knobs["PYTHON"] = self._faults.skewed_python(self._random.choice((-1, 1)))
        self._pool.configure(**self._knobs)
        self._faults.cancel_allocation(node)

    def _black_hole(self, node: str) -> None:
        self._pool.configure(**self._knobs, PROLOGUE=f"hostname -s | grep -vx {node}")
        time.sleep(self._random.uniform(4, 8))
        self._pool.configure(**self._knobs)


def _mistake(cluster: Cluster, process: int, endings: list[int | None], folder: Path) -> str:
    if len(endings) != 1:
        return "jobs completed twice" if endings else "jobs lost"
    name = f"{cluster.id}.{process}"
    expected = (
        3 if process % 7 == 3 else 0,
        f"{name} {hashlib.sha256(INPUT.encode()).hexdigest()} -\n",
        f"{INPUT}{name}\n" * (40 if process % 20 == 0 else 1),
    )
    try:
        found = (endings[0], cluster.read(f"out.{process}"), (folder / f"result.{name}").read_text())
    except OSError:
        return "jobs with a wrong exit code or output"
    return "" if found == expected else "jobs with a wrong exit code or output"
