"""Keeps the budget when the store is lost, or restored from a backup. The last status has a second copy of it."""

from __future__ import annotations

import math
from collections.abc import MutableMapping

from condor_hooks.provision.budget import overlap, period
from condor_hooks.provision.records import CANCEL, END, Allocation, Charge, ProvisionerStatus

RECOVERED = "RECOVERED"  # in place of a node type


def recover(
    status: ProvisionerStatus,
    period_name: str,
    allocations: MutableMapping[str, Allocation],
    charges: MutableMapping[str, Charge],
) -> bool:
    """Put back what the status knows of and the store lacks. Returns whether there was any such thing."""
    last = status.situation
    span = period(period_name, last.now)
    missing = last.spent - sum(
        charge.cores * overlap((charge.started, charge.ended), span) for charge in charges.values()
    )
    if lacks_charges := missing > 1:
        # Only the sum is known, so it is spread evenly over the period so far.
        cores = math.ceil(missing / max(1.0, last.now - span[0]))
        charges[f"{RECOVERED}.{last.now}"] = Charge(RECOVERED, cores, last.now - missing / cores, last.now)
    ended = {decision.allocation for decision in status.decisions if decision.action in (CANCEL, END)}
    lost = [live for live in last.held if not any(live.name in known for known in (allocations, charges, ended))]
    for live in lost:  # They are taken back only to be ended and charged.
        allocations[live.name] = live.allocation._replace(draining="the bridge has lost its record of its nodes")
    return lacks_charges or bool(lost)
