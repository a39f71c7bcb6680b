"""Attempts whose starters have died with their startd, as at a reboot of the bridge. Their jobs may take them over."""

from __future__ import annotations

import contextlib
import logging
import math
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

from condor_hooks.bridge.attempts import Attempt
from condor_hooks.bridge.records import AttemptState, Claim
from condor_hooks.common.errors import Error, StoreError
from condor_hooks.condor.pool import JobPlace, Pool
from condor_hooks.data.kept_output import by_schedd
from condor_hooks.protocol.messages import EXITED, STOPPED, Outcome
from condor_hooks.slots.folder import startd_mark

if TYPE_CHECKING:
    from condor_hooks.bridge.nodes import Node
    from condor_hooks.bridge.state import SiteState

log = logging.getLogger(__name__)
_MATCHING = 300  # A job that is idle for longer than a few negotiation cycles is not about to come.
_JOB_LEASE = 2400  # HTCondor's default, after which a job whose schedd cannot be read counts as idle


class Orphans:
    def __init__(self, state: SiteState) -> None:
        self._state, self._attempts = state, state.attempts
        self._by_job = {attempt.record.job: attempt for attempt in self._attempts.all() if attempt.record.orphaned}
        self._idle: set[str] = set()  # the jobs among them that wait for a slot
        self._last_turned_idle = -math.inf

    def of_job(self, job: str, user: str) -> Attempt | None:
        orphan = self._by_job.get(job)
        return orphan if orphan and orphan.owner.user == user else None

    def prepare(self, uid: int, name: str, key: str) -> None:
        """Note what a takeover would need."""
        attempt = self._attempts.find(uid, name)
        if not attempt.record.origin:  # whose result is kept anyway
            self._attempts.store(attempt, attempt.record._replace(key=key, startd=self._startd(attempt.slot_node)))

    def keep(self, attempt: Attempt) -> bool:
        """Its hook is gone. Returns whether it has been seen to, which is only if its startd is gone too."""
        state, record = self._state, attempt.record
        if not record.startd or record.startd == self._startd(attempt.slot_node):
            return False
        if not _is_of_use(attempt):
            self.give_up(attempt, "it has failed, or was being stopped")
            return True
        if earlier := self._by_job.get(record.job):
            self.give_up(earlier, "its job has a later attempt")
        order = record.order and record.order._replace(streams=None, suspended=None)
        record = record._replace(uid=0, order=order, claim=None, lost_slot=attempt.slot_node.name)
        self._attempts.rebind(attempt, record._replace(orphaned=state.time_of_day()))
        self._by_job[record.job] = attempt
        state.room.watch(attempt.node)
        state.transfers.want(attempt.name, {})
        log.info("%s: job %s has lost its starter, but not attempt %s", state.site.id, record.job, attempt.name)
        return True

    def forget(self, attempt: Attempt) -> None:
        if attempt.record.orphaned:
            del self._by_job[attempt.record.job]
            self._idle.discard(attempt.record.job)

    def take_over(self, node_name: str, uid: int, name: str, key: str) -> Attempt | None:
        """Put the job's orphan in the place of this new attempt, unless the job has changed. It may come twice."""
        attempts = self._attempts
        heir = next((one for one in attempts.in_slot_of(node_name).values() if _has_replaced(one, uid, name)), None)
        if heir is None:
            new = attempts.find(uid, name)
            heir = self.of_job(new.record.job, new.owner.user)
            if heir and (heir.record.key != key or not _is_of_use(heir)):
                self.give_up(heir, "its job has changed" if heir.record.key != key else "it has failed")
                heir = None
            if heir is None:
                self._state.room.admit(new.node, new.record.share, name)
                return None
            self._hand_over(heir, new)
        if replaced := attempts.get(name):
            attempts.drop(replaced, Outcome(STOPPED, reason=f"at once, to take over attempt {heir.name}"))
        return heir

    def _hand_over(self, orphan: Attempt, new: Attempt) -> None:
        state, job = self._state, new.record.job
        claim, startd = Claim(new.record.node, new.record.share, new.name), self._startd(new.node)
        record = orphan.record._replace(uid=new.record.uid, claim=claim, startd=startd, orphaned=None)
        self._attempts.rebind(orphan, record)
        del self._by_job[job]
        self._idle.discard(job)
        orphan.credentials = new.credentials
        state.usage.hand_starter(new.name, orphan.name)
        log.info("%s: job %s takes over attempt %s on %s", state.site.id, job, orphan.name, record.node)

    @property
    def are_returning(self) -> bool:
        """Whether jobs are about to be matched again."""
        return bool(self._idle) and self._state.clock() - self._last_turned_idle < _MATCHING

    def is_idle(self, attempt: Attempt) -> bool:
        return bool(attempt.record.orphaned) and attempt.record.job in self._idle

    # Whether their jobs can still come.

    def note_begun(self, job: str) -> None:
        self._idle.discard(job)

    def tend(self) -> None:
        timeout, now = self._state.site.takeover_timeout, self._state.time_of_day()
        for orphan in [*self._by_job.values()]:
            if not _is_of_use(orphan):
                self.give_up(orphan, "it has failed")
            elif now - (orphan.record.orphaned or 0) >= timeout:
                self.give_up(orphan, f"its job has not come back within {timeout:g} s")

    def watch(self, pool: Pool) -> None:
        """A thread of its own."""
        problems: dict[str, str] = {}
        places: Mapping[str, JobPlace] | None
        while True:
            time.sleep(self._state.site.queue_poll_interval)
            for schedd, names in self._state.call(self.by_schedd).items():
                try:
                    places = pool.job_places(schedd, names.keys()) if schedd else {}
                except Error as error:
                    if problems.get(schedd) != str(error):
                        log.warning("attempts stay, since %s may still send their jobs: %s", schedd, error)
                    problems[schedd], places = str(error), None
                with contextlib.suppress(StoreError):
                    self._state.call(self.follow, names, places)

    def by_schedd(self) -> dict[str, dict[str, str]]:
        """The name of each job's orphan."""
        return by_schedd({job: orphan.name for job, orphan in self._by_job.items()})

    def follow(self, names: Mapping[str, str], places: Mapping[str, JobPlace] | None) -> None:
        """`places` has those of these jobs that are idle or running. It is None if their schedd cannot be read."""
        for job, name in names.items():
            orphan = self._by_job.get(job)
            if orphan is None or orphan.name != name:
                continue
            age = self._state.time_of_day() - (orphan.record.orphaned or 0)
            place = JobPlace(age > _JOB_LEASE, "") if places is None else places.get(job)
            if place is None:
                self.give_up(orphan, "its job is held, or has left the queue")
            elif place.is_idle:
                if job not in self._idle:
                    self._idle.add(job)
                    self._last_turned_idle = self._state.clock()
            elif place.slot and not self._is_ours(place.slot, orphan):
                self.give_up(orphan, f"its job runs in {place.slot}")
            else:
                self._idle.discard(job)

    def _is_ours(self, slot: str, orphan: Attempt) -> bool:
        """The slot that it had may be that of a node which has been forgotten since."""
        return any(part in self._state.nodes.by_name or part == orphan.record.lost_slot for part in slot.split("@"))

    def give_up(self, orphan: Attempt, reason: str) -> None:
        log.info("%s: attempt %s is not taken over: %s", self._state.site.id, orphan.name, reason)
        self._attempts.drop(orphan, None, is_sound=_is_of_use(orphan))

    def _startd(self, node: Node) -> str | None:
        return startd_mark(self._state.bridge.slots_dir / node.name)


def _is_of_use(attempt: Attempt) -> bool:
    """A job may have failed only because the bridge was away, so no failure is taken over."""
    if final := attempt.record.final:
        return bool(final.outcome and final.outcome.output and (final.outcome.kind, final.outcome.code) == (EXITED, 0))
    return attempt.record.state is AttemptState.RUNNING and not attempt.node.record.lost


def _has_replaced(attempt: Attempt, uid: int, name: str) -> bool:
    return attempt.record.uid == uid and attempt.record.claim is not None and attempt.record.claim.replaced == name
