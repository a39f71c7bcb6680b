"""How much room a split node has. Its slot knows that, except after a reboot of the bridge.

A *stray* then runs on the node without the slot's knowledge. It is an orphan, or an attempt that its job has taken
over from another slot.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

from condor_hooks.bridge.attempts import Attempt, AttemptLost
from condor_hooks.bridge.nodes import Node
from condor_hooks.bridge.records import AttemptState
from condor_hooks.protocol.messages import Resources

if TYPE_CHECKING:
    from condor_hooks.bridge.state import SiteState

_CLOSED_FOR = 10.0  # so that the schedd gives up a claim for which the node has no room


class Room:
    def __init__(self, state: SiteState) -> None:
        self._state, self._attempts, self._orphans = state, state.attempts, state.orphans
        self._watched = {attempt.node.name for attempt in self._attempts.all() if _is_stray(attempt)}

    def watch(self, node: Node) -> None:
        """It may have strays from now on."""
        self._watched.add(node.name)

    def admit(self, node: Node, share: Resources, newcomer: str) -> None:
        """The pool has preferred this job to those that are idle, so their orphans yield, the youngest first."""
        if not (strays := self._strays(node)):
            return

        def fits(others: Iterable[Attempt]) -> bool:
            taken = _taken(node, [one for one in others if one.name != newcomer])
            return all(not need or need + used <= have for need, used, have in zip(share, taken, node.size))

        occupants = self._occupants(node)
        if not fits(occupants):
            node.crowded_until = self._state.clock() + _CLOSED_FOR
            raise AttemptLost("Jobs from before a restart of the bridge still fill the node")
        yielding = sorted(filter(self._orphans.is_idle, strays), key=lambda one: self._state.usage.began(one.name))
        while not fits([*occupants, *yielding]):
            self._orphans.give_up(yielding.pop(), "another job needs its room")

    def occupied(self, node: Node) -> Resources:
        """What no other job can have of the node, or of its slot."""
        if not self._strays(node):
            return self._claimed(node)
        return Resources._make(map(max, self._claimed(node), _taken(node, self._occupants(node))))

    def reserved(self, node: Node) -> Resources:
        """What the node's slot must leave unclaimed.

        A job whose attempt is on one node may have taken the slot of another, whose own job then needs the first slot.
        So while such jobs return, a slot is held back only for those that their schedd has yet to find lost.
        """
        if not (strays := self._strays(node)):
            return Resources()
        if self._orphans.are_returning:
            return _taken(node, [one for one in strays if one.record.orphaned and not self._orphans.is_idle(one)])
        return Resources._make(used - claimed for used, claimed in zip(self.occupied(node), self._claimed(node)))

    def _strays(self, node: Node) -> list[Attempt]:
        if node.name not in self._watched:
            return []
        strays = [*filter(_is_stray, self._attempts.on(node).values())]
        if not strays:
            self._watched.remove(node.name)
        return strays

    def _occupants(self, node: Node) -> list[Attempt]:
        def needs_room(one: Attempt) -> bool:
            if one.record.state is AttemptState.SENDING:
                return self._orphans.of_job(one.record.job, one.owner.user) is None
            return not (one.record.final or self._orphans.is_idle(one))

        return [*filter(needs_room, self._attempts.on(node).values())]

    def _claimed(self, node: Node) -> Resources:
        return _sum((one.record.claim or one.record).share for one in self._attempts.in_slot_of(node.name).values())


def _is_stray(attempt: Attempt) -> bool:
    record, claim = attempt.record, attempt.record.claim
    is_moved = claim is not None and (claim.node != record.node or claim.share != record.share or claim.share.gpus > 0)
    return not record.final and (is_moved or bool(record.orphaned))


def _taken(node: Node, attempts: Collection[Attempt]) -> Resources:
    """The startd does not know which devices a stray has, and might assign any of them again."""
    taken = _sum(one.record.share for one in attempts)
    has_unknown_gpus = any(one.record.share.gpus and _is_stray(one) for one in attempts)
    return taken._replace(gpus=node.size.gpus) if has_unknown_gpus else taken


def _sum(shares: Iterable[Resources]) -> Resources:
    return Resources._make(map(sum, zip(Resources(), *shares)))
