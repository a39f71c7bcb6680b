"""What the hook does each time that it is woken. Between steps, its state is a file in its own folder.

The starter takes an exit status of 0 with no result for a job's success. So a step ends with 0 only
after it has written how the job ended, or after the starter itself has asked for the job to stop.
"""

import contextlib
import errno
import os
import sys
import time
from typing import NamedTuple, Optional

from condor_hooks.common import codec
from condor_hooks.common.errors import Damaged, Error, Refused
from condor_hooks.common.files import write_atomically
from condor_hooks.common.retry import retry
from condor_hooks.common.text import printable
from condor_hooks.condor.jobad import Ad
from condor_hooks.hook import interruption, manifest, suspension, transfer_results
from condor_hooks.hook.calls import (
    RETURNING,
    RUNNING,
    SENDING,
    STAGING_OUT,
    STATE_FILE,
    Terms,
    state_attributes,
    usage_attributes,
)
from condor_hooks.hook.client import Client, Download, Requeue
from condor_hooks.hook.phase import Phase
from condor_hooks.hook.sandbox import Sandbox
from condor_hooks.protocol import messages
from condor_hooks.protocol.messages import (
    EXITED,
    RESULT,
    SIGNALLED,
    Blob,
    Chirp,
    Job,
    Outcome,
    Progress,
    TransferRequest,
)

DONE, FAILED, WAIT, REQUEUE = 0, 1, 75, 76  # hook.sh acts on these exit statuses.
_BRIDGE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.ENOMEM, errno.ENFILE)
_FIRST_POLLS = (0.5,) * 4  # A short job is seen through without a second start of Python.
_END_TIMEOUT = 3.0


class HookState(NamedTuple):
    attempt: str
    job: Job
    terms: Terms
    stream_sizes: dict[str, int]
    credentials_serial: int = 0
    chirps: Optional[dict[str, Chirp]] = None
    stages: Optional[dict[str, TransferRequest]] = None  # It is set once the sandbox has the rest of the output.


class _Stopped(Exception):
    """The starter wants the job gone, and there is nothing more to wait for."""


