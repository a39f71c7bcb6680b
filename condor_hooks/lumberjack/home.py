"""The access point's batches. This runs as root, once for each call, and may be killed at any step.

Each change is stored before it is made, and the next call completes it.
"""

from __future__ import annotations

import collections
import contextlib
import fcntl
import os
import pwd
import re
import shutil
import time
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from condor_hooks.common import codec
from condor_hooks.common.errors import Error
from condor_hooks.lumberjack import calls, owners, schedd
from condor_hooks.lumberjack.calls import Batch, Reply, Request
from condor_hooks.lumberjack.parts import Part
from condor_hooks.lumberjack.records import BatchRecord, Finished, Journal
from condor_hooks.protocol import batch
from condor_hooks.provision import batches

_RECORD = "record"


class Home:
    def __init__(self, folder: Path, plugins: Sequence[str], site_names: Collection[str]) -> None:
        """If there are `site_names`, the caller can reach only the jobs that have opted in to those."""
        self._folder, self._plugins, self._site_names = folder, plugins, site_names
        self._problems: dict[str, str] = {}  # by batch

    def serve(self, request: Request) -> Reply:
        if request.verb != calls.STATUS and not re.fullmatch(r"[0-9a-f]{8}", request.batch):
            raise Error(f"{request.batch[:100]!r} is not the name of a batch")
        self._folder.mkdir(0o711, parents=True, exist_ok=True)
        with open(os.open(self._folder / "lock", os.O_WRONLY | os.O_CREAT, 0o600), "wb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            self._recover()
            reply = self._act(request)
            return reply._replace(batches=self._settle(request))

    def _act(self, request: Request) -> Reply:
        name, records = request.batch, self._records(request.origin)
        if request.verb == calls.STATUS:
            for receipt in (path for known in records for path in (self._folder / known).glob("receipt.*")):
                if receipt.name in (request.receipts or ()):
                    receipt.unlink()
        elif request.verb == calls.EXPORT and not (self._folder / name / _RECORD).exists():
            self._export(request)
        elif name not in records:
            raise Error(f"this access point has no batch {name}")
        elif request.verb in (calls.PACK, calls.RECEIVE):
            return self._move(request, records[name])
        elif request.verb in (calls.RECALL, calls.FORGET):
            self._recall(name, records[name], request.spared or ())
            if request.verb == calls.FORGET:
                self._forget(request)
        elif request.verb != calls.EXPORT:
            raise Error(f"this access point does not know the call {request.verb[:100]!r}")
        return Reply()

    def _export(self, request: Request) -> None:
        name, site_name, chosen = request.batch, request.site_name, {*(request.jobs or ())}
        if not re.fullmatch(r"[\w.-]+", site_name) or site_name not in (self._site_names or [site_name]):
            raise Error(f"this access point exports no jobs to {site_name[:100]!r}: see the key's forced command")
        by_account = collections.defaultdict(set)
        for job, account in schedd.accounts(batches.candidates(site_name)).items():
            if job in chosen and owners.find(account):
                by_account[account].add(job)
        clusters = sorted({schedd.cluster_of(job) for jobs in by_account.values() for job in jobs})
        record = BatchRecord(request.origin, site_name, time.time(), sorted(by_account), pausing=clusters)
        (self._folder / name).mkdir(0o711, exist_ok=True)
        _store(self._folder / name / _RECORD, record)
        try:
            for number, account in enumerate(record.accounts):
                taken = 0
                with self._noting_problem(name), self._part(name, record, number) as part:
                    taken = part.pause(by_account[account], batches.may_go(site_name), site_name)
                _store(self._folder / name / _RECORD, record := record._replace(jobs=record.jobs + taken))
        finally:
            self._release_others(name, record)

    def _move(self, request: Request, record: BatchRecord) -> Reply:
        bundles = [*map(batch.parse_bundle_name, request.bundles or ())]
        if request.part >= len(record.accounts) or any(not found or found.part != request.part for found in bundles):
            raise Error(f"the batch {request.batch} has no such part")
        name, number = request.batch, request.part
        if request.verb == calls.PACK:
            with self._part(name, record, number) as part:
                blob, holds = part.pack()
            with self._noting_problem(name):  # Those jobs then stay paused until their batch ends.
                self._finish(name, record, number)
                self._end(name, record, holds)
            return Reply(blob=blob)
        self._finish(name, record, number)  # so that one journal never replaces another
        if (size := sum(found.blob.size for found in bundles if found)) > shutil.disk_usage(self._folder).free:
            raise Error(f"{self._folder} has no room for {size >> 20} MiB of {record.accounts[number]}'s results")
        with self._part(name, record, number) as part:
            journal, damaged = part.receive(request.bundles or [])
        self._end(name, record, journal)
        return Reply(damaged=damaged)

    def _recall(self, name: str, record: BatchRecord, spared: Collection[int]) -> None:
        """A job in a journal has ended already. One that is withdrawn gets its event as the batch is settled."""
        journals = [codec.read(Journal, path) for path in (self._folder / name).glob("journal.*")]
        ended = {ending.job for journal in journals for ending in journal.endings}
        paused = [job for job in schedd.paused({name: record})[name] if job.id not in ended and job.part not in spared]
        _release([job.id for job in paused if not (job.is_withdrawn and owners.find(record.accounts[job.part]))])

    def _forget(self, request: Request) -> None:
        (left,) = self._settle(request)
        if left.problem or left.paused:
            raise Error(f"the batch {left.name} cannot end yet: {left.problem or 'it still has jobs'}")
        (self._folder / left.name / _RECORD).unlink()
        shutil.rmtree(self._folder / left.name)

    def _recover(self) -> None:
        """One owner's full disk must not stop the others' jobs."""
        for name, record in self._records("", of_anybody=True).items():
            with self._noting_problem(name):
                self._release_others(name, record)
            for number in range(len(record.accounts)):
                with self._noting_problem(name):
                    self._finish(name, record, number)

    def _settle(self, request: Request) -> list[Batch]:
        """Let go of the jobs that were held or removed here, and describe the caller's batches."""
        records = {
            name: record for name, record in self._records(request.origin).items() if request.batch in ("", name)
        }
        paused = schedd.paused(records)
        withdrawn = {(name, job.part) for name, jobs in paused.items() for job in jobs if job.is_withdrawn}
        for name, number in withdrawn:
            with self._noting_problem(name):
                self._withdraw(name, records[name], number)
        paused = schedd.paused(records) if withdrawn else paused
        return [self._described(name, record, [job.id for job in paused[name]]) for name, record in records.items()]

    def _described(self, name: str, record: BatchRecord, jobs: list[str]) -> Batch:
        receipts = {path.name: codec.read(Finished, path).runs for path in (self._folder / name).glob("receipt.*")}
        sizes = max(record.jobs, len(jobs)), len(record.accounts)
        return Batch(name, *record[:3], *sizes, jobs, receipts, self._problems.get(name, ""))

    def _release_others(self, name: str, record: BatchRecord) -> None:
        if record.pausing is not None:
            _release([job for account in record.accounts for job in schedd.without_batch({*record.pausing}, account)])
            _store(self._folder / name / _RECORD, record._replace(pausing=None))

    def _withdraw(self, name: str, record: BatchRecord, number: int) -> None:
        self._finish(name, record, number)
        with self._part(name, record, number) as part:
            journal = part.withdrawn()
        self._end(name, record, journal)

    def _end(self, name: str, record: BatchRecord, journal: Journal) -> None:
        if journal.endings:
            _store(self._folder / name / f"journal.{journal.part}", journal)
            self._finish(name, record, journal.part)

    def _finish(self, name: str, record: BatchRecord, number: int) -> None:
        path = self._folder / name / f"journal.{number}"
        if path.exists():
            with self._part(name, record, number) as part:
                finished = Finished(part.finish(codec.read(Journal, path)))
            if finished.runs:
                _store(path.with_name(f"receipt.{os.urandom(8).hex()}"), finished)
            path.unlink()

    @contextlib.contextmanager
    def _part(self, name: str, record: BatchRecord, number: int) -> Iterator[Part]:
        account, folder = owners.find(record.accounts[number]), self._folder / name / "work"
        if account is None:
            raise Error(f"{record.accounts[number]} has no account any more")
        shutil.rmtree(folder, ignore_errors=True)  # A call that was killed leaves it.
        folder.mkdir(0o700)
        os.chown(folder, account.pw_uid, account.pw_gid)
        try:
            yield Part(name, record.created, number, account, str(folder), self._plugins)
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    @contextlib.contextmanager
    def _noting_problem(self, name: str) -> Iterator[None]:
        try:
            yield
        except (Error, OSError) as error:
            self._problems[name] = str(error)

    def _records(self, origin: str, of_anybody: bool = False) -> dict[str, BatchRecord]:
        found = {path.parent.name: codec.read(BatchRecord, path) for path in sorted(self._folder.glob(f"*/{_RECORD}"))}
        return {
            name: record
            for name, record in found.items()
            if of_anybody
            or (origin in ("", record.origin) and record.site_name in (self._site_names or [record.site_name]))
        }


def _release(jobs: list[str]) -> None:
    """As the queue's super user, so that no trouble of an owner's keeps a job paused."""
    if jobs:
        owners.do_as(pwd.getpwuid(0), lambda: schedd.release(jobs))


def _store(path: Path, record: object) -> None:
    """It must be on the disk before the schedd acts on it."""
    aside = path.with_name("partial")
    with open(os.open(aside, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(codec.seal(record))
        file.flush()
        os.fsync(file.fileno())
    aside.rename(path)
