"""What the hook does each time that it is woken. Between steps, its memory is a file in its own folder.

The starter takes an exit status of 0 with no result for a job's success. So a step ends with 0 only
after it has written how the job ended, or after the starter itself has asked for the job to stop.
"""

import contextlib
import errno
import math
import os
import sys
import time
from typing import NamedTuple, Optional

from condor_hooks.common import codec
from condor_hooks.common.errors import Damaged, Error, Refused
from condor_hooks.common.files import write_atomically
from condor_hooks.common.text import printable
from condor_hooks.condor.jobad import Ad
from condor_hooks.hook import manifest, receipts
from condor_hooks.hook.calls import RETURNING, RUNNING, SENDING, STAGING_OUT, Terms, usage_attributes
from condor_hooks.hook.client import Client, Download, Requeue
from condor_hooks.hook.phase import Phase
from condor_hooks.hook.sandbox import RESULT, Sandbox
from condor_hooks.protocol.messages import (
    EXITED,
    HOLD,
    IDENTITY,
    RETRY,
    SIGNALLED,
    Blob,
    Chirp,
    Job,
    Outcome,
    Progress,
    Resources,
    TransferRequest,
)

DONE, FAILED, WAIT, REQUEUE = 0, 1, 75, 76  # as hook.sh knows them
_BRIDGE_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.ENOMEM, errno.ENFILE)
_LINGER = (0.5,) * 4  # a short job is seen through without a second start of Python
_FAREWELL = 3.0


class Memory(NamedTuple):
    attempt: str
    job: Job
    terms: Terms
    stream_sizes: dict[str, int]
    credentials_serial: int = 0
    chirps: Optional[dict[str, Chirp]] = None
    stages: Optional[dict[str, TransferRequest]] = None  # once the sandbox has the output, with stand-ins for these


class _Stopped(Exception):
    """The starter wants the job gone, and there is nothing more to wait for."""


