"""GPU-hours, from the ads of jobs that have left the queue. Their owners can have put anything into those."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from condor_hooks.condor.knobs import split_list
from condor_hooks.protocol import gpu_ads
from condor_hooks.reporting.job import UNKNOWN, RoutingLinks, end_time, links
from condor_hooks.reporting.record import Record

CONSTRAINT = "RemoteWallClockTime > 0 && (GPUsProvisioned ?: RequestGPUs) > 0"
_MODELS, _SCORES, _SHARED_MODEL = (
    f"MachineAttr{name}0".lower().encode() for name in (gpu_ads.MODELS, gpu_ads.SCORES, "GPUs_DeviceName")
)


class Row(NamedTuple):
    user: str
    model: str
    jobs: int
    gpu_hours: float
    average_use: float | None  # from 0 to 1, of the hours in which it was measured
    weighted_hours: float | None  # each times its device's score
    unscored_hours: float


class _Share(NamedTuple):
    """One job's time on one device."""

    job: str
    user: str
    model: str
    hours: float
    use: float | None
    score: float | None


def rows(records: Iterable[Record], since: float = 0, until: float = math.inf) -> list[Row]:
    """A job counts once, even if it is in several histories. For a routed job, the last record counts."""
    jobs: dict[RoutingLinks, list[_Share]] = {}
    for record in records:
        if shares := [*_shares(record)]:
            jobs[links(record)] = shares if since <= end_time(record) < until else []
    copied = {job.routed_from for job in jobs if job.routed_from}
    sent = {job.sent_as for job in jobs if job.sent_as}
    groups = collections.defaultdict(list)
    for job, shares in jobs.items():
        if job.routed_to not in copied and job.id not in sent:
            for share in shares:
                groups[share.user, share.model].append(share)
    return [_row(*key, groups[key]) for key in sorted(groups)]


def _row(user: str, model: str, shares: list[_Share]) -> Row:
    measured = [(share.hours, share.use) for share in shares if share.use is not None]
    weighted = [share.hours * share.score for share in shares if share.score]
    use = sum(hours * use for hours, use in measured) / sum(hours for hours, _ in measured) if measured else None
    return Row(
        user=user,
        model=model,
        jobs=len({share.job for share in shares}),
        gpu_hours=sum(share.hours for share in shares),
        average_use=use,
        weighted_hours=sum(weighted) if weighted else None,
        unscored_hours=sum((share.hours for share in shares if not share.score), 0.0),
    )


def _shares(record: Record) -> Iterator[_Share]:
    """A share for each device that the job had in its last run."""
    assigned = record.value(b"assignedgpus")
    had = record.number(b"gpusprovisioned", b"requestgpus") or 0
    count = min(len(split_list(assigned)) if isinstance(assigned, str) else int(had), 4096)
    if not count or not (seconds := record.number(b"remotewallclocktime")):
        return
    job, user = str(record.value(b"globaljobid")), str(record.value(b"owner") or UNKNOWN)
    busy = record.number(b"gpusaverageusage")  # summed over the job's devices
    for index in range(count):
        model, score = (
            record.evaluate(b"size(%s) =?= %d ? %s[%d] : undefined" % (name, count, name, index))
            for name in (_MODELS, _SCORES)
        )
        model = model or record.value(_SHARED_MODEL)
        yield _Share(
            job=job,
            user=user,
            model=model if isinstance(model, str) else UNKNOWN,
            hours=seconds / 3600,
            use=None if busy is None else min(busy / count, 1),
            score=float(score) if isinstance(score, (int, float)) and 0 < score < 1e15 else None,
        )


def with_percent(row: Row) -> list[object]:
    """The row for a table, which shows the average use in per cent."""
    percent = None if row.average_use is None else f"{100 * row.average_use:.0f} %"
    return [*{**row._asdict(), "average_use": percent}.values()]
