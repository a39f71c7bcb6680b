"""What the operator's drains mean for a site, an allocation or a node at some time. Nothing here does I/O.

The provisioner and the nodes' registry each apply them, so slots close and jobs end on time even while the batch
system or the link does not answer.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from condor_hooks.backends import BatchState
from condor_hooks.provision.records import DRAINING, Control, Drain, LiveAllocation, Situation

CANCELLED = "an operator has cancelled it"
OVERDUE = "the deadline of a drain has passed"
DRAINED = "an operator is draining it"


class Terms(NamedTuple):
    """What all drains of one object come to."""

    starts: float  # when no job starts any more, or infinity
    deadline: float
    is_draining: bool
    ending: str  # why what still runs must end now


def in_force(control: Control, now: float) -> list[Drain]:
    return [drain for drain in control.drains or () if drain.until is None or now < drain.until]


def order(control: Control, now: float) -> str:
    return DRAINING if terms(control, now).is_draining else control.order


def terms(control: Control, now: float, allocation: str = "", host: str = "") -> Terms:
    """Those of the site, of an allocation as a whole, or of one of its nodes."""
    drains = [drain for drain in in_force(control, now) if drain.allocation in ("", allocation)]
    drains = [drain for drain in drains if drain.host in ("", host)]
    starts = min((drain.start for drain in drains), default=math.inf)
    deadline = min((drain.deadline for drain in drains if drain.deadline is not None), default=math.inf)
    # A cancellation does not depend on the clock, which may be set back.
    ending = CANCELLED if any(drain.cancels for drain in drains) else OVERDUE if now >= deadline else ""
    return Terms(starts, deadline, control.order == DRAINING or now >= starts or bool(ending), ending)


def next_change(control: Control, now: float) -> float:
    times = (time for drain in control.drains or () for time in (drain.start, drain.deadline, drain.until))
    return min((time for time in times if time is not None and time > now), default=math.inf)


def applied(situation: Situation, control: Control) -> Situation:
    """The drain of a single allocation is only shown to the decision, and not stored, so that it can be withdrawn."""
    site_order = order(control, situation.now)
    held = [_applied(live, control, situation.now, site_order == DRAINING) for live in situation.held]
    return situation._replace(order=site_order, held=held)


def _applied(live: LiveAllocation, control: Control, now: float, site_drains: bool) -> LiveAllocation:
    hosts = {drain.host for drain in in_force(control, now) if drain.allocation == live.name and drain.host}
    # An allocation of whose nodes each has a drain follows the last of them.
    parts = [terms(control, now, live.name, host) for host in (hosts if len(hosts) >= live.allocation.size else [""])]
    deadline, ending = max(part.deadline for part in parts), min(part.ending for part in parts)
    draining = ending or (DRAINED if not site_drains and all(part.is_draining for part in parts) else "")
    return live._replace(
        allocation=live.allocation._replace(draining=ending or live.allocation.draining or draining),
        deadline=deadline if deadline < math.inf else None,
        ending=(draining if live.state == BatchState.PENDING else ending) or None,
    )
