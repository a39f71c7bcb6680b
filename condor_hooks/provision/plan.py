"""What one cycle has decided, and why."""

from __future__ import annotations

from dataclasses import dataclass, field

from condor_hooks.provision.demand import Demand, kind_of
from condor_hooks.provision.records import SUBMIT, Decision, LiveAllocation
from condor_hooks.provision.settings import NodeType


@dataclass
class Plan:
    decisions: list[Decision] = field(default_factory=list)
    notes: dict[str, str] = field(default_factory=dict)  # by node type, why no more is submitted
    refusals: dict[str, str] = field(default_factory=dict)  # the same, where a cap, the budget or a failure is why
    spare: set[str] | None = None  # allocations that no idle job needs, if the queues were read
    expired: set[str] = field(default_factory=set)  # node types of which one goes for want of jobs
    futile: set[str] = field(default_factory=set)  # allocations that go unused, though jobs seem to match them
    unplaced: dict[str, int] = field(default_factory=dict)  # by node type, the jobs for which no room can be had
    longest_jobs: dict[str, float] = field(default_factory=dict)  # by node type, of those that its submissions are for
    trusted: bool = True  # the listing made sense

    def add(self, action: str, live: LiveAllocation, reason: str) -> None:
        self.decisions.append(Decision(action, live.allocation.node_type, live.name, reason))

    def submit(self, node_type: NodeType, lifetime: float, reason: str) -> None:
        short = f"; the budget cuts it to {lifetime / 3600:.1f} h" if lifetime < node_type.lifetime else ""
        self.decisions.append(Decision(SUBMIT, node_type.id, "", reason + short, lifetime))

    def note_futility(self, live: LiveAllocation, demand: Demand | None) -> None:
        """For an allocation that goes."""
        has_jobs = live.nodes.paused or (demand is not None and demand.count(kind_of(live)))
        if live.nodes.seen and not live.nodes.worked and has_jobs:
            self.futile.add(live.name)

    def explain(self, node_type: str, sentence: str) -> None:
        """Add this to the node type's note, and to the reason of each of its submissions."""
        if node_type in self.notes:
            self.notes[node_type] += f"; {sentence}"
        self.decisions = [
            decision._replace(reason=f"{decision.reason}; {sentence}")
            if (decision.action, decision.node_type) == (SUBMIT, node_type)
            else decision
            for decision in self.decisions
        ]


def sentence(decision: Decision) -> str:
    words = [decision.action, "allocation", decision.allocation, decision.node_type and f"of {decision.node_type}"]
    return f"{' '.join(filter(None, words))}: {decision.reason}"
