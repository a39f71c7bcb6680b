"""Keeps the budget when the state database is lost. The provisioner's last status has a second copy of it."""

from __future__ import annotations

import math
from collections.abc import MutableMapping

from condor_hooks.provision.budget import period
from condor_hooks.provision.records import Allocation, Charge, Situation

RECOVERED = "RECOVERED"  # in place of an allocation's name and of its node type


def recover(
    last: Situation,
    period_name: str,
    allocations: MutableMapping[str, Allocation],
    charges: MutableMapping[str, Charge],
) -> None:
    """Charge what had been spent, and take the live allocations back so that they are ended and charged too."""
    if last.spent:
        # Only the sum is known, so it is spread evenly over the period so far.
        cores = math.ceil(last.spent / max(1.0, last.now - period(period_name, last.now)[0]))
        charges[RECOVERED] = Charge(RECOVERED, cores, last.now - last.spent / cores, last.now)
    for live in last.held:
        allocations[live.name] = live.allocation._replace(draining="the bridge has lost its record of its nodes")
