"""Keeps the budget when the store is lost, or restored from a backup. The last status has a second copy of it."""

from __future__ import annotations

import math
from collections.abc import Mapping, MutableMapping

from condor_hooks.provision.budget import READING, core_seconds, cost, period, window
from condor_hooks.provision.records import CANCEL, END, Allocation, Charge, Price, ProvisionerStatus, Reading
from condor_hooks.provision.settings import NodeType

RECOVERED = "RECOVERED"  # in place of a node type


def recover(
    status: ProvisionerStatus,
    period_name: str,
    node_types: Mapping[str, NodeType],
    allocations: MutableMapping[str, Allocation],
    charges: MutableMapping[str, Charge],
    readings: MutableMapping[str, Reading],
) -> bool:
    """Put back what the status knows of and the store lacks. Returns whether there was any such thing."""
    last, tally = status.situation, status.situation.tally
    # The status of version 0.1.0 has no tally.
    span = period(period_name, last.now) if tally is None else window(tally.terms, tally.counted)
    now, price = min(max(last.now, tally.counted if tally else 0), span[1]), None
    if tally is not None and (tally.reading.hours or tally.reading.date):
        known = readings.get(READING)
        if known is None or known.seen < tally.reading.seen:
            readings[READING] = tally.reading
    missing = last.spent - core_seconds(charges.values(), span)
    if lacks_charges := missing > 1:
        # Only sums are known, so each is spread evenly over its time. The cores come last, since they end the recovery.
        if tally is not None:
            unit, split = tally.terms.unit, tally.reading.split(span)
            for part, total in (((span[0], split), tally.before), ((split, max(now, split + 1)), tally.after)):
                if (lacking := total - cost(charges.values(), part, unit, node_types)) > 1:
                    price = Price(unit, 1.0, lacking / (part[1] - part[0]))
                    charges[f"{RECOVERED}.{part[0]}.{part[1]}"] = Charge(RECOVERED, 0, *part, price=price)
            price = Price(unit, 0.0, 0.0)
        cores = math.ceil(missing / max(1.0, now - span[0]))
        charges[f"{RECOVERED}.{now}"] = Charge(RECOVERED, cores, now - missing / cores, now, price=price)
    ended = {decision.allocation for decision in status.decisions if decision.action in (CANCEL, END)}
    lost = [live for live in last.held if not any(live.name in known for known in (allocations, charges, ended))]
    for live in lost:  # They are taken back only to be ended and charged.
        allocations[live.name] = live.allocation._replace(draining="the bridge has lost its record of its nodes")
    return lacks_charges or bool(lost)
