"""The schedd on this host. A job is in a batch while it is externally managed and has that batch's name."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import classad2
import htcondor2  # This reads the configuration, which must be root's and no user's own.

from condor_hooks.common.errors import Error
from condor_hooks.common.text import bytes_of, quoted
from condor_hooks.condor import tools
from condor_hooks.condor.jobad import Ad
from condor_hooks.lumberjack.records import BatchRecord
from condor_hooks.protocol.batch import HELD, REMOVED
from condor_hooks.provision.batches import BATCH, EXPORTED_TO

_PAUSED = 'Managed =?= "External" && ManagedManager =?= "Lumberjack"'
# On HTCondor 25 OsUser is the account, and on 23 a user can set it. So a job whose two names differ has none.
_ACCOUNT = '((OsUser ?: Owner) =?= Owner ? Owner : "-")'
_TIMEOUT = 600


class PausedJob(NamedTuple):
    id: str
    part: int
    is_withdrawn: bool


def of_account(account: str) -> str:
    return f"{_ACCOUNT} =?= {classad2.quote(account)}"


def in_batch(name: str, account: str) -> str:
    return f"{_PAUSED} && {BATCH} =?= {quoted(name)} && {of_account(account)}"


def without_batch(clusters: Collection[int], account: str, condition: str = "true") -> list[str]:
    """The jobs of these clusters that are paused, but in no batch."""
    found = accounts(f"{_PAUSED} && {BATCH} is undefined && {of_account(account)} && {condition}")
    return [job for job in found if cluster_of(job) in clusters]


def cluster_of(job: str) -> int:
    return int(job.partition(".")[0])


def accounts(constraint: str) -> dict[str, str]:
    """That of each matching job, by its id."""
    return dict(_rows(constraint, _ACCOUNT))


def withdrawn(since: float) -> str:
    """A job that was held for a moment may have been edited, so the result of its exported copy is void too."""
    was_held = f"LastJobStatus =?= {HELD} && (EnteredCurrentStatus > {int(since)}) =?= true"
    return f"(JobStatus =?= {HELD} || JobStatus =?= {REMOVED} || {was_held})"


def once_in_a_batch(account: str) -> list[str]:
    """Those that are not paused, but still have a batch's name."""
    return [*accounts(f"{BATCH} isnt undefined && ({_PAUSED}) =!= true && {of_account(account)}")]


def paused(records: Mapping[str, BatchRecord]) -> dict[str, list[PausedJob]]:
    """For each of these batches. A user can give a job of her own any batch's name, so others' are left out."""
    found: dict[str, list[PausedJob]] = {name: [] for name in records}
    times = f"LastJobStatus =?= {HELD} && isInteger(EnteredCurrentStatus) ? EnteredCurrentStatus : 0"
    for job, name, account, status, released in (
        _rows(_PAUSED, BATCH, _ACCOUNT, "int(JobStatus)", times) if records else ()
    ):
        if name in records and account in records[name].accounts and released.isdecimal():
            is_withdrawn = status in (str(HELD), str(REMOVED)) or int(released) > int(records[name].created)
            found[name].append(PausedJob(job, records[name].accounts.index(account), is_withdrawn))
    return found


def ads(constraint: str, jobs: Collection[str] | None = None) -> Iterator[Ad]:
    """If there are `jobs`, only those. The schedd is asked at once, and each ad is parsed when it is needed."""
    if jobs is not None:
        ids = sorted((cluster_of(job), int(job.partition(".")[2])) for job in jobs) or [(0, 0)]
        constraint += " && (ClusterId > {0} || ClusterId == {0} && ProcId >= {1})".format(*ids[0])
        constraint += " && (ClusterId < {0} || ClusterId == {0} && ProcId <= {1})".format(*ids[-1])
    found = (Ad(text + b"\n") for text in _query(constraint, "-long").split(b"\n\n") if text.strip())
    return (ad for ad in found if jobs is None or job_id(ad) in jobs)


def job_id(job: Ad) -> str:
    return f"{job.number('ClusterId')}.{job.number('ProcId')}"


# Only a child of `owners.run_as` may call the rest.


def export(clusters: Collection[int], stale: list[str], folder: str) -> None:
    """Pause every job of these clusters that nobody else manages, whatever its state. The `stale` lose their batch."""
    _edit(stale, BATCH, "undefined")
    with _connection() as schedd:
        _check(schedd.export_jobs([str(cluster) for cluster in clusters], folder, folder))
    os.unlink(os.path.join(folder, "job_queue.log"))  # The ads are read later, and of the chosen jobs alone.


def assign(jobs: list[str], name: str, site_name: str) -> None:
    _edit(jobs, EXPORTED_TO, quoted(site_name))
    _edit(jobs, BATCH, quoted(name))


def set_attributes(jobs: Mapping[str, Mapping[str, str]]) -> None:
    for setting in {setting for attributes in jobs.values() for setting in attributes.items()}:
        _edit([job for job, attributes in jobs.items() if setting in attributes.items()], *setting)


def release(jobs: list[str]) -> None:
    """Unlike unexport_jobs, this takes single jobs, and leaves alone those that others manage."""
    _edit(jobs, "Managed", "undefined")


def import_results(results: Mapping[str, Mapping[str, str]], folder: str) -> None:
    """One transaction gives the jobs these attributes and takes them out of their batch. It skips held ones."""
    with open(os.path.join(folder, "job_queue.log"), "wb") as queue:
        queue.write(b"107 1 CreationTimestamp 0\n")
        for job, attributes in results.items():
            lines = [f"103 {job} {name} {value}\n" for name, value in {**attributes, BATCH: "undefined"}.items()]
            queue.write(bytes_of(f"101 {job} Job Machine\n" + "".join(lines)))
    with _connection() as schedd:
        _check(schedd.import_exported_job_results(folder))


def _edit(jobs: list[str], name: str, value: str) -> None:
    if jobs:
        with _connection() as schedd:
            schedd.edit(jobs, name, value)


@contextlib.contextmanager
def _connection() -> Iterator[Any]:
    try:
        yield htcondor2.Schedd()
    except Error:
        raise
    except Exception as error:  # The class differs between versions of the bindings.
        raise Error(f"the schedd has failed: {error}") from None


def _check(answer: Mapping[str, Any]) -> None:
    if answer.get("ActionResult") != 1:
        raise Error(f"the schedd has refused: {answer.get('ErrorString')}")


def _rows(constraint: str, *expressions: str) -> list[list[str]]:
    """Each begins with the job's id. An owner can put anything into some attributes, so odd rows are left out."""
    lines = _query(constraint, "-af:j", *expressions).decode(errors="replace").split("\n")
    return [words for words in map(str.split, lines) if len(words) == 1 + len(expressions)]


def _query(constraint: str, *options: str) -> bytes:
    done = tools.run(["condor_q", "-allusers", "-constraint", constraint, *options], {}, timeout=_TIMEOUT)
    if done.returncode:
        raise Error(f"condor_q failed: {' '.join(done.stderr.decode(errors='replace').split())[:300]}")
    return done.stdout
