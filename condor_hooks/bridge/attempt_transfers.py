"""What a site's attempts want of its transfer queue. All of this runs on the state thread."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING

from condor_hooks.bridge.attempts import Attempt
from condor_hooks.bridge.records import AttemptState
from condor_hooks.bridge.usage import QUEUED
from condor_hooks.data.credentials import JobCredentials
from condor_hooks.protocol.messages import STARTED, Progress, TransferRequest, TransferResult

if TYPE_CHECKING:
    from condor_hooks.bridge.state import SiteState

log = logging.getLogger(__name__)


class AttemptTransfers:
    def __init__(self, state: SiteState) -> None:
        self._state, self._attempts, self._queue = state, state.attempts, state.transfers

    def take_over_inputs(self, attempt: Attempt) -> None:
        """What was fetched for its slot must stay in the cache until its job has started."""
        results = self._queue.take_over(f"{attempt.record.uid}-")
        attempt.inputs = {result.source for result in results}
        attempt.input_wait = max((result.waited + result.active for result in results), default=0.0)
        self._state.usage.note_data_wait(attempt.name, attempt.input_wait)

    def inputs_in_use(self) -> set[str]:
        sources = set()
        for attempt in self._attempts.all():
            if attempt.record.state is not AttemptState.FINISHED:
                results = (attempt.record.order and attempt.record.order.verdicts) or {}
                sources |= {*attempt.inputs, *(attempt.progress.inputs_in_use or ())}
                sources |= {result.source for result in results.values()}
        return sources

    def has_files(self, name: str) -> bool:
        """Whether the folders of this attempt in the staging area are needed."""
        return name in self._attempts or name in self._state.results or self._attempts.heir_of(name) is not None

    def entrust(self, uid: int, name: str, credentials: JobCredentials) -> None:
        attempt = self._attempts.find(uid, name)
        if not attempt.record.has_credentials:
            self._attempts.store(attempt, attempt.record._replace(has_credentials=True))
        if credentials != attempt.credentials:
            attempt.credentials = credentials
            if attempt.record.state is not AttemptState.FINISHED:
                self._follow(attempt)

    def resume(self, uid: int, name: str, key: str) -> Progress | None:
        """Give the attempt the kept result of its job, if the job has not changed."""
        attempt = self._attempts.find(uid, name)
        if attempt.record.state is AttemptState.SENDING:
            record = attempt.record._replace(key=key)
            found = self._state.results.find(record)
            if found and self._attempts.heir_of(found[0]) is None:
                record = record._replace(origin=found[0], final=found[1].final._replace(checkpoints=None))
                log.info("%s: job %s takes the result of attempt %s", self._state.site.id, record.job, found[0])
            self._attempts.store(attempt, record)
        return attempt.record.final

    def stage_out(self, uid: int, name: str, requests: Mapping[str, TransferRequest]) -> dict[str, TransferResult]:
        """Put a finished job's output into the transfer queue, and return the results so far."""
        attempt = self._attempts.find(uid, name)
        self._state.usage.note(name, QUEUED)
        results = self._queue.want(attempt.requester, requests, attempt.owner, 0, attempt.credentials)
        is_stored = len(results) == len(requests) and not any(result.error for result in results.values())
        if is_stored and attempt.record.key and not attempt.record.delivered:
            self._attempts.store(attempt, attempt.record._replace(delivered=True))
            if attempt.record.origin and attempt.progress.outcome:
                self._state.late_holds.forget(attempt.record.origin)
                self._state.usage.note_stored(attempt.record.origin, attempt.progress.outcome)
        return results

    def apply_progress(self, attempt: Attempt, progress: Progress) -> None:
        if progress.data_wait:
            self._state.usage.note_data_wait(attempt.name, attempt.input_wait, progress.data_wait)
        if STARTED in (progress.steps or ()):
            attempt.inputs = set()
        if progress.outcome is None:
            self._follow(attempt)
        else:
            self._queue.want(attempt.name, {})

    def transfer_ended(self, requester: str) -> None:
        """The requester is an attempt, or a plugin, which asks for its results by itself."""
        attempt = self._attempts.get(requester) or self._attempts.heir_of(requester)
        if attempt is not None and attempt.record.state is not AttemptState.FINISHED:
            self._follow(attempt)
        elif attempt is not None and not self._queue.waits(requester):
            self._attempts.wake_in_turn(attempt)

    def _follow(self, attempt: Attempt) -> None:
        """Queue what the running job waits for. A result stays in the orders until the node has taken it."""
        order, wanted = attempt.record.order, attempt.progress.stages or {}
        if order is None or attempt.record.orphaned:  # An orphan's job may be running elsewhere by now.
            return
        if wanted and attempt.record.has_credentials and attempt.credentials is None:  # as after a restart
            attempt.wake_hook()
            return
        results = {number: result for number, result in (order.verdicts or {}).items() if number in wanted}
        pending = {number: request for number, request in wanted.items() if number not in results}
        results |= self._queue.want(attempt.name, pending, attempt.owner, 0, attempt.credentials)
        if results != (order.verdicts or {}):
            self._attempts.amend(attempt, verdicts=results or None)
