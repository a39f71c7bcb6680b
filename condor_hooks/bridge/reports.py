"""The limits of a node's report. An unconfined job may have forged it."""

from __future__ import annotations

import re

from condor_hooks.common.errors import Refused
from condor_hooks.data.transfer_queue import NUMBER
from condor_hooks.protocol.messages import (
    KINDS,
    MAX_CONNECTED_JOBS,
    MAX_JOB_TRANSFERS,
    MAX_STAGED_FILES,
    MAX_STAGED_FOLDERS,
    Report,
)
from condor_hooks.provision.settings import MAX_CPUS

_MAX_ENDINGS = _MAX_SERVICES = 1000
_MAX_SURVEY, _MAX_AGENT, _MAX_WANTED_STREAMS = 100000, 5000, 200
_VERSION = re.compile(r"[0-9A-Za-z.+_-]{1,40}")


def check(report: Report) -> None:
    """Raises Refused for a report that makes no sense."""
    node = report.description
    if not (1 <= node.cpus <= MAX_CPUS and 1 <= node.memory_mb < 2**31) or len(node.cpu_flags) > 200:
        raise Refused("its cores or memory are out of range")
    if any(
        len(text) > 200 for text in (node.arch, node.kernel, node.os_id, node.os_version, node.os_name, *node.cpu_flags)
    ):
        raise Refused("its description is too long")
    if len(node.confinement or "") > 40 or len(node.confinement_problem or "") > 1000:
        raise Refused("its word on confinement is too long")
    if report.gpus and len(repr(report.gpus)) > _MAX_SURVEY:
        raise Refused("its GPUs' description is too long")
    if report.agent and not (_VERSION.fullmatch(report.agent.version) and len(repr(report.agent)) < _MAX_AGENT):
        raise Refused("its agent's version is malformed, or its list of capabilities is too long")
    if len(report.services or ()) > _MAX_SERVICES:
        raise Refused("it tells of too many services")
    endings = report.load.endings.values() if report.load else ()
    claims = (report.load.claims if report.load else None) or {}
    if len(endings) > _MAX_ENDINGS or len(claims) > MAX_CONNECTED_JOBS:
        raise Refused("it tells of too many jobs")
    if not all(re.fullmatch("[0-9]{1,24}", number) for number in claims):
        raise Refused("it has a claim without a number")
    for stages in (progress.stages for progress in report.attempts.values() if progress.stages):
        if len(stages) > MAX_JOB_TRANSFERS or any(len(stage.parcels) > MAX_STAGED_FILES for stage in stages.values()):
            raise Refused("it asks for too many transfers")
    for progress in report.attempts.values():
        staged = (progress.outcome and progress.outcome.staged) or ()
        count = max(len(staged), len(progress.inputs_in_use or ()))
        if count > MAX_STAGED_FOLDERS or not all(map(NUMBER.fullmatch, staged)):
            raise Refused("it tells of too many folders in the staging area, or of one without a number")
    if any(len(repr(progress.wanted_streams)) > _MAX_WANTED_STREAMS for progress in report.attempts.values()):
        raise Refused("it asks for too many streams")
    jobs = (*report.attempts.values(), *endings, *claims.values())
    if any(job.outcome is not None and job.outcome.kind not in KINDS for job in jobs):
        raise Refused("it has an unknown kind of outcome")
