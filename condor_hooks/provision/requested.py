"""The policy request: what the requests for a node type come to. Nothing here does I/O or reads a clock."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from condor_hooks.backends import BatchState
from condor_hooks.provision.records import LiveAllocation, Request


class Wanted(NamedTuple):
    """`held` are kept even when they are empty. The rest is about further allocations."""

    held: int
    waiting: int  # in the batch queue
    most: int  # that wait or run
    trims_waiting: bool
    trims_running: bool
    reason: str


def wanted(requests: Sequence[Request], node_type: str) -> Wanted:
    """Requests add up. An excess is removed only as far as all of them allow that, and so is if there is none."""
    own = [request for request in requests if request.node_type == node_type]
    held, waiting = sum(request.held for request in own), sum(request.waiting for request in own)
    most, removals = sum(request.most for request in own), {request.excess for request in own}
    parts = [*([f"{held} to be held"] if held else []), *([f"{waiting} waiting, and {most} in all"] if most else [])]
    asked = f"{' and '.join(sorted({request.identity for request in own}))} asked for {', and for '.join(parts)}"
    reason = asked if parts else "no request asks for any"
    return Wanted(held, waiting, most, removals <= {"IDLE", "ALL"}, removals <= {"ALL"}, reason)


def excess(further: Sequence[LiveAllocation], asked: Wanted) -> list[LiveAllocation]:
    """`further` has the most valuable first."""
    waiting = [live for live in further if _waits(live)]
    running = [live for live in further if not _waits(live)]
    room = max(0, min(asked.waiting, asked.most - len(running)))
    return [*(waiting[room:] if asked.trims_waiting else ()), *(running[asked.most :] if asked.trims_running else ())]


def lacking(further: Sequence[LiveAllocation], asked: Wanted) -> int:
    return min(asked.waiting - sum(map(_waits, further)), asked.most - len(further))


def _waits(live: LiveAllocation) -> bool:
    return not live.nodes.seen and live.state != BatchState.RUNNING
