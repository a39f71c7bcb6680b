"""What the split starter costs, beside an ordinary slot and plain scp."""

from __future__ import annotations

import contextlib
import functools
import re
import statistics
import time
from collections.abc import Callable, Iterator
from datetime import datetime

from condor_hooks.common.errors import Error
from condor_hooks.testbed.bench import ROUND_TRIP_MS, Figure, cpu_seconds, delayed, memory_kb, scale, warm_memory
from condor_hooks.testbed.boot import FILES
from condor_hooks.testbed.faults import AGENT, repeatedly
from condor_hooks.testbed.host import wait_for
from condor_hooks.testbed.pool import EXECUTE, FILE_TRANSFER, ORDINARY, RENDEZVOUS, SPLIT, TERMINATED, Cluster, Pool

ON_CN1 = 'requirements = CondorHooksNode =?= "cn1" || CondorHooksNode is undefined\n'
_IDLE_SECONDS = 30
_INPUT_STARTED, _INPUT_FINISHED = 2, 3  # HTCondor's types of file transfer event


def latency(pool: Pool) -> Iterator[Figure]:
    alone = statistics.median(_durations(pool, ORDINARY))
    rate = _rate(pool, ORDINARY)
    yield Figure("ordinary slot: median time of a job that does nothing", alone, "s")
    yield Figure("ordinary slot: such jobs, 8 at a time", rate, "jobs/s")
    for label, link in (("split slot", contextlib.nullcontext()), (f"{ROUND_TRIP_MS} ms round trip", distant(pool))):
        with link:
            near = label == "split slot"
            added = statistics.median(_durations(pool, SPLIT)) - alone
            yield Figure(f"{label}: median added time", added, "s", at_most=0.5 if near else 0.2)
            yield Figure(f"{label}: job rate", _rate(pool, SPLIT) / rate, "x ordinary", at_least=0.9 if near else 0.8)


