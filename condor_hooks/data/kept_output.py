"""Output that could not be stored stays in the staging area for KEEP_FAILED_OUTPUT, and while its job is held."""

from __future__ import annotations

import contextlib
import logging
import re
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from condor_hooks.common.errors import Error, StoreError
from condor_hooks.data.input_cache import InputCache

log = logging.getLogger(__name__)
GLOBAL_JOB_ID = re.compile(r"(\w[\w.@-]*)#\d+\.\d+(#\d+)?", re.ASCII)


def by_schedd(names: Mapping[str, str]) -> dict[str, dict[str, str]]:
    """Divides what has GlobalJobIds as its keys. The schedd of an id that is malformed is empty."""
    groups: dict[str, dict[str, str]] = {}
    for job, name in names.items():
        found = GLOBAL_JOB_ID.fullmatch(job)
        groups.setdefault(found[1] if found else "", {})[job] = name
    return groups


class Run(NamedTuple):
    """What the ledger knows of an attempt."""

    job: str = ""  # its GlobalJobId
    ended: float = 0.0


class KeptOutput:
    def __init__(
        self, cache: InputCache, run_of: Callable[[str], Run], held_jobs: Callable[[str], Collection[str]], now: float
    ) -> None:
        """`held_jobs` gives the GlobalJobIds of a schedd's held jobs. It and `run_of` may raise an Error."""
        self._cache, self._run_of, self._held_jobs, self._started = cache, run_of, held_jobs, now

    def review(self, present: Collection[str], unowned: Collection[str]) -> set[str]:
        """Renew or give up each output whose time is over. Returns folders that must stay even without a record.

        `present` names the folders that exist, and `unowned` those of them that no attempt has any more.
        """
        recorded, due = {*self._cache.outputs()}, self._cache.expired_outputs()
        unrecorded = {folder for folder in {*unowned} - recorded if self._cache.may_keep_output(folder)}
        try:
            # What an earlier daemon has kept has no record if the state was lost, or restored from a backup.
            due += [folder for folder in unrecorded if self._run_of(_attempt(folder)).ended < self._started]
            runs = {folder: self._run_of(_attempt(folder)) for folder in {*recorded, *due} & {*present}} if due else {}
        except Error as error:
            log.warning("output that could not be stored stays, since its job is not known: %s", error)
            return unrecorded
        # A job that is released and held again and again keeps only its last output.
        last_runs = {run.job: run for run in sorted(runs.values())}
        held: dict[str, Collection[str] | None] = {}
        staying = set()
        for folder in due:
            run = runs.get(folder, Run())
            found = GLOBAL_JOB_ID.fullmatch(run.job) if last_runs.get(run.job) == run else None
            if found and found[1] not in held:
                held[found[1]] = self._ask(found[1])
            with contextlib.suppress(StoreError):  # it stays, and the next sweep tries again
                if found and ((answer := held[found[1]]) is None or run.job in answer):
                    staying.add(folder)
                    self._cache.renew_output(folder)
                elif folder in recorded:
                    self._cache.forget_output(folder)
        return staying

    def _ask(self, schedd: str) -> Collection[str] | None:
        try:
            return self._held_jobs(schedd)
        except Error as error:
            log.warning("output that could not be stored stays, since %s may still hold its job: %s", schedd, error)
            return None


def _attempt(folder: str) -> str:
    return folder.partition(".")[0]
