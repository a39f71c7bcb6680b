"""Events for a user's log. The schedd writes none for an exported job, and the bindings cannot write any."""

from __future__ import annotations

import collections
import contextlib
import errno
import os
import re
import stat
import time
from collections.abc import Iterable, Mapping

from condor_hooks.common.text import bytes_of
from condor_hooks.lumberjack.records import Ending
from condor_hooks.protocol.messages import SIGNALLED, Outcome

_HEADER = re.compile(rb"(?m)^\d{3} \(\d+\.\d+\.\d+\) [\d-]+ [\d:]+ ")


def executing(job: str, when: float, host: str) -> str:
    return _event(1, job, when, f"Job executing on host: <{host}>")


def terminated(job: str, when: float, outcome: Outcome, numbers: Mapping[str, float]) -> str:
    def usage(prefix: str) -> str:
        user, system = (_duration(numbers.get(f"{prefix}{kind}Cpu", 0)) for kind in ("User", "Sys"))
        return f"\tUsr {user}, Sys {system}"

    lines = [f"(1) Normal termination (return value {outcome.code})"]
    if outcome.kind == SIGNALLED:
        lines = [f"(0) Abnormal termination (signal {outcome.code})", "(0) No core file"]
    for scope, prefix in (("Run", "Remote"), ("Total", "CumulativeRemote")):
        lines += [f"{usage(prefix)}  -  {scope} Remote Usage", f"{usage('Local')}  -  {scope} Local Usage"]
    for scope in ("Run", "Total"):  # The job's ad counts from the shadow's side.
        lines.append(f"{numbers.get('BytesRecvd', 0):.0f}  -  {scope} Bytes Sent By Job")
        lines.append(f"{numbers.get('BytesSent', 0):.0f}  -  {scope} Bytes Received By Job")
    return _event(5, job, when, "Job terminated.", *lines)


def aborted(job: str, when: float, reason: str) -> str:
    return _event(9, job, when, "Job was aborted.", reason)


def held(job: str, when: float, reason: str, code: int, subcode: int) -> str:
    return _event(12, job, when, "Job was held.", reason or "Reason unspecified", f"Code {code} Subcode {subcode}")


def log_sizes(endings: Iterable[Ending]) -> dict[str, int]:
    logs = {log for ending in endings for log in ending.logs}
    return {log: os.path.getsize(log) if os.path.isfile(log) else 0 for log in logs}


def write(endings: Iterable[Ending], sizes: Mapping[str, int]) -> None:
    """Append those that a log lacks beyond its earlier size. Like a shadow, this does without one that it cannot open.

    A full disk raises OSError, since DAGMan would wait for those events for ever.
    """
    by_log = collections.defaultdict(list)
    for ending in endings:
        for log in ending.logs:
            by_log[log].append(bytes_of(ending.events))
    for log, texts in by_log.items():
        try:
            _append(log, texts, sizes[log])
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EIO):
                raise OSError(error.errno, error.strerror, log) from None


def _append(log: str, texts: Iterable[bytes], size: int) -> None:
    with open(os.open(log, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o644), "r+b", buffering=0) as file:
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            return
        file.seek(size)
        there = {*_HEADER.findall(file.read())}
        for text in (text for text in texts if _HEADER.findall(text)[-1] not in there):
            if (written := file.write(text)) < len(text):
                with contextlib.suppress(OSError):  # Half of an event would end every reader of the log.
                    file.truncate(file.tell() - written)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        os.fsync(file.fileno())


def _event(number: int, job: str, when: float, headline: str, *lines: str) -> str:
    cluster, proc = map(int, job.split("."))
    stamp = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(when))
    body = "".join(f"\t{line}\n" for line in lines)
    return f"{number:03} ({cluster:03}.{proc:03}.000) {stamp} {headline}\n{body}...\n"


def _duration(seconds: float) -> str:
    days, rest = divmod(int(seconds), 86400)
    return f"{days} {time.strftime('%H:%M:%S', time.gmtime(rest))}"
