"""Packs the jobs that have left the private schedd into bundles, which wait on the shared filesystem for the link."""

import logging
import os
import re
from typing import Dict, Iterable, Iterator, List, Optional, Tuple

from condor_hooks.agent.lumberjack.run_folder import RunFolder
from condor_hooks.common import codec
from condor_hooks.common.errors import Refused
from condor_hooks.common.files import PARTIAL, read_end, remove_tree, write_atomically
from condor_hooks.protocol import archive, batch
from condor_hooks.protocol.archive import Archive, Member
from condor_hooks.protocol.batch import COMPLETED, HELD, REMOVED, Result

log = logging.getLogger(__name__)
_Packed = Tuple[Result, List[Member]]
_JOBS_IN_A_BUNDLE, _BUNDLE_BYTES = 1000, 1 << 30
_WAS_HELD = "condor-hooks: held"  # As in pool.conf.
_TRANSFER_OUTPUT_ERROR = 12
_NUMBER = re.compile(r"[0-9]{1,15}(\.[0-9]+)?([eE][+-]?0*[0-9])?\Z")


class ResultWriter:
    def __init__(self, run: RunFolder, history: str) -> None:
        self._run, self._history = run, history
        self._folder, self._finished = os.path.join(run.batch, batch.RESULTS), os.path.join(run.batch, batch.FINISHED)
        self.earlier = {*read_end(self._finished, 1 << 26).split()}  # The jobs with a result from another allocation.
        self.parts: Dict[str, int] = {}  # By job.
        self.is_behind = False  # Whether the last write has left a result out.

    def write(self, with_unfinished: bool) -> bool:
        """Returns whether any result was written. Those that are held or removed count as unfinished."""
        by_part: Dict[int, List[Result]] = {}
        for name in os.listdir(self._history) if self.parts else ():
            job = name.partition(".")[2]
            result = read_result(job, read_end(os.path.join(self._history, name))) if job in self.parts else None
            if result is not None and (with_unfinished or result.status == COMPLETED):
                by_part.setdefault(self.parts[job], []).append(result)
        self.is_behind = has_written = False
        for part, results in by_part.items():
            try:
                for jobs in _bundles(map(self._with_files, results)):
                    self._write_bundle(part, jobs)
                    has_written = True
            except (OSError, Refused) as error:  # They stay for the next time, and the running jobs go on.
                log.warning("cannot write results to the shared filesystem: %s", error)
                self.is_behind = True
        return has_written

    def close(self) -> None:
        write_atomically(os.path.join(self._run.batch, batch.ENDED), [read_end(self._finished, 1 << 26).encode()])

    def _with_files(self, result: Result) -> _Packed:
        members = [Member(result.id, 0o700, 0, None)]
        try:
            for name in (os.path.join(result.id, name) for name in (batch.OUTPUTS, batch.STDOUT, batch.STDERR)):
                if os.path.exists(os.path.join(self._run.work, name)):
                    members += archive.walk(self._run.work, name)
        except Refused as error:
            numbers = dict(result.numbers, HoldReasonCode=_TRANSFER_OUTPUT_ERROR, HoldReasonSubCode=0)
            return result._replace(status=HELD, numbers=numbers, reason="Its output cannot return: %s" % error), []
        return result, members

    def _write_bundle(self, part: int, jobs: List[_Packed]) -> None:
        results, unique = [result for result, _ in jobs], os.urandom(8).hex()
        bundle = Archive(codec.seal(batch.Results(results)), [member for _, members in jobs for member in members])
        os.makedirs(self._folder, exist_ok=True)
        aside = os.path.join(self._folder, unique + PARTIAL)
        write_atomically(aside, bundle.chunks())
        os.rename(aside, os.path.join(self._folder, batch.bundle_name(batch.Bundle(part, bundle.blob), unique)))
        for result in results:
            os.unlink(os.path.join(self._history, "history." + result.id))
            remove_tree(os.path.join(self._run.work, result.id))
        with open(self._finished, "a") as finished:
            finished.writelines(result.id + "\n" for result in results)


def _bundles(jobs: Iterable[_Packed]) -> Iterator[List[_Packed]]:
    bundle: List[_Packed] = []
    size = 0
    for job in jobs:
        bundle.append(job)
        size += sum(member.size for member in job[1])
        if len(bundle) == _JOBS_IN_A_BUNDLE or size >= _BUNDLE_BYTES:
            yield bundle
            bundle, size = [], 0
    if bundle:
        yield bundle


def read_result(job: str, ad: str) -> Optional[Result]:
    """From the ad with which the job has left the queue."""
    values: Dict[str, str] = {name.lower(): value for name, value in re.findall(r"(?m)^(\w+) = (.*)$", ad)}

    def text(name: str) -> str:
        return values.get(name, "")[1:-1].replace('\\"', '"')[:1000]

    numbers = {}
    for name in batch.NUMBERS:
        value = values.get(name.lower()) or values.get("last" + name.lower(), "")  # A removal renames the hold's.
        value = {"true": "1", "false": "0"}.get(value, value)
        if _NUMBER.match(value):
            numbers[name] = min(float(value), 1e15)
    host = text("lastremotehost").rpartition("@")[2].partition(".")[0]
    if values.get("jobstatus") == str(COMPLETED):
        return Result(job, COMPLETED, numbers, host)
    if text("removereason") == _WAS_HELD:
        return Result(job, HELD, numbers, host, text("holdreason") or text("lastholdreason"))
    return (
        Result(job, REMOVED, numbers, host, text("removereason")) if values.get("jobstatus") == str(REMOVED) else None
    )
