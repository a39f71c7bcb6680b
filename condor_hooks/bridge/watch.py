"""A site's thread for what only raises alarms: nodes that go unused, and certificates that run out."""

from __future__ import annotations

import contextlib
import time

from condor_hooks.bridge.node_watch import NodeWatch, WatchedNode
from condor_hooks.bridge.nodes import Node
from condor_hooks.bridge.state import SiteState
from condor_hooks.common.errors import Error
from condor_hooks.condor.pool import Pool
from condor_hooks.config import access
from condor_hooks.data.credentials import claims
from condor_hooks.data.grid.sessions import GridSessions
from condor_hooks.protocol.messages import TESTING
from condor_hooks.provision.loop import Queues
from condor_hooks.ssh import certificates
from condor_hooks.status.statistics import Credential

_INTERVAL, _LONGEST_INTERVAL = 2.0, 10.0
_RESOLVE_INTERVAL = 600.0  # for a change in one of ssh's own configuration files


class SiteWatch:
    def __init__(self, state: SiteState, queues: Queues) -> None:
        site = state.site
        self._state = state
        self.nodes = NodeWatch(site, Pool(site.collector, site.query_token_directory), queues, state.bridge.slot_logs)
        self.certificates: list[Credential] = []

    def run(self) -> None:
        state, files, resolved = self._state, {}, float("-inf")
        while True:
            if state.clock() - resolved > _RESOLVE_INTERVAL:
                files, resolved = self._credential_files(), state.clock()
            self.certificates = [
                Credential(files[found.path], f"the SSH certificate {found.path}", found.valid_from, found.expires)
                for found in certificates.among(files)
                if found.expires is not None
            ] + self._storage_token()
            began = time.monotonic()
            nodes = state.call(lambda: [*map(self._watched, state.nodes.alive())])
            pause = min(50 * (time.monotonic() - began), _LONGEST_INTERVAL)  # Jobs need the state thread more.
            self.nodes.update(nodes, state.clock(), state.time_of_day())
            time.sleep(max(_INTERVAL, pause))

    def _storage_token(self) -> list[Credential]:
        path = self._state.site.staging.storage_token
        with contextlib.suppress(Error):  # A transfer reports a file that cannot be read.
            token = GridSessions(self._state.site.staging).site_credential()._replace(proxy="")
            if token.expires < 2**33:
                issued = claims(token.token).get("iat")
                since = issued if isinstance(issued, int) and 0 < issued < token.expires else 0
                return [Credential("token:storage", f"the storage token {path}", since, max(0.0, token.expires))]
        return []

    def _credential_files(self) -> dict[str, str]:
        """Each with the kind of credential that it would be."""
        bridge, site = self._state.bridge, self._state.site
        files: dict[str, str] = {}
        for login in {*access.link_logins(bridge, site, access.login(bridge, site)).values()}:
            kind = "certificate:storage" if login.access.role.startswith("storage") else "certificate:login"
            for path in certificates.credential_files(login.access.hosts, login.access.options):
                files[path] = min(kind, files.get(path, kind))
        return dict(sorted(files.items()))

    def _watched(self, node: Node) -> WatchedNode:
        state, slot = self._state, node.slot
        has_other_alarm = bool(node.has_slot and state.slot_problem) or bool(node.confinement_problem())
        is_closed = node.is_draining or state.time_of_day() >= slot.retires or slot.problem == TESTING
        return WatchedNode(
            id=node.id,
            allocation=node.allocation,
            size=node.capacity.total,
            left=slot.dies - state.time_of_day(),
            is_empty=not node.workload.is_busy(),
            is_excused=has_other_alarm or is_closed or node.allocation.workload.exports,
            problem=slot.problem,
            starter_problem=None if node.has_slot else node.starter_problem,
        )
