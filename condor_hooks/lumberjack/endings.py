"""What a job's ad and its logs get when the job leaves its batch. Of a result, only numbers and two texts count."""

from __future__ import annotations

import os
import re
import time

from condor_hooks.common.text import printable
from condor_hooks.condor.jobad import Ad
from condor_hooks.lumberjack import events
from condor_hooks.lumberjack.calls import JobRun
from condor_hooks.lumberjack.records import Ending
from condor_hooks.lumberjack.schedd import job_id
from condor_hooks.protocol import batch, layout
from condor_hooks.protocol.batch import COMPLETED, HELD, REMOVED, Result
from condor_hooks.protocol.messages import EXITED, HOLD, IDENTITY, SIGNALLED, STOPPED, Outcome, Usage

_OUTPUT_ERROR, _INPUT_ERROR, _SPOOLING = 12, 13, 16  # values of HoldReasonCode
_ABORT_IS_LOGGED = {"JobAbortEventLogged": "1"}  # From HTCondor 25.14, the schedd would write that event too.
_LARGEST = 2**31 - 1


def is_possible(result: Result) -> bool:
    """A job that has completed must say how."""
    how = "ExitSignal" if result.numbers.get("ExitBySignal") else "ExitCode"
    is_whole = "ExitBySignal" in result.numbers and result.numbers.get(how, 256) < 256
    is_known = result.status in (HELD, REMOVED) or (result.status == COMPLETED and is_whole)
    return is_known and bool(batch.JOB_ID.match(result.id))


def of_result(job: Ad, result: Result) -> Ending:
    now, name, reason = time.time(), job_id(job), printable(result.reason, 1000)
    numbers = {key: min(result.numbers[key], 2**53) for key in batch.NUMBERS if key in result.numbers}
    numbers.update((key, min(numbers[key], now)) for key in batch.DATES if key in numbers)
    code, subcode = (int(min(numbers.pop(key, 0), _LARGEST)) for key in ("HoldReasonCode", "HoldReasonSubCode"))
    host = result.host if re.fullmatch(layout.HOST, result.host) else ""
    attributes = {key: _literal(key, number) for key, number in numbers.items()}
    attributes.update(JobStatus=str(result.status), EnteredCurrentStatus=str(int(now)))
    began = numbers.get("JobCurrentStartDate", 0) if host else 0
    ended = max(began, numbers.get("CompletionDate") or min(now, began + numbers.get("LastRemoteWallClockTime", 0)))
    text = events.executing(name, began, host) if began else ""
    if began:
        attributes.update(LastRemoteHost=_string(host), MemoryUsage="((ResidentSetSize + 1023) / 1024)")
    if result.status == COMPLETED:
        is_signal = bool(numbers["ExitBySignal"])
        outcome = Outcome(SIGNALLED if is_signal else EXITED, int(numbers["ExitSignal" if is_signal else "ExitCode"]))
        attributes["CompletionDate"] = str(int(ended or now))
        text += events.terminated(name, ended or now, outcome, numbers)
    elif result.status == HELD:
        code, outcome = code * (code != _SPOOLING), Outcome(HOLD, reason=reason)
        attributes.update(HoldReason=_string(reason), HoldReasonCode=str(code), HoldReasonSubCode=str(subcode))
        attributes["NumHolds"] = str((job.number("NumHolds") or 0) + 1)
        text += events.held(name, now, reason, code, subcode)
    else:
        attributes["RemoveReason"], outcome = _string(reason), Outcome(STOPPED, reason=reason)
        attributes.update(_ABORT_IS_LOGGED)
        text += events.aborted(name, now, reason)
    identity = {key: value for key in IDENTITY if (value := job.text(key)) is not None}
    cpu = (numbers.get(key, 0) for key in ("RemoteUserCpu", "RemoteSysCpu"))
    usage = Usage(next(cpu), next(cpu), int(numbers.get("ResidentSetSize", 0)))
    cpus = min(max(job.number("RequestCpus") or 1, 1), _LARGEST)
    run = JobRun(job.text("GlobalJobId") or name, identity, cpus, host, began, ended, usage, outcome)
    return Ending(name, attributes, _logs(job), text, run if began else None)


def after_failed_transfer(job: Ad, error: Exception, is_input: bool, result: Result | None = None) -> Ending:
    result = result or Result(job_id(job), HELD, {})
    number = error.errno or 0 if isinstance(error, OSError) else 0
    hold = {"HoldReasonCode": _INPUT_ERROR if is_input else _OUTPUT_ERROR, "HoldReasonSubCode": number}
    reason = f"Transfer {'input' if is_input else 'output'} files failure at the access point: {error}"
    numbers = {name: value for name, value in result.numbers.items() if name != "CompletionDate"}
    return of_result(job, result._replace(status=HELD, numbers={**numbers, **hold}, reason=reason))


def of_withdrawn(job: Ad) -> Ending:
    """For one that was held or removed at home. The schedd logs neither while the job is paused."""
    name, now = job_id(job), time.time()
    if job.number("JobStatus") == HELD:
        codes = (job.number(key) or 0 for key in ("HoldReasonCode", "HoldReasonSubCode"))
        text = events.held(name, now, printable(job.text("HoldReason") or ""), next(codes), next(codes))
        return Ending(name, {}, _logs(job), text, is_withdrawn=True)
    if job.number("JobStatus") == REMOVED:
        text = events.aborted(name, now, printable(job.text("RemoveReason") or ""))
        return Ending(name, _ABORT_IS_LOGGED, _logs(job), text, is_withdrawn=True)
    return Ending(name, {}, [], "", is_withdrawn=True)  # It has been released already.


def _logs(job: Ad) -> list[str]:
    names = filter(None, map(job.text, ("UserLog", "DAGManNodesLog")))
    return [*dict.fromkeys(os.path.join(job.text("Iwd") or "/", name) for name in names if name != os.devnull)]


def _literal(name: str, number: float) -> str:
    if name in batch.FLAGS:
        return "true" if number else "false"
    return f"{number:f}" if name in batch.REALS else str(int(number))


def _string(text: str) -> str:
    """The queue's syntax has no sure way to write a backslash."""
    return '"{}"'.format(text.replace("\\", "/").replace('"', "'"))
