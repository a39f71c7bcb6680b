"""How soon condor_ssh_to_job echoes a key and how fast it copies, through files and through a tunnel."""

from __future__ import annotations

import contextlib
import statistics
import time
from collections.abc import Iterator

from condor_hooks.testbed.bench import ROUND_TRIP_MS, Figure
from condor_hooks.testbed.bench.split import distant
from condor_hooks.testbed.host import wait_for
from condor_hooks.testbed.pool import EXECUTE, ORDINARY, SPLIT, Cluster, Pool
from condor_hooks.testbed.services import TUNNELS, let_nodes_log_in
from condor_hooks.testbed.terminal import Terminal

_PAUSES = (*[0.13] * 15, *[0.57] * 4, 9.0)  # A user types, thinks, and returns once both sides poll their slowest.
_MIB = 64


def run(pool: Pool) -> Iterator[Figure]:
    yield from _measure(pool, "split, through files", at_most=0.3)
    with distant(pool):
        yield from _measure(pool, f"split, through files, {ROUND_TRIP_MS} ms to the login host", at_most=0.3)
    let_nodes_log_in(pool.login)
    pool.configure(**TUNNELS)
    wait_for("the tunnels", lambda: all(slot.get("CondorHooksTunnels") for slot in pool.slots()))
    yield from _measure(pool, "split, through a tunnel")
    yield from _measure(pool, "ordinary", ORDINARY)


def _measure(pool: Pool, name: str, site: str = SPLIT, at_most: float | None = None) -> Iterator[Figure]:
    job = pool.submit("sleep 3600", site=site)
    job.wait(EXECUTE)
    wait_for("a session", lambda: not job.ap.attempt("condor_ssh_to_job", job.id, "true", user=job.user).returncode)
    echoes = [*_echoes(job)]
    yield Figure(f"{name}: echoed key, median", statistics.median(echoes), "s", at_most=at_most)
    yield Figure(f"{name}: echoed key, longest of {len(echoes)}", max(echoes), "s", at_most=at_most)
    began = time.monotonic()
    job.ap.shell(f"condor_ssh_to_job {job.id} head -c {_MIB}M /dev/zero >/dev/null", user=job.user)
    yield Figure(f"{name}: {_MIB} MiB from the job, with the login", time.monotonic() - began, "s")
    job.command("condor_rm")


def _echoes(job: Cluster) -> Iterator[float]:
    with contextlib.closing(Terminal(job.ap.argv(["condor_ssh_to_job", job.id], job.user))) as terminal:
        terminal.expect(r"Welcome(?s:.*)\$ ")
        for pause in _PAUSES:
            time.sleep(pause)
            began = time.monotonic()
            terminal.type("k")
            terminal.expect("k")
            yield time.monotonic() - began
