"""What has happened to a job, from the ledger and the bridge's logs. All times are by the bridge's clock."""

from __future__ import annotations

import bisect
import contextlib
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from condor_hooks.bridge.ledger import Entry, Ledger
from condor_hooks.bridge.usage import CLOSED, HEARD, QUEUED, SENT, STOPPING
from condor_hooks.common.errors import Error
from condor_hooks.condor.daemon_log import log_of
from condor_hooks.condor.job_id import JobId
from condor_hooks.protocol.layout import ATTEMPT, NodeId
from condor_hooks.protocol.messages import ENDED, PACKED, RECEIVED, STARTED

BRIDGE, NODE, STARTER = "bridge", "node", "starter"
_STEPS = {
    SENT: (BRIDGE, "the input is on the shared filesystem"),
    RECEIVED: (NODE, "the node has the order"),
    STARTED: (NODE, "the input is unpacked, and the job starts"),
    STOPPING: (BRIDGE, "the starter tells the job to stop"),
    ENDED: (NODE, "the job has ended"),
    PACKED: (NODE, "the output is on the shared filesystem"),
    HEARD: (BRIDGE, "the bridge has the node's result"),
    QUEUED: (BRIDGE, "the output for storage is in the transfer queue"),
}
_LINE = re.compile(r"(\d\d/\d\d/\d\d \d\d:\d\d:\d\d)(\.\d+)? (.*)")
# A starter transfers files before its attempt and after it. Pids are reused, though not this soon.
_STARTER_MARGIN = 86400


class Event(NamedTuple):
    time: float
    source: str
    text: str


def find_attempts(ledger: Ledger, job: str) -> list[Entry]:
    """The attempts at a job, or at all jobs of a cluster, oldest first."""
    named = JobId.parse(job)
    schedd, cluster = named.schedd and f"{named.schedd}#", named.cluster
    proc, date = named.proc and f".{named.proc}", named.date and f"#{named.date}"
    global_id = re.compile(f"{re.escape(schedd) or '.*#'}{cluster}{re.escape(proc) or '[.][0-9]+'}{date or '#.*'}")
    candidates = ledger.of_job(f"{schedd or '#'}{cluster}{proc or '.'}")
    entries = [entry for entry in candidates if global_id.fullmatch(entry.job)]
    if not entries:
        raise Error(f"no attempt at the job {job} has begun on this bridge: try condor-hooks why {job}")
    return entries


def steps(entry: Entry) -> list[Event]:
    times, split = entry.times, bool(ATTEMPT.match(entry.attempt))
    place = f"{entry.host} of {entry.site}, allocation {entry.allocation}"
    cores = f"{entry.cpus} core{'s' * (entry.cpus != 1)}"
    source = BRIDGE if split else NODE
    events = [Event(entry.began, source, f"attempt {entry.attempt} begins with {cores} on {place}")]
    events += [Event(times[step], *description) for step, description in _STEPS.items() if step in times]
    usage = f"{entry.cpu_seconds:.1f} s of CPU time and {entry.memory_kb >> 10} MiB"
    usage += f", with {entry.data_wait:.1f} s of waiting for input" * bool(entry.data_wait)
    ending = f"the attempt is over, after {usage}: {entry.ending}" if entry.outcome else f"it has used {usage} so far"
    events.append(Event(max(times.get(CLOSED, entry.ended), *(event.time for event in events)), source, ending))
    return sorted(events, key=lambda event: event.time)


def events_by_job(entries: Sequence[Entry], knobs: Mapping[str, str], with_starter: bool) -> dict[str, list[Event]]:
    """For each GlobalJobId, the steps of its attempts and the log lines that bear on them, in order."""
    logs, now = Path(knobs["LOG"]), time.time()
    bridge_log = Path(log_of(knobs, "CONDOR_HOOKS_BRIDGE", "CondorHooksBridgeLog").path)
    # The log's lines about a job by its id only repeat the ledger.
    logged = _read_logs(bridge_log.parent.glob(f"{bridge_log.name}*"), BRIDGE)
    lines = sorted((line for line in logged if not re.match(r"\w+: job ", line.text)), key=lambda line: line.time)
    times = [line.time for line in lines]
    jobs: dict[str, list[Event]] = {}
    for entry in entries:
        history, node = jobs.setdefault(entry.job, []), NodeId(entry.allocation, entry.host)
        events = steps(entry)
        until = events[-1].time + 1 if entry.outcome else now
        history += events
        meanwhile = lines[bisect.bisect_left(times, entry.began) : bisect.bisect_right(times, until)]
        history += [line for line in meanwhile if _concerns(line.text, entry)]
        if with_starter and entry.starter:
            history += _starter_lines(logs / "condor-hooks" / str(node), entry, until)
    return {job: sorted(dict.fromkeys(history), key=lambda event: event.time) for job, history in jobs.items()}


def _concerns(text: str, entry: Entry) -> bool:
    """Whether a log line is about the attempt, its node, its allocation, or the whole site, such as its links."""
    if entry.attempt in text or text.startswith("Configuration read"):
        return True
    if entry.allocation in text:
        return f"-{entry.allocation}" not in text or f"{entry.host}-{entry.allocation}" in text
    return bool(re.match(rf"{entry.site}(\.control|\.bulk|: (cannot reach|the (rendezvous|shared) ))", text))


def _starter_lines(folder: Path, entry: Entry, until: float) -> Iterator[Event]:
    mark = f"(pid:{entry.starter}) "
    for event in _read_logs(folder.glob("StarterLog*"), STARTER, mark):
        if entry.began - _STARTER_MARGIN < event.time < until + _STARTER_MARGIN:
            yield event._replace(text=event.text.replace(mark, "", 1))


def _read_logs(paths: Iterable[Path], source: str, mark: str = "") -> Iterator[Event]:
    """A log may be rotated away meanwhile, and a copy that root has left beside it may be unreadable."""
    for path in sorted(paths, reverse=True):
        with (
            contextlib.suppress(FileNotFoundError, IsADirectoryError, PermissionError),
            open(path, errors="replace") as log,
        ):
            for found in filter(None, (_LINE.match(line) for line in log if mark in line)):
                with contextlib.suppress(ValueError):
                    stamp = datetime.strptime(found[1], "%m/%d/%y %H:%M:%S").timestamp()
                    yield Event(stamp + float(found[2] or 0), source, found[3])
