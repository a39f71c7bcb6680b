"""What to do about a site's allocations, given what the batch system and the nodes say."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from condor_hooks.batch import Listed, State


@dataclass(frozen=True)
class Nodes:
    """What the bridge knows of one allocation's nodes."""

    seen: int = 0
    alive: int = 0
    beating: bool = False  # one has reported just now
    attempts: int = 0


@dataclass(frozen=True)
class Held:
    """An allocation that was submitted and is not known to have ended."""

    name: str
    size: int
    nodes: Nodes
    missing: bool  # it has been absent from the listing for long enough to be believed
    overdue: bool  # it has run for long enough that all of its nodes should have reported


@dataclass(frozen=True)
class Plan:
    ended: Mapping[str, str]  # each with the reason
    cancel: Mapping[str, str]
    drain: frozenset[str]
    submit: int


def decide(wanted: int, held: Sequence[Held], listing: Mapping[str, Listed]) -> Plan:
    """Keep `wanted` allocations. `held` is oldest first, and `listing` has only this bridge's allocations."""
    ended = {
        one.name: f"the batch system reports {listing[one.name].word}"
        for one in held
        if one.name in listing and listing[one.name].state is State.ENDED
    }
    if any(one.nodes.beating and one.name not in listing for one in held):
        return Plan(ended, {}, frozenset(), 0)  # the listing is wrong, so it justifies no action
    ended.update((one.name, "the batch system no longer lists it") for one in held if one.missing)

    known = {one.name for one in held}
    cancel = {
        name: "this bridge has no record of it"
        for name, listed in listing.items()
        if name not in known and listed.state is not State.ENDED
    }
    useful = []
    for one in (one for one in held if one.name not in ended):
        if one.name in listing and not one.nodes.alive and (one.overdue or one.nodes.seen >= one.size):
            cancel[one.name] = "all of its nodes are gone" if one.nodes.seen else "none of its nodes reported"
        else:
            useful.append(one)

    useful.sort(key=lambda one: (not one.nodes.attempts, not one.nodes.alive))
    surplus = useful[wanted:]
    cancel.update(
        (one.name, "it is no longer wanted") for one in surplus if one.name in listing and not one.nodes.attempts
    )
    return Plan(ended, cancel, frozenset(one.name for one in surplus), max(0, wanted - len(useful)))
