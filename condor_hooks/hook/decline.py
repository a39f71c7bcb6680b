"""Gives a job back before any file has moved, and keeps it from matching again: see condor/file_lists.py."""

from __future__ import annotations

import os
import re
import sys

from condor_hooks.common.text import printable, quoted
from condor_hooks.condor import file_lists
from condor_hooks.condor.file_lists import READ_PROBLEM, VERDICT
from condor_hooks.condor.jobad import Ad
from condor_hooks.hook import chirp
from condor_hooks.hook.sandbox import Sandbox

_HOLD, _REQUEUE = 1, 300  # values of HookStatusCode
_NO_READ_PROBLEM = f'TARGET.{READ_PROBLEM} is undefined || TARGET.{READ_PROBLEM} == ""'


def decline(job: Ad, machine: Ad, chirp_config: str) -> tuple[int, str]:
    """The hook's status and message."""

    def mark(verdict: str) -> bool:
        return chirp.send(chirp_config, [chirp.assignment(VERDICT, verdict)])

    if job.flag("CondorHooksFilesFit", False):
        mark(_NO_READ_PROBLEM)
        return _REQUEUE, f"The job waits, since it reads from the site's storage: {machine.text(READ_PROBLEM)}"
    failing = " ".join(clause for clause in file_lists.CLAUSES if not job.holds(file_lists.of_job(clause)))
    names = " and ".join(dict.fromkeys(re.findall(r"TARGET\.(\w+)", failing))) or "lists of files"
    problem = f"A split slot cannot run a job with this {names}"
    # A job that has matched in spite of its verdict shows the schedd other lists than the starter, and would return.
    has_verdict = re.search(rb"(?im)^%s = .*\bTransferOutput\b" % VERDICT.encode(), job.data)
    if has_verdict or not mark(file_lists.of_job(file_lists.FIT)):
        return _HOLD, problem
    return _REQUEUE, f"{problem}, so the job waits for another kind of slot"


def main() -> None:
    """usage: FOLDER SANDBOX"""
    job, machine = (Ad.read(os.path.join(sys.argv[1], name)) for name in (".job.ad", ".machine.ad"))
    status, message = decline(job, machine, Sandbox(sys.argv[2]).chirp_config)
    print(f"HookStatusCode = {status}\nHookStatusMessage = {quoted(printable(message))}")
