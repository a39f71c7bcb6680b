"""Tells a job's owner why the job was interrupted. HTCondor itself would say "Unspecified job interruption"."""

from __future__ import annotations

import contextlib
import os

from condor_hooks.common.text import plain, printable, quoted

# The supervisor writes these files in a slot's folder before it stops the starters. The second is empty.
STOP_REASON, STOP_FAST = "stop_reason", "stop_fast"
_JOB_SHOULD_REQUEUE = 1005  # With a code below 1000, the schedd would hold the job.
_EVENT_SIZE = 127  # HTCondor 23 cuts a generic event off here.


def stop_reason(hook_folder: str) -> str:
    """Why the starter stops the job. It is empty if HTCondor has a reason of its own, such as condor_vacate."""
    with contextlib.suppress(OSError), open(os.path.join(hook_folder, "../..", STOP_REASON)) as file:
        return file.read()
    return ""


def is_fast(hook_folder: str) -> bool:
    """Whether the job must be killed at once. The starter asks for a soft and a hard kill in the same way."""
    return os.path.exists(os.path.join(hook_folder, "../..", STOP_FAST))


def attributes(reason: str) -> str:
    """Lines for .job.ad.out. A shadow of HTCondor 25 puts them into the eviction event, and one of 23 ignores them."""
    return f"VacateReason = {quoted(printable(reason))}\nVacateReasonCode = {_JOB_SHOULD_REQUEUE}\n"


def log(chirp_config: str, reason: str) -> None:
    """Add the reason to the job's log as generic events, which every series can."""
    import textwrap  # Most steps of a hook need neither, and would only start later.

    from condor_hooks.hook import chirp

    lines = textwrap.wrap(f"Job was interrupted: {plain(printable(reason))}", _EVENT_SIZE, break_on_hyphens=False)
    chirp.send(chirp_config, [chirp.log_event(line) for line in lines])
