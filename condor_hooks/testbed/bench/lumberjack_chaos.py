"""The chaos run for Lumberjack: batches under faults on the nodes, the link, the bridge and the access point."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Callable, Collection

from condor_hooks.common.errors import Error
from condor_hooks.testbed import batches
from condor_hooks.testbed.bench.chaos import COMMANDS, INPUT, SCRIPT, Chaos
from condor_hooks.testbed.boot import NODES
from condor_hooks.testbed.faults import repeatedly
from condor_hooks.testbed.host import wait_for
from condor_hooks.testbed.pool import RENDEZVOUS, Cluster, Pool

_URLS = """inputs = input, input, scp://storage/data/by-url, input
places = ./, scp://storage/data/, scp://storage/data/, sftp://storage/data/
input_way = $(Process) % 4 == 2 ? 2 : 0
arguments = $(Cluster).$(Process) $INT(code) $INT(seconds) $INT(copies) $INT(input_way)
"""
_SHARED = ("agent killed", "node killed", "allocation cancelled", "link cut", "sshd killed again and again")


class LumberjackChaos(Chaos):
    def __init__(self, pool: Pool, seed: int, progress: Callable[[str], None]) -> None:
        super().__init__(pool, seed, progress)
        shared = (*_SHARED, "daemon killed", "bridge rebooted", "shared filesystem full", "home schedd killed")
        self._kinds = {name: self._kinds[name] for name in shared} | {
            "private schedd killed": lambda _: self._kill("condor_schedd", *NODES),
            "access point's part killed again and again": lambda _: self._during(self._killed_calls(), 8, 14),
            "batches recalled": lambda _: self._recall(),
        }

    def _prepare(self) -> None:
        self._pool.hold_nodes(False)
        self._pool.ap.shell("cp -r ~alice/.ssh ~bob; echo User alice >~bob/.ssh/config; chown -R bob: ~bob/.ssh")
        batches.configure(self._pool, TYPE_EXPORT_NODES=2, TYPE_EXPORT_EXPORT_RUN_TIME="5s", HEARTBEAT_INTERVAL="2s")

    def _submit(self, jobs: int, user: str) -> Cluster:
        pool = self._pool
        cluster = pool.submit(
            SCRIPT, COMMANDS + _URLS, site=batches.EXPORT, jobs=jobs, files={"input": INPUT}, user=user
        )
        wait_for("a job to begin", lambda: any(pool.rig[node].pids("^/bin/bash .*job.sh") for node in NODES), 600, 0.3)
        return cluster

    def _conclude(self) -> None:
        """A new agent sweeps its node for what a killed one has left."""
        self._pool.submit("true", site=batches.EXPORT).wait()

    def _reruns(self, clusters: Collection[Cluster]) -> int:
        """A job's log does not show that a batch has given it back."""
        return sum(map(int, re.findall(r"has ended, with (\d+) jobs idle again", self._pool.bridge_log())))

    def _leftovers(self) -> list[str]:
        left = [*self._pool.login.path(RENDEZVOUS).glob("*/batches/*")]
        left += self._pool.ap.path("/var/lib/condor-hooks/lumberjack").glob("*/record")
        return [*super()._leftovers(), *map(str, left)]

    def _killed_calls(self) -> contextlib.AbstractContextManager[None]:
        return repeatedly(lambda: self._kill("lumberjack serve", "ap"), self._random.uniform(0.7, 2))

    def _recall(self) -> None:
        for batch in json.loads(self._pool.ap.run("condor-hooks", "lumberjack", "status", "--json")):
            with contextlib.suppress(Error):  # It has just ended.
                self._pool.ap.run("condor-hooks", "lumberjack", "recall", batch["name"])