def confinement(pool: Pool, rounds: int = 3) -> Iterator[Figure]:
    """cn2 loses its user namespaces, and the same jobs run on both nodes by turns."""
    python = "/usr/local/bin/node-python"
    pool.rig["cn1"].write(python, '#!/bin/sh\nexec python3 "$@"\n', 0o755)
    pool.rig["cn2"].write(python, (FILES / "no-user-namespaces.sh").read_text(), 0o755)
    pool.configure(PYTHON=python, UNCONFINED_OWNERS="alice")
    mechanisms = {slot["CondorHooksConfinement"] for slot in pool.renew_allocations()}
    times: dict[str, list[float]] = {"namespaces": [], "none": []}
    if mechanisms != times.keys():
        raise Error(f"the nodes confine their jobs by {sorted(mechanisms)}, and not by {sorted(times)}")
    for mechanism in [*times] * rounds:
        times[mechanism] += _durations(pool, SPLIT, place=f'requirements = CondorHooksConfinement == "{mechanism}"\n')
    pool.configure()
    pool.renew_allocations()
    # The node and the bridge look for news every 20 ms, so a median would move in steps of that size.
    confined, unconfined = (1000 * statistics.fmean(sorted(each)[: len(each) * 9 // 10]) for each in times.values())
    yield Figure("time that confinement adds to a job", confined - unconfined, "ms", at_most=30)


def files(pool: Pool, count: int = 10_000) -> Iterator[Figure]:
    """Each time runs from the start of the input transfer to the job's end."""
    iwd = pool.prepare({"job.sh": "#!/bin/sh\n[ -d many ] || { mkdir made; seq -w $1 | split -l 1 -a 4 - made/; }\n"})
    pool.ap.shell(f"cd {iwd}; mkdir many; seq -w {count} | split -l 1 -a 4 - many/", user="alice")
    ways = {"input": "transfer_input_files = many", "output": f"transfer_output_files = made\narguments = {count}"}
    for way, commands in ways.items():
        times: dict[str, list[float]] = {ORDINARY: [], SPLIT: []}
        for site in [*times] * 3:
            job = pool.submit_from(iwd, f"{commands}\nrequest_disk = 1GB", site=site)
            job.wait()
            times[site].append(_times(job, TERMINATED)[0] - _times(job, FILE_TRANSFER, _INPUT_STARTED)[0])
            pool.ap.run("rm", "-rf", f"{iwd}/made", f"{iwd}.log")
        ordinary, split = map(statistics.median, times.values())
        yield Figure(f"ordinary slot: a job with {count} small {way} files", ordinary, "s")
        yield Figure(f"split slot: a job with {count} small {way} files", split / ordinary, "x as long", at_most=1.5)


def autoclusters(pool: Pool, jobs: int = 20_000) -> Iterator[Figure]:
    """Idle jobs for another site, first all with the same files, and then each with its own."""
    counts, shares = [], []
    for name in ("all", "$(Process)"):
        commands = f'+TransferInput = "{name}.in"\ntransfer_output_files = {name}.out\nlog =\noutput =\nerror ='
        job = pool.submit("true", commands, site="T2_ELSEWHERE", jobs=jobs)
        pool.submit("true", user="bob").wait()  # A schedd offers only the first 10,000 jobs of an owner.
        began, before = time.monotonic(), cpu_seconds(pool.ap, "^condor_negotiator")
        time.sleep(_IDLE_SECONDS)
        shares.append((cpu_seconds(pool.ap, "^condor_negotiator") - before) / (time.monotonic() - began))
        counts.append(len({*job.command("condor_q", "-af", "AutoClusterId").split()}))
        _remove(pool, f"ClusterId == {job.id}")
    yield Figure(f"{jobs} jobs with the same files: negotiator's CPU", 100 * shares[0], "% of a core")
    yield Figure(f"{jobs} jobs with files of their own: negotiator's CPU", 100 * shares[1], "% of a core")
    yield Figure("autoclusters that their own files add", counts[1] - counts[0], at_most=0)


def idle(pool: Pool) -> Iterator[Figure]:
    """Counts the system calls that name a path on the shared filesystem, with eight jobs running."""
    job = pool.submit("sleep 600", ON_CN1, jobs=8)
    job.wait(EXECUTE, 8)
    time.sleep(20)  # for the polling to back off
    node = pool.rig["cn1"]
    attach = [option for pid in node.pids(AGENT) for option in ("-p", str(pid))]
    calls = node.attempt("timeout", str(_IDLE_SECONDS), "strace", "-qq", "-e", "trace=%file", *attach).stderr
    _remove(pool, f"ClusterId == {job.id}")
    count = sum(RENDEZVOUS in line for line in calls.splitlines())
    yield Figure("quiet node: shared filesystem operations", count / _IDLE_SECONDS, "/s", at_most=2, at_least=0.1)


def transfer(pool: Pool) -> Iterator[Figure]:
    # The job's ballast is freed as its result is reported: see warm_memory.
    iwd = pool.prepare({"job.sh": "#!/bin/sh\nmv big returned\nmkdir warm\nhead -c 1500M /dev/zero >warm/ballast\n"})
    pool.ap.shell(f"head -c 1G /dev/urandom >{iwd}/big", user="alice")
    pool.bridge.shell("head -c 1G /dev/urandom >/tmp/big", user="condor")
    scp = ["scp", "-q", "-i", "/etc/condor/hpc/key", "-o", "UserKnownHostsFile=/etc/condor/hpc/known_hosts"]
    remote = "hpcuser@login:/gpfs/projects/demo/big"
    ways = {"to the node": ("/tmp/big", remote), "from the node": (remote, "/tmp/big")}
    times: dict[str, list[float]] = {name: [] for way in ways for name in (way, f"scp {way}")}
    for _ in range(3):
        for way, ends in ways.items():
            with warm_memory(pool.ap):
                pool.bridge.shell("rm /tmp/big" if ends[0] == remote else ":")
            began = time.monotonic()
            pool.bridge.run(*scp, *ends, user="condor")
            times[f"scp {way}"].append(time.monotonic() - began)
        pool.login.run("rm", "/gpfs/projects/demo/big")
        with warm_memory(pool.ap):
            big = pool.submit_from(iwd, "transfer_input_files = big\nrequest_disk = 2GB")
            wait_for(
                "the input on the bridge", functools.partial(_times, big, FILE_TRANSFER, _INPUT_FINISHED), 300, 0.05
            )
        big.wait(timeout=600)
        for way, seconds in zip(ways, _transfer_times(pool, big)):
            times[way].append(seconds)
        pool.ap.shell(f"cd {iwd}; cmp big returned; rm returned {iwd}.log")
    for way in ways:
        baseline = statistics.median(times[f"scp {way}"])
        yield Figure(f"scp of 1 GiB {way}", 1024 / baseline, "MiB/s")
        yield Figure(f"1 GiB sandbox {way}", baseline / statistics.median(times[way]), "x scp", at_least=1)
    yield from _beside_transfers(pool, iwd)
    pool.ap.run("rm", "-r", iwd)
    pool.bridge.run("rm", "/tmp/big")


def _beside_transfers(pool: Pool, iwd: str) -> Iterator[Figure]:
    """Small jobs, heartbeats and memory while a large sandbox crawls over a distant link."""
    peaks, waits, seen = [0], [0.0], dict[str, float]()
    reports = next(pool.login.path(RENDEZVOUS).glob("*/reports"))

    def watch_reports() -> None:
        now = time.monotonic()
        waits.extend(
            now - seen.setdefault(path.name, now) for path in reports.glob("*[0-9]") if "probe" not in path.name
        )

    def watch_memory() -> None:
        pids = pool.bridge.pids(r"step\.py|fork_server\.py|condor_hooks daemon bridge")
        peaks.extend(memory_kb(pool.bridge, pid, "status", "VmHWM") for pid in pids)

    with distant(pool):
        before = statistics.median(_durations(pool, SPLIT, jobs=7))
        big = pool.submit_from(iwd, "transfer_input_files = big\nrequest_disk = 2GB")
        big.wait(EXECUTE, timeout=300)
        with repeatedly(watch_reports, 0.02), repeatedly(watch_memory, 2):
            beside = statistics.median(_durations(pool, SPLIT, jobs=7))
            big.wait(timeout=900)
    yield Figure("during that transfer: added delay of a small job", beside - before, "s", at_most=0.5)
    yield Figure("during that transfer: longest wait of a heartbeat", max(waits), "s", at_most=1)
    yield Figure("during that transfer: largest process of ours on the bridge", max(peaks) / 1024, "MB")


def memory(pool: Pool, jobs: int = 500) -> Iterator[Figure]:
    """The timers have their defaults. With the testbed's, a starter would leak in a minute what it does in hours."""
    timers = {"HEARTBEAT_INTERVAL": "20s", "LINK_TIMEOUT": "60s", "USAGE_INTERVAL": "5m"}
    pool.configure(CPUS=jobs // 2, MEMORY=f"{jobs}GB", **timers)
    pool.renew_allocations()

    def private_kb() -> int:
        pids = [int(pid) for pid in pool.bridge.run("ps", "-e", "-o", "pid=").split()]
        return sum(memory_kb(pool.bridge, pid, "smaps_rollup", "Private_(?:Clean|Dirty)") for pid in pids)

    before = private_kb()
    job = pool.submit("exec sleep 3600", jobs=jobs)
    wait_for(
        "all jobs to run", lambda: sum(len(pool.rig[n].pids("^sleep 3600")) for n in ("cn1", "cn2")) == jobs, 900, 3
    )
    wait_for("the hooks to sleep", lambda: not pool.bridge.pids(r"step\.py"), 120)
    each = (private_kb() - before) * 1024 / 1e6 / jobs
    # Shadows that stop all at once would time out on two cores, and then wait for their leases.
    for first in range(0, jobs, 50):
        _remove(pool, f"ClusterId == {job.id} && ProcId < {first + 50}")
    pool.configure()
    pool.renew_allocations()
    yield Figure(f"private memory on the bridge for each of {jobs} running jobs", each, "MB", at_most=2.5)


PARTS: dict[str, Callable[[Pool], Iterator[Figure]]] = {
    "latency": latency,
    "confinement": confinement,
    "files": files,
    "autoclusters": autoclusters,
    "idle": idle,
    "transfer": transfer,
    "memory": memory,
    "scale": scale.run,
}


@contextlib.contextmanager
def distant(pool: Pool) -> Iterator[None]:
    with delayed(pool.login) as port:
        pool.configure(LOGIN_HOSTS=f"hpcuser@login:{port}")
        try:
            yield
        finally:
            pool.configure()


def _durations(pool: Pool, site: str, jobs: int = 25, place: str = ON_CN1) -> list[float]:
    """From the end of the input transfer to the job's end in the user's log, for jobs that run one at a time."""
    job = pool.submit("true", f"{place}request_cpus = 5", site=site, jobs=jobs)
    job.wait(times=jobs, timeout=600)
    begins, ends = _times(job, FILE_TRANSFER, _INPUT_FINISHED), _times(job, TERMINATED)
    return [ends[process] - begins[process] for process in ends]


def _rate(pool: Pool, site: str, jobs: int = 160) -> float:
    job = pool.submit("true", ON_CN1, site=site, jobs=jobs)
    job.wait(times=jobs, timeout=600)
    return jobs / (max(_times(job, TERMINATED).values()) - min(_times(job, FILE_TRANSFER, _INPUT_STARTED).values()))


def _times(job: Cluster, number: int, transfer_type: int | None = None) -> dict[int, float]:
    """When each job had this event. The event's own timestamp is cut to whole seconds."""
    events = (event for event in job.events(number) if event.get("Type") == transfer_type)
    return {event["Proc"]: datetime.fromisoformat(event["EventTime"]).timestamp() for event in events}


def _transfer_times(pool: Pool, job: Cluster) -> list[float]:
    """From the hook's first call until the input is whole, and from the result until the output is unpacked."""
    found = re.findall(
        rf"^(\S+ \S+) \w+: job \S+#{job.id}\.0#\d+ (?:begins|is sent|returns|ends)", pool.bridge_log(), re.M
    )
    begins, sent, returns, ends = (datetime.strptime(stamp, "%m/%d/%y %H:%M:%S.%f") for stamp in found)
    return [(sent - begins).total_seconds(), (ends - returns).total_seconds()]


def _remove(pool: Pool, constraint: str) -> None:
    pool.ap.run("condor_rm", "-constraint", constraint)
    query = ["condor_q", "-all", "-constraint", constraint, "-af", "ClusterId"]
    wait_for("the jobs to end", lambda: not pool.ap.run(*query), 600, 1)
