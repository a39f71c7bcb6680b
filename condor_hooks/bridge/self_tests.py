"""The bridge's side of a node's self-test: what the node is to try, and what follows from its result."""

from __future__ import annotations

import dataclasses
import hashlib
import logging
from typing import TYPE_CHECKING

from condor_hooks.common.text import printable
from condor_hooks.config.settings import Site
from condor_hooks.protocol import capabilities
from condor_hooks.protocol.messages import TESTING, UNCONFINED, JobServices, SelfTest, SelfTestResult
from condor_hooks.provision.settings import NodeType

if TYPE_CHECKING:
    from condor_hooks.bridge.nodes import Node
    from condor_hooks.bridge.state import SiteState

log = logging.getLogger(__name__)
_UNTRIED = "the node has yet to try its services"


def self_test(site: Site, node_type: NodeType, supplies: JobServices | None = None, lacking: str = "") -> SelfTest:
    """`lacking` says which service does not work on the node. Without `supplies`, none is known to."""
    policy, script, timeout = site.policy(node_type), node_type.self_test, node_type.self_test_timeout
    images = node_type.image_paths if node_type.workload.slots_on_bridge else []
    tried = site.directory, policy.prologue, policy.default_image, policy.binds, policy.starter, script, images
    if supplies is None and site.services.names and node_type.workload.slots_on_bridge:
        lacking = _UNTRIED
    # The node probes the squid by itself, and so need not do it again.
    supplies = supplies and supplies._replace(frontier_port=0)
    key = hashlib.sha256(repr(tried).encode()).hexdigest()[:16]
    return SelfTest(key, policy, script, timeout, supplies, lacking, images or None)


def feasible_test(site: Site, node_type: NodeType, supplies: JobServices | None = None, lacking: str = "") -> SelfTest:
    """While /cvmfs or a mirror is missing, no job matches that needs it, so an image in there is left for later."""
    if not node_type.workload.slots_on_bridge:
        return self_test(site, node_type, supplies, lacking)
    services, cvmfs, mirrors = site.services, supplies and supplies.cvmfs, supplies.mirrors if supplies else {}
    missing = [f"/files/{mirror.name}/" for mirror in services.mirrors if mirror.name not in mirrors]
    if cvmfs:
        replicas = services.cvmfs_repositories if services.cvmfsexec else ()
        missing += [f"/cvmfs/{replica.name}/" for replica in replicas if replica.name not in cvmfs.repositories]
    elif services.mounts_cvmfs:
        missing.append("/cvmfs/")
        if node_type.default_image.startswith("/cvmfs/"):
            node_type = dataclasses.replace(node_type, default_image="", self_test="")
    images = tuple((name, path) for name, path in node_type.images if not any(part in f"{path}/" for part in missing))
    return self_test(site, dataclasses.replace(node_type, images=images), supplies, lacking)


class NodeSelfTest:
    """A split node is tested anew when its knobs change. A connected one keeps those that it was submitted with."""

    def __init__(self, node: Node, state: SiteState) -> None:
        self._node, self._state = node, state
        self.wanted = feasible_test(state.site, self._node_type)
        self._failure: SelfTestResult | None = None
        self._failed_at = state.clock()

    @property
    def passed(self) -> bool:
        """An agent that has no self-test counts as having passed."""
        node = self._node
        if capabilities.SELF_TEST not in node.agent.capabilities:
            return True
        return node.record.tested == self.wanted.key if node.has_slot else node.record.tested is not None

    @property
    def is_fit(self) -> bool:
        return self.passed and not self._cannot_confine

    @property
    def problem(self) -> str:
        """Why the node takes no jobs."""
        if self.passed:
            return ""
        if self._failure is None:
            return TESTING
        return self._failure.reason + ("" if self._failure.conclusive else f" ({self.wanted.lacking or 'for now'})")

    @property
    def failure(self) -> str:
        """The node's name and what it has found, if that is surely the fault of the node or of its knobs."""
        node, failure = self._node, self._failure
        problem = failure.problem if failure and failure.conclusive else node.record.lost and self._cannot_confine
        return problem and f"{node.id.host} failed its self-test: {problem}"

    def supply(self, supplies: JobServices, lacking: str) -> None:
        wanted = feasible_test(self._state.site, self._node_type, supplies, lacking)
        if wanted.key != self.wanted.key:
            self._failure = None
        if wanted != self.wanted:
            self.wanted = wanted
            if not self.passed:
                self._state.outbox.renew(self._node.name)

    def apply_result(self, result: SelfTestResult | None) -> None:
        node, before = self._node, self.failure
        if result is None or node.record.lost or (node.has_slot and result.key != self.wanted.key):
            return
        if result.problem:
            self._failure = result._replace(problem=printable(result.problem))
            node.update(node.record._replace(tested=None))
        else:
            passed = SelfTestResult(printable(result.key, 64))
            if passed.key != node.record.tested:
                self._state.nodes.passed[node.allocation.node_type] = passed
            node.update(node.record._replace(tested=passed.key))
            self._failure = None
        if self.failure and not before:
            self._failed_at = self._state.clock()
            log.warning("%s: allocation %s: %s", self._state.site.id, node.id.allocation, self.failure)

    def tend(self, now: float) -> str:
        """Returns why the node should be given up, if it should.

        One that has had jobs fails because a knob has changed, and one that cannot confine them lacks only a knob.
        Those give the administrator time to act.
        """
        node = self._node
        if self.is_awaited:
            node.last_busy = now
        reason = self.problem if self.failure else self._cannot_confine
        patience = max(node.late_after, self._node_type.idle_timeout if node.record.worked or not self.failure else 0)
        return reason if reason and now - self._failed_at > patience and not node.workload.is_busy() else ""

    @property
    def is_awaited(self) -> bool:
        """No job can come meanwhile, so this is not idleness."""
        node = self._node
        return node.has_slot and not self.passed and self._failure is None and not node.allocation.draining

    @property
    def _cannot_confine(self) -> str:
        return self._node.confinement_problem() if self._node.record.description.confinement == UNCONFINED else ""

    @property
    def _node_type(self) -> NodeType:
        return self._state.site.node_type(self._node.allocation.node_type)