class HookStep:
    def __init__(self, folder: str, sandbox: str, socket: str, starter: str) -> None:
        self._starter = starter
        self._folder, self._sandbox, self._socket = folder, Sandbox(sandbox), socket
        self._usage = self._interruption = ""  # Both are lines for the result.
        self._phase = Phase(folder, self._sandbox)
        self._state: Optional[HookState] = None
        with contextlib.suppress(FileNotFoundError):
            self._state = codec.read(HookState, self._path(STATE_FILE))
        self._attempt = self._state.attempt if self._state else os.urandom(12).hex()
        self._client = Client(socket, self._attempt, self._check)
        # The starter's first request to stop is passed on to a job that has begun. Any further one ends the step.
        self._tolerated_stops = 1 if self._state else 0

    def run(self, requeue_reason: str = "") -> int:
        """With a reason, the step only gives the job back."""
        try:
            if requeue_reason:
                raise Requeue(requeue_reason)
            polls = _FIRST_POLLS if self._state is None else (0,)
            status = self._follow(self._state or self._begin(), polls)
            if status == WAIT:
                self._phase.show()
            return status
        except _Stopped:
            self._give_up()
            # A starter that evicts a job may return its sandbox, and must not return stand-ins.
            if self._state and self._state.stages:
                self._explain()
                return REQUEUE
            return self._stopped()
        except Requeue as reason:
            return self._requeue(str(reason))
        except Exception as error:
            if isinstance(error, OSError) and error.errno in _BRIDGE_ERRORS:
                return self._requeue(f"On the bridge: {error}")
            self._give_up()
            raise

    def _begin(self) -> HookState:
        sandbox = self._sandbox
        self._phase.enter(SENDING)
        sandbox.open_to_starter(os.stat(os.path.dirname(self._folder)).st_uid)  # HTCondor's user owns that folder.
        if os.stat(sandbox.file(RESULT)).st_mtime != 1:
            raise Error(f"An input is named {RESULT}, which a split slot needs for itself")
        job_ad, machine_ad = Ad.read(sandbox.file(".job.ad")), Ad.read(self._path(".machine.ad"))
        share = messages.Resources._make(max(0, machine_ad.number(name) or 0) for name in ("Cpus", "Memory", "GPUs"))
        inputs = transfer_results.read(self._folder, transfer_results.INPUTS)
        for result in inputs.values():
            if result.error:
                raise Requeue(result.error)
        original_ad = Ad.read(self._path(".job.ad"))
        identity = manifest.identity(original_ad)
        job_id, starter = original_ad.text("GlobalJobId") or "", int(self._starter)
        terms = self._client.call("begin", text=job_id, share=share, identity=identity, starter=starter).terms
        assert terms is not None
        job = manifest.resolve(job_ad, machine_ad, terms, sandbox.path, inputs)
        if job.hint_streamed:
            from condor_hooks.hook import chirp_gateway

            chirp_gateway.create_streamed_files(sandbox.chirp_config, original_ad, job.append)
        write_atomically(self._path("sent"), [])
        try:
            self._client.send(sandbox.input_archive(job, job_ad, machine_ad), 0, terms.lease)
        except (PermissionError, FileNotFoundError, Refused) as error:
            raise Error(f"Cannot read the job's input on the bridge: {error}") from None
        self._tolerated_stops = 1

        # What hook.sh writes to and watches.
        links = {"ad": RESULT, "out": job.stdout, "err": job.stderr, "slot": sandbox.slot_ad}
        links.update((f"credential.{number}", name) for number, name in enumerate(job.credentials))
        for link, name in links.items():
            os.symlink(sandbox.file(name) if name else os.devnull, self._path(link))
        sizes = {}
        for name in {job.stdout, job.stderr} - {""}:
            with open(sandbox.file(name), "ab" if job.append else "wb") as stream:
                sizes[name] = stream.tell()
        return self._save(HookState(self._attempt, job, terms, sizes))

    def _follow(self, state: HookState, waits: tuple[float, ...]) -> int:
        self._phase.enter("")  # The phase is unknown until the daemon has answered.
        for seconds in waits:
            if self._stop_requests():
                self._client.call("stop")
            suspension.follow(self._folder, self._client)
            progress = self._client.call("poll", seconds=seconds).progress or Progress()
            state = self._relay_chirps(state, progress)
            if progress.wanted_streams and progress.outcome is None:
                self._start_gateway(state)
            if progress.outcome is not None:
                return self._finish(state, progress, progress.outcome)
        self._refresh_credentials(state)
        self._phase.enter(RUNNING)
        return WAIT

    def _finish(self, state: HookState, progress: Progress, outcome: Outcome) -> int:
        self._usage = usage_attributes(progress.usage) + state_attributes(progress)
        if outcome.kind == messages.RETRY:
            raise Requeue(outcome.reason or "The node gave no reason")
        if outcome.kind == messages.HOLD:
            raise Error(outcome.reason or "The node refused the job and gave no reason")
        possible = {EXITED: range(256), SIGNALLED: range(1, 127)}
        ran = outcome.code in possible.get(outcome.kind, ()) and outcome.output is not None
        if not ran and not self._stop_requests():
            raise Requeue("The node's result has no output, or no possible exit status")
        self._tolerated_stops = 1 if state.job.output_on_stop else 0
        if outcome.output is None:
            raise _Stopped
        self._phase.enter(RETURNING)
        stages = state.stages or self._receive_output(state, outcome.output)
        if ran and stages:
            self._phase.enter(STAGING_OUT)
            if state.stages is None:
                for link in map(self._path, ("out", "err")):  # hook.sh may have tails yet to read.
                    os.unlink(link)
                    os.symlink(os.devnull, link)
                self._save(state._replace(stages=stages))
            if not self._delivered(stages):
                return WAIT
        self._end()
        if not ran:
            return self._stopped()
        self._sandbox.link_outputs(state.job)
        signalled = outcome.kind == SIGNALLED
        self._sandbox.write_result(
            f"{self._usage}ExitBySignal = {signalled}\n{'ExitSignal' if signalled else 'ExitCode'} = {outcome.code}\n"
        )
        return DONE

    def _delivered(self, stages: dict[str, TransferRequest]) -> bool:
        """Whether the transfer queue has done with the output. If so, the plugin can tell the starter how it went."""
        self._tolerated_stops = 0
        results = self._client.call("deliver", stages=stages).verdicts or {}
        if len(results) < len(stages):
            return False
        for result in results.values():
            if result.rerun:
                raise Requeue(f"The job's output is missing or damaged: {result.error}")
        outputs = {
            file.name: results[number]._replace(size=file.size, active=results[number].active / len(stage.parcels))
            for number, stage in stages.items()
            for file in stage.parcels
        }
        transfer_results.add(self._folder, transfer_results.OUTPUTS, outputs)
        return True

    def _receive_output(self, state: HookState, blob: Blob) -> dict[str, TransferRequest]:
        """A shared filesystem may show a file late, or in part, so a damaged one is read again."""

        def download() -> dict[str, TransferRequest]:
            with contextlib.closing(Download(self._client)) as stream:
                return self._sandbox.accept_output(state.job, stream.read, blob)

        try:
            return retry(download, (Damaged,), state.terms.patience, time.sleep)
        except Damaged as error:
            raise Requeue(f"The job's output is missing or damaged: {error}") from None
        except Refused as error:
            raise Error(f"The job's output was refused: {error}") from None
        except OSError as error:
            raise Requeue(f"Cannot store the job's output on the bridge: {error.strerror}") from None

    def _relay_chirps(self, state: HookState, progress: Progress) -> HookState:
        known = state.chirps or {}
        new = {name: chirp for name, chirp in (progress.chirps or {}).items() if known.get(name) != chirp}
        if not new:
            return state
        from condor_hooks.hook import chirp

        chirp.relay(self._sandbox.chirp_config, new, state.job.policy.chirp_attributes)
        return self._save(state._replace(chirps=progress.chirps))

    def _start_gateway(self, state: HookState) -> None:
        from condor_hooks.hook import chirp_gateway

        rights = chirp_gateway.Rights.of(Ad.read(self._path(".job.ad")), state.job.policy.chirp_attributes)
        chirp_gateway.start(self._socket, self._attempt, self._sandbox.chirp_config, rights)

    def _refresh_credentials(self, state: HookState) -> None:
        sent = os.stat(self._path("sent")).st_mtime_ns
        paths = [path for path in map(self._sandbox.file, state.job.credentials) if os.path.exists(path)]
        if any(os.stat(path).st_mtime_ns > sent for path in paths):
            os.utime(self._path("sent"))
            state = self._save(state._replace(credentials_serial=state.credentials_serial + 1))
            self._client.send(self._sandbox.credentials_archive(state.job), state.credentials_serial, state.terms.lease)

    def _stopped(self) -> int:
        if self._state is not None and self._state.job.output_on_stop:
            self._sandbox.link_outputs(self._state.job)
        self._explain()
        # The starter ignores how a job ended that it has stopped. Should it ever look, this is no success.
        self._sandbox.write_result(f"{self._usage}{self._interruption}ExitBySignal = true\nExitSignal = 9\n")
        return DONE

    def _requeue(self, reason: str) -> int:
        self._give_up(reason)
        self._explain(reason)
        return REQUEUE

    def _explain(self, reason: str = "") -> None:
        """Tell the job's owner why this run ends. Without a reason, it is the one for which the slot is stopped."""
        if reason := reason or interruption.stop_reason(self._folder):
            self._interruption = interruption.attributes(reason)
            with contextlib.suppress(OSError):
                self._sandbox.write_result(self._usage + self._interruption)
            interruption.log(self._sandbox.chirp_config, reason)

    def _give_up(self, problem: str = "") -> None:
        with contextlib.suppress(OSError):
            self._sandbox.write_result(self._usage)
            # What condor_tail was shown has gaps, and must not be kept as the job's output.
            for name, size in self._state.stream_sizes.items() if self._state else ():
                os.truncate(self._sandbox.file(name), size)
        self._end(problem)

    def _end(self, problem: str = "") -> None:
        """Tell the daemon, but do not insist: it also notices by itself that a hook is gone."""
        deadline = time.monotonic() + _END_TIMEOUT

        def check() -> None:
            if time.monotonic() > deadline:
                raise _Stopped

        with contextlib.suppress(_Stopped, Requeue):
            Client(self._socket, self._attempt, check).call("end", text=printable(problem))

    def _check(self) -> None:
        if self._stop_requests() > self._tolerated_stops:
            raise _Stopped
        self._phase.show_if_lasting()

    def _stop_requests(self) -> int:
        requests = sum(os.path.exists(self._path(f"stop.{self._starter}.{call}")) for call in (1, 2))
        return 2 if requests and interruption.is_fast(self._folder) else requests

    def _save(self, state: HookState) -> HookState:
        codec.write(self._path(STATE_FILE), state)
        self._state = state
        return state

    def _path(self, name: str) -> str:
        return os.path.join(self._folder, name)


def main() -> None:
    """usage: FOLDER SANDBOX SOCKET STARTER_PID [REQUEUE_REASON]. The last line on stderr becomes the hold reason."""
    try:
        status = HookStep(*sys.argv[1:5]).run(*sys.argv[5:])
    except Exception as error:
        reason = str(error) if isinstance(error, Error) else f"The condor-hooks starter hook failed: {error!r}"
        print(printable(reason, 500), file=sys.stderr, flush=True)
        status = FAILED
    os._exit(status)  # Tearing the interpreter down would only cost time.
