"""The router's CPU time for 10,000 idle jobs: our routes on `ce`, and one stock route on `peer`.

Both run at the same time, so that other load on the machine slows both.
"""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from condor_hooks.common.errors import Error
from condor_hooks.testbed import boot, gateways
from condor_hooks.testbed.bench import Figure, cpu_seconds
from condor_hooks.testbed.gateways import BATCH, SITES, Gateway
from condor_hooks.testbed.host import wait_for
from condor_hooks.testbed.rig import Rig

JOBS = 10_000
POLLS = 10
_ROUTER = "^condor_job_router"
_POLL = "Checking for candidate jobs"
# A fifth of the jobs each: the route that they must get, their token's groups, and their commands.
_MIX = {
    "Condor_Pool": ("/vo", ""),
    "arm": ("/vo", '+WantRoute = "arm"'),
    "a100": ("/vo/special", '+WantRoute = "a100"'),
    "power": ("/vo/power", ""),
    "hpc": ("/vo", '+DESIRED_Sites = "T1_ELSEWHERE,T3_DEMO_HPC"'),
}


def run(rig: Rig, jobs: int = JOBS) -> Iterator[Figure]:
    ours, stock = both = gateways.start(rig)
    ours.host.write("/etc/grid-security/site.token", stock.token(SITES))
    routes = (boot.FILES / "gateway-bench.conf").read_text()
    routes += "".join(
        f"CONDOR_HOOKS_ROUTE_{route}_MAX_{limit} = {jobs}\n"
        for route in list(_MIX)[1:]
        for limit in ("JOBS", "IDLE_JOBS")
    )
    with ThreadPoolExecutor() as threads:
        list(threads.map(_fill_queue, both, (routes, ""), (jobs, jobs)))
        (routing, polling), (stock_routing, stock_polling) = threads.map(_measure, both, (jobs, jobs))
    taken = ours.host.run(*BATCH, "condor_q", "-all", "-af", "RouteName").split()
    if any(taken.count(route) != jobs // len(_MIX) for route in _MIX):
        raise Error(f"the jobs took the wrong routes: { {route: taken.count(route) for route in set(taken)} }")
    yield Figure(f"routing {jobs} jobs, one stock route", stock_routing, "CPU-s")
    yield Figure(f"routing {jobs} jobs, six routes", routing, "CPU-s")
    yield Figure("routing, six routes against one", routing / stock_routing, "x", at_most=1.2)
    yield Figure("each later poll, one stock route", stock_polling, "CPU-s")
    yield Figure("each later poll, six routes", polling, "CPU-s")
    yield Figure("each later poll, six routes against one", polling / stock_polling, "x", at_most=1.2)


def _fill_queue(gateway: Gateway, routes: str, jobs: int) -> None:
    host = gateway.host
    quiet = "CONDOR_FSYNC = false\nSCHEDD_INTERVAL = 300\nPERIODIC_EXPR_INTERVAL = 60\nSCHEDD_MIN_INTERVAL = 60\n"
    host.write("/etc/condor/config.d/70-bench.conf", quiet + "MAX_JOB_ROUTER_LOG = 1000000000\n")
    host.write("/etc/condor-batch/config.d/70-bench.conf", quiet)
    gateway.configure(routes)
    host.run(*BATCH, "condor_off", "-daemon", "negotiator")
    host.run("condor_off", "-daemon", "job_router")
    wait_for("the router to stop", lambda: not host.pids(_ROUTER))
    for group, commands in _MIX.values():
        host.write("/tmp/token", gateway.token(groups=[group]))
        environment = ["BEARER_TOKEN_FILE=/tmp/token", "_condor_SEC_CLIENT_AUTHENTICATION_METHODS=SCITOKENS"]
        description = f"executable = /bin/true\ninitialdir = /tmp\n{commands}\nqueue {jobs // len(_MIX)}\n"
        host.run("env", *environment, "condor_submit", "-", user="alice", stdin=description)


def _measure(gateway: Gateway, jobs: int) -> tuple[float, float]:
    """From the router's start until it follows all routed jobs, and for each poll after that."""

    def after_poll(number: int) -> float:
        # A poll logs at its start, and a second passes between polls.
        wait_for("the router", lambda: gateway.router_log().count(_POLL) - first > number, timeout=1200, every=0.05)
        return cpu_seconds(gateway.host, _ROUTER)

    first = gateway.router_log().count(_POLL)
    gateway.host.run("condor_on", "-daemon", "job_router")
    # The first poll submits the copies, the second updates the originals, and the third reads that back.
    routing = after_poll(3)
    polling = (after_poll(3 + POLLS) - routing) / POLLS
    if len(gateway.host.run(*BATCH, "condor_q", "-all", "-af", "ProcId").split()) != jobs:
        raise Error(f"the router of {gateway.host.name} has not routed all jobs")
    return routing, polling
