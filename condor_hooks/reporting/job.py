"""What a record says of its job: where it ran, how it ended, and which other records are of the same job."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import NamedTuple, Union

from condor_hooks.reporting.record import Record, Value

Key = Union[str, int, float, None]
LOCAL, REROUTED, HPC = PLACES = "local", "re-routed", "HPC"
SUCCEEDED, FAILED, REMOVED, UNKNOWN = OUTCOMES = "succeeded", "failed", "removed", "unknown"
NEVER_RAN, ON_ACCESS_POINT, EXCLUDED = "never ran", "on the access point", "excluded"
PERIODS = {"hour": "%Y-%m-%d %H:00", "day": "%Y-%m-%d", "week": "%Y-%m-%d", "month": "%Y-%m", "year": "%Y"}
_REMOVED, _COMPLETED = 3, 4
_SCHEDULER_AND_LOCAL_UNIVERSES = 7, 12
# A split slot is slot1_1@NODE-ALLOCATION@BRIDGE, and a connected one slot1_1@ALLOCATION@NODE.
_OUR_SLOT = re.compile(r"slot1(_\d+)?@([^@]+-)?[0-9a-f]{8}@[^@]+")


@dataclass(frozen=True)
class ReportOptions:
    by: tuple[str, ...] = ("type", "where")  # those two words, or ClassAd expressions
    period: str = ""
    since: float = 0
    until: float = float("inf")
    constraint: str = ""
    success: str = ""


class RoutingLinks(NamedTuple):
    """The ids by which the router and Condor-C connect the records that one job has in several schedds."""

    id: str
    routed_to: str | None  # of an original: its own number and its copy's
    routed_from: str | None  # of a copy: the same two numbers
    sent_as: str | None  # of a job that came by Condor-C: the id of the grid job that brought it
    attempt_at: str | None  # of a copy: its schedd and its original's number
    cluster: float | None
    queued: float | None


class Job(NamedTuple):
    links: RoutingLinks
    ended: float
    verdict: str  # one of OUTCOMES, or why it is left out
    unfinished: bool
    period: str
    keys: tuple[Key, ...]
    cpu: float | None  # seconds in the last run, like `held`. Both are known, or neither
    held: float | None  # core-seconds
    core_seconds: float
    rerun_core_seconds: float


def describe(record: Record, options: ReportOptions) -> Job:
    status, completed, ended = record.value(b"jobstatus"), _has_completed(record), end_time(record)
    wall = record.number(b"remotewallclocktime") or 0
    if not options.since <= ended < options.until or (options.constraint and not _holds(options.constraint, record)):
        verdict = EXCLUDED
    elif record.value(b"jobuniverse") in _SCHEDULER_AND_LOCAL_UNIVERSES:
        verdict = ON_ACCESS_POINT
    elif completed:
        verdict = _outcome(record, options.success)
    elif status != _REMOVED:
        verdict = UNKNOWN
    else:
        verdict = REMOVED if wall or record.number(b"numjobstarts") else NEVER_RAN
    if verdict not in OUTCOMES:
        return Job(links(record), ended, verdict, not completed, "", (None,) * len(options.by), None, None, 0, 0)

    # The router and Condor-C pass on the CPU time of the last run alone, so all jobs are measured by that.
    cores = record.number(b"cpusprovisioned", b"machineattrcpus0", b"requestcpus") or 1
    last = record.number(b"lastremotewallclocktime")
    last = wall if last is None else last
    user = record.number(b"remoteusercpu")
    cpu = None if user is None or last * cores < 1e-3 else user + (record.number(b"remotesyscpu") or 0)
    return Job(
        links=links(record),
        ended=ended,
        verdict=verdict,
        unfinished=not completed,
        period=_period(options.period, ended // 900) if options.period else "",
        keys=tuple(_key(_reader(word)(record)) for word in options.by),
        cpu=cpu,
        held=None if cpu is None else cores * last,
        core_seconds=cores * max(wall, last),
        rerun_core_seconds=cores * max(wall - last, 0),
    )


def end_time(record: Record) -> float:
    return (_has_completed(record) and record.number(b"completiondate")) or record.number(b"enteredcurrentstatus") or 0


def _has_completed(record: Record) -> bool:
    """A job whose output is spooled stays in the queue, and leaves it by a removal."""
    status = record.value(b"jobstatus")
    return status == _COMPLETED or (status == _REMOVED and record.value(b"lastjobstatus") == _COMPLETED)


def place(record: Record) -> str:
    """Where the job ran last."""
    if record.source(b"machineattrcondorhookssite0") is not None:  # Our drop-in records it for every slot.
        on_hpc = record.value(b"machineattrcondorhookssite0") is not None
    else:
        on_hpc = bool(_OUR_SLOT.fullmatch(str(record.value(b"lastremotehost"))))
    if on_hpc:
        return HPC
    # The local copy of a job that has come back inherits the original's mark.
    sent = record.value(b"chirpcondorhookssentto") and record.value(b"routedtojobid")
    return REROUTED if sent or record.value(b"condorhooksreroutedfrom") else LOCAL


def _job_type(record: Record) -> Value:
    found = record.value(b"cms_jobtype")
    return record.value(b"jobtype") if found is None else found


def _outcome(record: Record, success: str) -> str:
    if success:
        found = _reader(success, words=False)(record)
        return UNKNOWN if found is None or isinstance(found, str) else SUCCEEDED if found else FAILED
    if record.value(b"exitbysignal") is True:
        return FAILED
    code = record.value(b"exitcode")
    return UNKNOWN if type(code) is not int else FAILED if code else SUCCEEDED


def _holds(constraint: str, record: Record) -> bool:
    found = _reader(constraint, words=False)(record)
    return bool(found) and not isinstance(found, str)


def links(record: Record) -> RoutingLinks:
    name = str(record.value(b"globaljobid"))
    schedd, number, _ = ["", "", *name.rsplit("#", 2)][-3:]
    copy, sent_as = record.value(b"routedtojobid"), record.value(b"submitterglobaljobid")
    # RoutedFromJobId travels on to a peer, where it means nothing. The routes clear RoutedBy there.
    original = record.value(b"routedby") and record.value(b"routedfromjobid")
    return RoutingLinks(
        id=name,
        routed_to=f"{number} {copy}" if copy else None,
        routed_from=f"{original} {number}" if original else None,
        sent_as=str(sent_as) if sent_as else None,
        attempt_at=f"{schedd} {original}" if original else None,
        cluster=record.number(b"clusterid") if original else None,
        queued=record.number(b"qdate") if original else None,
    )


@functools.cache
def _reader(expression: str, words: bool = True) -> Callable[[Record], Value]:
    text = expression.encode(errors="surrogateescape")
    name = text.lower()
    if words and name in (b"type", b"where"):
        return place if name == b"where" else _job_type
    if re.fullmatch(rb"[a-z_]\w*", name) and name not in (b"true", b"false"):
        return lambda record: record.value(name)
    return lambda record: record.evaluate(text)


def _key(value: Value) -> Key:
    return str(value).lower() if isinstance(value, bool) else value


@functools.lru_cache(maxsize=4096)
def _period(name: str, quarter_hour: float) -> str:
    """The period's start in local time. Quarter hours can be cached, and no time zone divides one."""
    moment = datetime.fromtimestamp(quarter_hour * 900)
    return (moment - timedelta(days=moment.weekday() if name == "week" else 0)).strftime(PERIODS[name])
