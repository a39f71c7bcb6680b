"""The results of jobs that were held or evicted before their output was stored. Such a job need not run again."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

from condor_hooks.bridge.records import AttemptRecord, KeptResult
from condor_hooks.common.errors import Error, StoreError
from condor_hooks.data.kept_output import by_schedd

if TYPE_CHECKING:
    from condor_hooks.bridge.state import SiteState

log = logging.getLogger(__name__)
_RENEWAL = 3600  # how often a schedd is asked whether it still has a job


class KeptResults:
    """Each has the name of the attempt that has run the job, as its folders in the staging area do."""

    def __init__(self, state: SiteState) -> None:
        self._state, self._records = state, state.table("result", KeptResult)
        self._by_job = {result.job: name for name, result in self._records.items()}

    def __contains__(self, name: object) -> bool:
        return name in self._records

    def settle(self, name: str, attempt: AttemptRecord, is_sound: bool) -> None:
        """Keep or forget the result of an attempt that ends."""
        final, name = attempt.final, attempt.origin or name
        if final and final.outcome and final.outcome.staged and attempt.key and attempt.owner:
            if is_sound and not attempt.delivered and self._state.site.staging.keep_failed_output:
                self._forget(self._by_job.get(attempt.job, name))
                self._records[name] = KeptResult(attempt.job, attempt.owner.user, attempt.key, final, 0.0)
                self._by_job[attempt.job] = name
            else:
                self._forget(name)

    def find(self, attempt: AttemptRecord) -> tuple[str, KeptResult] | None:
        """The result of this attempt's job, unless the job has changed since, which makes it worthless."""
        name = self._by_job.get(attempt.job, "")
        result = self._records.get(name)
        if result is None or attempt.owner is None or result.owner != attempt.owner.user:
            return None
        if result.key != attempt.key:
            self._forget(name)
            return None
        return name, result

    def review(self, queued_jobs: Callable[[str, Collection[str]], Collection[str]]) -> None:
        """For the sweeper's thread. `queued_jobs` says which of these GlobalJobIds a schedd may run again."""
        for schedd, due in self._state.call(self._due).items():
            try:
                queued = queued_jobs(schedd, due.keys()) if schedd else ()
            except Error as error:
                log.warning("results stay, since %s may still have their jobs: %s", schedd, error)
                queued = due.keys()
            with contextlib.suppress(StoreError):
                self._state.call(self._renew, {name: job in queued for job, name in due.items()})

    def _due(self) -> dict[str, dict[str, str]]:
        now = self._state.time_of_day()
        return by_schedd({result.job: name for name, result in self._records.items() if result.until < now})

    def _renew(self, are_queued: dict[str, bool]) -> None:
        until = self._state.time_of_day() + min(_RENEWAL, self._state.site.staging.keep_failed_output)
        for name in are_queued.keys() & self._records.keys():
            if are_queued[name]:
                self._records[name] = self._records[name]._replace(until=until)
            else:
                self._forget(name)

    def _forget(self, name: str) -> None:
        if name in self._records:
            self._by_job.pop(self._records.pop(name).job, None)
