"""Keeps a job's newest checkpoint on the bridge. The starter can take it to the access point only at an eviction."""

from __future__ import annotations

import contextlib

from condor_hooks.common.errors import Damaged, Refused
from condor_hooks.common.retry import retry
from condor_hooks.condor.jobad import Ad
from condor_hooks.hook.client import Client, Download
from condor_hooks.hook.holds import Hold
from condor_hooks.hook.sandbox import Sandbox
from condor_hooks.protocol.life_cycle import CANNOT_CHECKPOINT, HoldCode
from condor_hooks.protocol.messages import Job, Progress

_VACATE_TIME = 600  # HTCondor's default.
_SHADOW_PATIENCE = 20  # A shadow that has evicted its job by itself exits after this long.
_RETRIES = "ChirpCondorHooksRetries"


def vacate_time(job: Ad, machine: Ad) -> int:
    """The seconds from a request to stop until no checkpoint can be returned any more."""
    own = job.number("JobMaxVacateTime" if job.has("JobMaxVacateTime") else "KillSigTimeout")
    times = machine.number("MachineMaxVacateTime"), own, _SHADOW_PATIENCE if job.has("PeriodicVacate") else None
    return min((seconds for seconds in times if seconds is not None), default=_VACATE_TIME)


def is_retried(job: Ad, ending: str) -> bool:
    """Whether the job's own policy would run it again after this ending, with our earlier retries counted in."""
    completions = sum(job.number(name) or 0 for name in ("NumJobCompletions", _RETRIES)) + 1
    ended = Ad(job.data.rstrip() + f"\n{ending}NumJobCompletions = {completions}\n".encode())
    return not ended.flag("OnExitHold", False) and not ended.flag("OnExitRemove", True)


def count_retry(job: Ad, chirp_config: str) -> bool:
    """The schedd counts none for an eviction, and a job that always fails must still end."""
    from condor_hooks.hook import chirp

    return chirp.send(chirp_config, [chirp.assignment(_RETRIES, str((job.number(_RETRIES) or 0) + 1))])


def fetch(client: Client, sandbox: Sandbox, job: Job, folder: str, held: int, patience: float) -> int:
    """Replace the folder's checkpoint, whose serial is `held`, with a newer one. Returns the serial that it then has.

    If none can be had, the job runs on, and the node's next report brings another try.
    """

    def newest_that_is_whole() -> int:
        offered = (client.call("checkpoints", serial=held).progress or Progress()).checkpoints or []
        newer = [checkpoint for checkpoint in offered[-2:] if checkpoint.serial > held]
        for checkpoint in reversed(newer):  # The node may be replacing the last.
            with contextlib.suppress(Damaged), contextlib.closing(Download(client, checkpoint.serial)) as stream:
                sandbox.accept_checkpoint(job, stream.read, checkpoint.blob, folder)
                return checkpoint.serial
        if newer:
            raise Damaged
        return held

    try:
        return retry(newest_that_is_whole, (Damaged,), patience, lambda _: client.pause())
    except (Damaged, OSError):
        return held
    except Refused as error:
        raise Hold(f"The job's checkpoint was refused: {error}", HoldCode(CANNOT_CHECKPOINT)) from None
