"""The policy vacuum: with no sight of any queue, the use of the slots is the only sign of work."""

from __future__ import annotations

from collections.abc import Sequence

from condor_hooks.provision.records import LiveAllocation
from condor_hooks.provision.settings import NodeType


def use(active: Sequence[LiveAllocation], only_gpus: bool) -> float:
    """The percentage that is taken of the scarcest resource."""
    rooms = [room for live in active for room in live.nodes.rooms]
    totals, used = (
        map(sum, zip(*([room[side].gpus] if only_gpus else room[side] for room in rooms))) for side in (0, 1)
    )
    return max((100 * taken / total for total, taken in zip(totals, used) if total), default=0.0)


def awaited(
    node_type: NodeType, active: Sequence[LiveAllocation], retiring: int, since_expiry: float, only_gpus: bool
) -> tuple[int, str]:
    """How many allocations should be in the batch queue, and why.

    `retiring` are those that drain and still have jobs. `since_expiry` is the time since one went for want of any.
    """
    running = [live for live in active if live.nodes.alive]
    if running:
        percent = use(running, only_gpus)
        if percent < node_type.ramp_threshold:
            return 0, f"the slots' use is {percent:.0f}%, below the RAMP_THRESHOLD of {node_type.ramp_threshold}%"
        return max(node_type.scouts, len(running) + retiring), f"the slots' use is {percent:.0f}%"
    if since_expiry < node_type.scout_interval:
        return 0, f"the last allocation found no work; scouts go in {node_type.scout_interval - since_expiry:.0f} s"
    if retiring:
        return max(node_type.scouts, retiring), "it replaces one that drains"
    return node_type.scouts, "it is a scout"
