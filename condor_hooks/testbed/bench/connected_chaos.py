"""The chaos runs for nodes that have a startd of their own: a connected node, and pods."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection

from condor_hooks.testbed import cluster
from condor_hooks.testbed.bench.chaos import COMMANDS, INPUT, SCRIPT, Chaos
from condor_hooks.testbed.boot import CONNECTED_NODE, FILES
from condor_hooks.testbed.host import wait_for
from condor_hooks.testbed.pool import EXECUTE, Cluster, Pool

_NO_URLS = """inputs = input, input, input, input
places = ./, ./, ./, ./
arguments = $(Cluster).$(Process) $INT(code) $INT(seconds) $INT(copies) 0
"""
_OF_THE_SITE = ("daemon killed", "bridge rebooted", "home schedd killed")
_OF_THE_NODE = ("agent killed", "node killed", "node silent", "allocation cancelled", "allocation suspended")
_OF_THE_CENTRE = ("link cut", "link cut beyond the lease", "shared filesystem full", "site drained")


class ConnectedChaos(Chaos):
    nodes = (CONNECTED_NODE,)
    has_urls = False
    _site_name, _drop_in = "T3_DEMO_NET", "connected.conf"

    def __init__(self, pool: Pool, seed: int, progress: Callable[[str], None]) -> None:
        super().__init__(pool, seed, progress)
        self._kinds = {name: self._kinds[name] for name in (*_OF_THE_SITE, *_OF_THE_NODE, *_OF_THE_CENTRE)}
        self._knobs["MAX_FAILURES"] = 1000  # On a busy machine a node can take a whole heartbeat timeout to start.
        self._kinds["startd killed"] = lambda node: self._kill(r"^\S*condor_startd", node)

    def _prepare(self) -> None:
        self._pool.hold_nodes(False)
        self._pool.configure((FILES / self._drop_in).read_text(), **self._knobs)

    def _submit(self, jobs: int, user: str) -> Cluster:
        files = {"input": INPUT}
        cluster = self._pool.submit(
            SCRIPT, COMMANDS + _NO_URLS, site=self._site_name, jobs=jobs, files=files, user=user
        )
        wait_for("a job to begin", lambda: cluster.count(EXECUTE), 600, 0.05)
        return cluster

    def _conclude(self) -> None:
        """A new agent sweeps its node for what a killed one has left."""
        self._pool.submit("true", site=self._site_name).wait(reruns=True)

    def _reruns(self, clusters: Collection[Cluster]) -> int:
        """A job whose starter has vanished is not logged as evicted."""
        return sum(one.count(EXECUTE) - len({event["Proc"] for event in one.events(EXECUTE)}) for one in clusters)


class PodChaos(ConnectedChaos):
    nodes = ("kube",)
    _site_name, _drop_in = "T3_DEMO_K8S", "kubernetes.conf"

    def __init__(self, pool: Pool, seed: int, progress: Callable[[str], None]) -> None:
        super().__init__(pool, seed, progress)
        self._kube = pool.rig["kube"]
        self._kinds = {name: self._kinds[name] for name in (*_OF_THE_SITE, "agent killed", "startd killed")} | {
            "pods deleted": lambda _: self._kube.run("kubectl", "delete", "pods", "--all", "--wait=false"),
            "relays killed": lambda node: self._kill(r"relay\.py", node),
            "API server down": lambda _: self._during(cluster.without_api_server(self._kube), 5, 25),
        }

    def _prepare(self) -> None:
        cluster.install(self._pool.rig)
        super()._prepare()

    def _leftovers(self) -> list[str]:
        items = json.loads(self._kube.run("kubectl", "get", "pods,secrets", "-o", "json"))["items"]
        return [*super()._leftovers(), *(f"{item['kind']} {item['metadata']['name']}" for item in items)]
