"""Whether allocations fit into a site's budget."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

from condor_hooks.check import DOUBTFUL, FAILED, GOOD, Finding
from condor_hooks.common.durations import format_duration
from condor_hooks.common.text import amount
from condor_hooks.config.settings import Site, site_prefix
from condor_hooks.provision.allowance import shortest_lifetime
from condor_hooks.provision.balance import Balance, in_words
from condor_hooks.provision.budget import in_unit
from condor_hooks.provision.records import GRANT, Situation
from condor_hooks.provision.settings import NodeType


def findings(site: Site, node_types: Mapping[str, NodeType], situation: Situation) -> Iterator[Finding]:
    """What the knobs alone rule out is a failure. What the bridge has spent by itself is a warning."""
    terms, knob = site.limits.terms, site_prefix(site.id) + "BUDGET"
    balance = Balance(terms, site.types, situation)
    if balance.closed:
        has_ended = situation.now >= balance.window[1]
        yield Finding(FAILED if has_ended else DOUBTFUL, "budget", f"{balance.closed}, so no allocation is submitted")
    if not terms.hours or (balance.closed and situation.now >= balance.window[1]):
        return
    start, end = balance.window
    stated = terms.spent if terms.period == GRANT else 0.0
    costs = {name: _least_cost(site, node_type, end - start) for name, node_type in node_types.items()}
    unfit = [name for name, hours in costs.items() if hours > terms.hours - stated]
    for name in unfit:
        seconds = format_duration(shortest_lifetime(node_types[name]))
        text = f"no allocation of the type {name} fits {in_words(terms)}"
        text += f", of which BUDGET_SPENT has {amount(stated)}" if stated else ""
        text += (
            f": the shortest, of {seconds}, costs {amount(costs[name])}. Raise {knob}, or lower DRAIN_PERIOD or NODES"
        )
        yield Finding(FAILED if len(unfit) == len(costs) else DOUBTFUL, "budget", text)
    if not unfit:
        is_spent = balance.left < 3600 * min(costs.values(), default=0)
        text = f"{amount(balance.left / 3600)} are left of {in_words(terms)}"
        yield Finding(DOUBTFUL if is_spent else GOOD, "budget", text + ", which no allocation fits" * is_spent)


def refusal(site: Site, situation: Situation) -> str:
    """Why not even a check may have an allocation."""
    balance = Balance(site.limits.terms, site.types, situation)
    return balance.closed or (f"{in_words(balance.terms)} is spent" if balance.amount and not balance.left else "")


def _least_cost(site: Site, node_type: NodeType, span: float) -> float:
    """Lifetimes are whole minutes."""
    seconds = min(60 * math.ceil(shortest_lifetime(node_type) / 60), node_type.lifetime, span)
    return in_unit(node_type.size, site.limits.terms.unit) * node_type.charge_factor * seconds / 3600