class Step:
    def __init__(self, folder: str, sandbox: str, socket: str, starter: str) -> None:
        self._starter = starter
        self._folder, self._sandbox, self._socket = folder, Sandbox(sandbox), socket
        self._usage = ""
        self._phase = Phase(folder, self._sandbox)
        self._memory: Optional[Memory] = None
        with contextlib.suppress(FileNotFoundError), open(self._own("memory"), "rb") as source:
            self._memory = codec.unseal(Memory, source.read())
        self._attempt = self._memory.attempt if self._memory else os.urandom(12).hex()
        self._client = Client(socket, self._attempt, self._check)
        self._stops_to_bear = 1 if self._memory else 0  # a job that has not begun needs no signal

    def run(self) -> int:
        try:
            status = self._follow(self._begin(), _LINGER) if self._memory is None else self._follow(self._memory, (0,))
            if status == WAIT:
                self._phase.show()
            return status
        except _Stopped:
            self._give_up()
            # A starter that evicts a job may return its sandbox, and must not return stand-ins.
            return REQUEUE if self._memory and self._memory.stages else self._stopped()
        except Requeue as reason:
            self._give_up(str(reason))
            return REQUEUE
        except Exception as error:
            if isinstance(error, OSError) and error.errno in _BRIDGE_FAULTS:
                self._give_up(f"On the bridge: {error}")
                return REQUEUE
            self._give_up()
            raise

    def _begin(self) -> Memory:
        sandbox = self._sandbox
        self._phase.enter(SENDING)
        sandbox.admit(os.stat(os.path.dirname(self._folder)).st_uid)  # that folder belongs to HTCondor's user
        if os.stat(sandbox.file(RESULT)).st_mtime != 1:
            raise Error(f"An input is named {RESULT}, which a split slot needs for itself")
        job_ad, machine_ad = Ad.read(sandbox.file(".job.ad")), Ad.read(self._own(".machine.ad"))
        share = Resources._make(max(0, machine_ad.number(name) or 0) for name in ("Cpus", "Memory", "GPUs"))
        inputs = receipts.read(self._folder, receipts.INPUTS)
        for verdict in inputs.values():
            if verdict.error:
                raise Requeue(verdict.error)
        true_ad = Ad.read(self._own(".job.ad"))
        identity = {name: text for name in IDENTITY if (text := true_ad.text(name))}
        terms = self._client.call(
            "begin", text=true_ad.text("GlobalJobId") or "", share=share, identity=identity, starter=int(self._starter)
        ).terms
        assert terms is not None
        job = manifest.resolve(job_ad, machine_ad, terms, sandbox.path, inputs)
        write_atomically(self._own("sent"), [])
        try:
            self._client.send(sandbox.input(job, job_ad, machine_ad), 0, terms.lease)
        except (PermissionError, FileNotFoundError, Refused) as error:
            raise Error(f"Cannot read the job's input on the bridge: {error}") from None
        self._stops_to_bear = 1

        # What hook.sh writes to and watches.
        links = {"ad": RESULT, "out": job.stdout, "err": job.stderr}
        links.update((f"credential.{number}", name) for number, name in enumerate(job.credentials))
        for link, name in links.items():
            os.symlink(sandbox.file(name) if name else os.devnull, self._own(link))
        sizes = {}
        for name in {job.stdout, job.stderr} - {""}:
            with open(sandbox.file(name), "ab" if job.append else "wb") as stream:
                sizes[name] = stream.tell()
        return self._remember(Memory(self._attempt, job, terms, sizes))

    def _follow(self, memory: Memory, waits: tuple[float, ...]) -> int:
        self._phase.enter("")  # until the daemon has said which
        for seconds in waits:
            if self._stops():
                self._client.call("stop")
            progress = self._client.call("poll", seconds=seconds).progress or Progress()
            memory = self._relay_chirps(memory, progress)
            if progress.outcome is not None:
                return self._finish(memory, progress, progress.outcome)
        self._refresh_credentials(memory)
        self._phase.enter(RUNNING)
        return WAIT

    def _finish(self, memory: Memory, progress: Progress, outcome: Outcome) -> int:
        self._usage = usage_attributes(progress.usage)
        if outcome.kind == RETRY:
            raise Requeue(outcome.reason or "The node gave no reason")
        if outcome.kind == HOLD:
            raise Error(outcome.reason or "The node refused the job and gave no reason")
        possible = {EXITED: range(256), SIGNALLED: range(1, 127)}
        ran = outcome.code in possible.get(outcome.kind, ()) and outcome.output is not None
        if not ran and not self._stops():
            raise Requeue("The node's result has no output, or no possible exit status")
        self._stops_to_bear = 1 if memory.job.output_on_stop else 0
        if outcome.output is None:
            raise _Stopped
        self._phase.enter(RETURNING)
        stages = memory.stages or self._fetch(memory, outcome.output)
        if ran and stages:
            self._phase.enter(STAGING_OUT)
            if memory.stages is None:
                for link in map(self._own, ("out", "err")):  # hook.sh may have tails yet to read
                    os.unlink(link)
                    os.symlink(os.devnull, link)
                self._remember(memory._replace(stages=stages))
            if not self._delivered(stages):
                return WAIT
        self._end()
        if not ran:
            return self._stopped()
        self._sandbox.mirror(memory.job)
        signalled = outcome.kind == SIGNALLED
        self._sandbox.report(
            f"{self._usage}ExitBySignal = {signalled}\n{'ExitSignal' if signalled else 'ExitCode'} = {outcome.code}\n"
        )
        return DONE

    def _delivered(self, stages: dict[str, TransferRequest]) -> bool:
        """Whether the transfer queue has done with the output. If so, the plugin can tell the starter how it went."""
        self._stops_to_bear = 0
        verdicts = self._client.call("deliver", stages=stages).verdicts or {}
        if len(verdicts) < len(stages):
            return False
        for verdict in verdicts.values():
            if verdict.rerun:
                raise Requeue(f"The job's output is missing or damaged: {verdict.error}")
        outputs = {
            parcel.name: verdicts[number]._replace(
                size=parcel.size, active=verdicts[number].active / len(stage.parcels)
            )
            for number, stage in stages.items()
            for parcel in stage.parcels
        }
        receipts.write(self._folder, receipts.OUTPUTS, outputs)
        return True

    def _fetch(self, memory: Memory, blob: Blob) -> dict[str, TransferRequest]:
        """A shared filesystem may show a file late, or in part, so a damaged one is read again."""
        deadline, delay = math.inf, 0.1
        while True:
            download = Download(self._client)
            try:
                return self._sandbox.accept(memory.job, download.read, blob)
            except Damaged as error:
                deadline = min(deadline, time.monotonic() + memory.terms.patience)  # one reading may take longer
                if time.monotonic() > deadline:
                    raise Requeue(f"The job's output is missing or damaged: {error}") from None
            except Refused as error:
                raise Error(f"The job's output was refused: {error}") from None
            except OSError as error:
                raise Requeue(f"Cannot store the job's output on the bridge: {error.strerror}") from None
            finally:
                download.close()
            time.sleep(delay)
            delay *= 2

    def _relay_chirps(self, memory: Memory, progress: Progress) -> Memory:
        known = memory.chirps or {}
        new = {name: chirp for name, chirp in (progress.chirps or {}).items() if known.get(name) != chirp}
        if not new:
            return memory
        from condor_hooks.hook import chirp

        chirp.relay(self._sandbox.chirp_config, new, memory.job.policy.chirp_attributes)
        return self._remember(memory._replace(chirps=progress.chirps))

    def _refresh_credentials(self, memory: Memory) -> None:
        sent = os.stat(self._own("sent")).st_mtime_ns
        paths = [path for path in map(self._sandbox.file, memory.job.credentials) if os.path.exists(path)]
        if any(os.stat(path).st_mtime_ns > sent for path in paths):
            os.utime(self._own("sent"))
            memory = self._remember(memory._replace(credentials_serial=memory.credentials_serial + 1))
            self._client.send(self._sandbox.credentials(memory.job), memory.credentials_serial, memory.terms.lease)

    def _stopped(self) -> int:
        if self._memory is not None and self._memory.job.output_on_stop:
            self._sandbox.mirror(self._memory.job)
        # The starter ignores how a job ended that it has stopped. Should it ever look, this is no success.
        self._sandbox.report(f"{self._usage}ExitBySignal = true\nExitSignal = 9\n")
        return DONE

    def _give_up(self, fault: str = "") -> None:
        with contextlib.suppress(OSError):
            self._sandbox.report(self._usage)
            # What condor_tail was shown has gaps, and must not be kept as the job's output.
            for name, size in self._memory.stream_sizes.items() if self._memory else ():
                os.truncate(self._sandbox.file(name), size)
        self._end(fault)

    def _end(self, fault: str = "") -> None:
        """A courtesy: the daemon also notices by itself that a hook is gone."""
        deadline = time.monotonic() + _FAREWELL

        def check() -> None:
            if time.monotonic() > deadline:
                raise _Stopped

        with contextlib.suppress(_Stopped, Requeue):
            Client(self._socket, self._attempt, check).call("end", text=printable(fault))

    def _check(self) -> None:
        if self._stops() > self._stops_to_bear:
            raise _Stopped
        self._phase.show_if_lasting()

    def _stops(self) -> int:
        return sum(os.path.exists(self._own(f"stop.{self._starter}.{call}")) for call in (1, 2))

    def _remember(self, memory: Memory) -> Memory:
        write_atomically(self._own("memory"), [codec.seal(memory)])
        self._memory = memory
        return memory

    def _own(self, name: str) -> str:
        return os.path.join(self._folder, name)


def main() -> None:
    """usage: FOLDER SANDBOX SOCKET STARTER_PID. The last line on stderr becomes the hold reason."""
    try:
        status = Step(*sys.argv[1:]).run()
    except Exception as error:
        reason = str(error) if isinstance(error, Error) else f"The condor-hooks starter hook failed: {error!r}"
        print(printable(reason, 500), file=sys.stderr, flush=True)
        status = FAILED
    os._exit(status)  # tearing the interpreter down would only cost time
