"""Output that could not be stored stays in the staging area for KEEP_FAILED_OUTPUT, and while its job is held."""

from __future__ import annotations

import contextlib
import logging
import re
from collections.abc import Callable, Collection

from condor_hooks.common.errors import Error, StoreError
from condor_hooks.data.input_cache import InputCache

log = logging.getLogger(__name__)
_GLOBAL_JOB_ID = re.compile(r"(\w[\w.@-]*)#\d+\.\d+(#\d+)?", re.ASCII)


class KeptOutput:
    def __init__(
        self, cache: InputCache, job_of: Callable[[str], str], held_jobs: Callable[[str], Collection[str]]
    ) -> None:
        """`job_of` gives an attempt's GlobalJobId, and `held_jobs` those in a schedd. Both may raise an Error."""
        self._cache, self._job_of, self._held_jobs = cache, job_of, held_jobs

    def review(self, present: Collection[str]) -> None:
        """Renew or give up each output whose time is over. `present` names the folders that still exist."""
        expired = self._cache.expired_outputs()
        if not expired:
            return
        try:
            jobs = {folder: self._job_of(_attempt(folder)) for folder in self._cache.outputs() if folder in present}
        except Error as error:
            log.warning("output that could not be stored stays, since its job is not known: %s", error)
            return
        # A job that is released and held again and again keeps only its last output.
        last_attempts = {job: _attempt(folder) for folder, job in jobs.items()}
        held: dict[str, Collection[str] | None] = {}
        for folder in expired:
            job = jobs.get(folder, "")
            found = _GLOBAL_JOB_ID.fullmatch(job) if last_attempts.get(job) == _attempt(folder) else None
            if found and found[1] not in held:
                held[found[1]] = self._ask(found[1])
            with contextlib.suppress(StoreError):  # it stays, and the next sweep tries again
                if found and ((answer := held[found[1]]) is None or job in answer):
                    self._cache.renew_output(folder)
                else:
                    self._cache.forget_output(folder)

    def _ask(self, schedd: str) -> Collection[str] | None:
        try:
            return self._held_jobs(schedd)
        except Error as error:
            log.warning("output that could not be stored stays, since %s may still hold its job: %s", schedd, error)
            return None


def _attempt(folder: str) -> str:
    return folder.partition(".")[0]
