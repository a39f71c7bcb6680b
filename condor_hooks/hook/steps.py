"""What the hook does each time that it is woken. Between steps, its state is a file in its own folder.

The starter takes an exit status of 0 with no result for a job's success. So a step ends with 0 only
after it has written how the job ended, or after the starter itself has asked for the job to stop.
"""

import contextlib
import errno
import os
import sys
import time
from typing import Optional

from condor_hooks.common.errors import Damaged, Error, Refused
from condor_hooks.common.files import write_atomically
from condor_hooks.common.retry import retry
from condor_hooks.common.text import printable
from condor_hooks.condor.jobad import Ad
from condor_hooks.data.credentials import JobCredentials
from condor_hooks.hook import credentials, endings, launcher, suspension, transfer_results
from condor_hooks.hook.calls import RETURNING, RUNNING, SENDING, STAGING_OUT, state_attributes, usage_attributes
from condor_hooks.hook.client import Client, Download, Requeue
from condor_hooks.hook.holds import Hold
from condor_hooks.hook.run import DONE, FAILED, WAIT, HookState, Run, Stopped
from condor_hooks.hook.sandbox import Returned
from condor_hooks.protocol import messages
from condor_hooks.protocol.life_cycle import Exit
from condor_hooks.protocol.messages import RESULT, Blob, Job, Outcome, Progress, TransferRequest, TransferResult

_BRIDGE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.ENOMEM, errno.ENFILE)
_FIRST_POLLS = (0.5,) * 4  # A short job is seen through without a second start of Python.
_DELIVERY = 3.0  # So is a short transfer.


class HookStep(Run):
    _input_names: set[str]  # The first step sets these two.
    _key = ""
    _has_gateway = False

    def run(self, requeue_reason: str = "") -> int:
        """With a reason, the step only gives the job back."""
        try:
            if requeue_reason:
                raise Requeue(requeue_reason)
            is_first = self._state is None
            state = self._state or self._begin()
            status = self._follow(state, _FIRST_POLLS if is_first else (0,))
            if status == WAIT:
                self._phase.show()
                if is_first and state.terms.takeover:
                    self._prepare_for_reboot(state.job)
            return status
        except Stopped:
            self._give_up()
            # A starter that evicts a job may return its sandbox, and must not return stand-ins.
            if self._state and self._state.stages:
                self._explain()
                return self._evict()
            return self._stopped(with_outputs=False)
        except Requeue as reason:
            return self._requeue(str(reason))
        except Exception as error:
            if isinstance(error, OSError) and error.errno in _BRIDGE_ERRORS:
                return self._requeue(f"On the bridge: {error}")
            return self._hold(error if isinstance(error, Hold) else Hold(_reason(error)))

    def _begin(self) -> HookState:
        from condor_hooks.hook import cached, manifest, prefetch  # They would slow every later step by half.

        sandbox = self._sandbox
        self._phase.enter(SENDING)
        sandbox.open_to_starter(os.stat(os.path.dirname(self._folder)).st_uid)  # HTCondor's user owns that folder.
        if os.stat(sandbox.file(RESULT)).st_mtime != 1:
            raise Error(f"An input is named {RESULT}, which a split slot needs for itself")
        job_ad, machine_ad = Ad.read(sandbox.file(".job.ad")), self._machine
        share = messages.Resources._make(max(0, machine_ad.number(name) or 0) for name in ("Cpus", "Memory", "GPUs"))
        inputs = transfer_results.read(self._folder, transfer_results.INPUTS)
        for result in inputs.values():
            if result.error:
                raise Requeue(result.error)
        identity = manifest.identity(self._ad)
        job_id, starter = self._ad.text("GlobalJobId") or "", int(self._starter)
        prefetch.run(self._ad, identity, sandbox.path, self._client)
        terms = self._client.call("begin", text=job_id, share=share, identity=identity, starter=starter).terms
        assert terms is not None
        if own := credentials.of_job(self._ad, sandbox.path) if terms.schemes else None:
            self._client.call("poll", credentials=own)
        job = manifest.resolve(self._ad, machine_ad, terms, sandbox.path, inputs)
        job = cached.with_image(job, self._ad, terms, self._client)
        if job.hint_streamed:
            from condor_hooks.hook import chirp_gateway

            chirp_gateway.create_streamed_files(sandbox, self._ad, job)
        write_atomically(self._path("sent"), [])
        try:
            self._input_names = sandbox.input_names(job)
            serial = self._take_over(job) if terms.has_orphan else None
            is_resumed = serial is not None or self._resume(job)
            if not is_resumed:
                job, common = cached.with_common_input(job, self._ad, terms, self._client, sandbox)
                self._client.send(sandbox.input_archive(job, job_ad, machine_ad, without=common), 0, terms.lease)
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
        return self._save(HookState(self._attempt, job, terms, sizes, serial or 0, is_resumed=is_resumed or None))

    def _resume(self, job: Job) -> bool:
        """Whether the daemon has kept this job's result."""
        if job.routes is None:
            return False
        from condor_hooks.hook import resumption

        if not resumption.queued_servers(job) or self._client.call("resume", text=self._digest(job)).progress is None:
            return False
        self._tell_owner("Job does not run again: its output has been kept")
        return True

    def _take_over(self, job: Job) -> Optional[int]:
        """Go on with the attempt that has outlasted a reboot, and return the serial of the credentials that it has."""
        reply = self._client.call("take over", text=self._digest(job))
        if reply.attempt is None:
            return None
        self._attempt, self._client = reply.attempt, Client(self._socket, reply.attempt, self._check)
        os.utime(self._path("sent"), (0, 0))  # Those that have come with the job are newer.
        self._tell_owner("Job does not start again: it has run on while the bridge was away")
        return reply.offset

    def _prepare_for_reboot(self, job: Job) -> None:
        """This reads all input again, so it comes after the start, and a short job is spared it."""
        from condor_hooks.hook import resumption

        if resumption.can_outlast_starter(job, self._ad):
            with contextlib.suppress(OSError, Refused):  # The job runs well without.
                self._client.call("keep", text=self._digest(job))

    def _digest(self, job: Job) -> str:
        from condor_hooks.hook import resumption

        self._key = self._key or resumption.key(job, self._ad, self._sandbox, self._input_names)
        return self._key

    def _tell_owner(self, text: str) -> None:
        from condor_hooks.hook import chirp

        chirp.send(self._sandbox.chirp_config, [chirp.log_event(text)])

    def _credentials(self, state: HookState) -> Optional[JobCredentials]:
        """The newest that the job has, for the transfer queue."""
        return credentials.of_job(self._ad, self._sandbox.path) if state.terms.schemes else None

    def _follow(self, state: HookState, waits: tuple[float, ...]) -> int:
        self._phase.enter("")  # The phase is unknown until the daemon has answered.
        own = self._credentials(state)
        for seconds in waits:
            while True:
                if is_stopping := self._stop_requests():
                    self._client.call("stop")
                suspension.follow(self._folder, self._client)
                progress = self._client.call("poll", seconds=seconds, credentials=own).progress or Progress()
                state = self._relay_chirps(state, progress)
                if progress.outcome is not None:
                    return self._finish(state, progress, progress.outcome)
                if progress.wanted_streams and not self._has_gateway:
                    self._has_gateway = True
                    launcher.start_beside("chirp_gateway", self._folder, self._sandbox.chirp_config, self._socket)
                if progress.checkpoints:
                    state = self._fetch_checkpoint(state)
                if not (is_stopping and state.checkpoint):
                    break
                self._leave_time_for_checkpoint()
                seconds = 0.5
        self._refresh_credentials(state)
        self._phase.enter(RUNNING)
        return WAIT

    def _finish(self, state: HookState, progress: Progress, outcome: Outcome) -> int:
        self._usage, job = usage_attributes(progress.usage) + state_attributes(progress), state.job
        if outcome.kind == messages.RETRY:
            raise Requeue(outcome.reason or "The node gave no reason")
        if outcome.kind == messages.HOLD:
            self._ending = endings.attributes(outcome)
            raise Hold(outcome.reason or "The node refused the job and gave no reason", outcome.hold)
        ended = Exit(outcome.kind, outcome.code)
        ran = endings.is_possible(ended) and outcome.output is not None
        if not ran and not self._stop_requests():
            raise Requeue("The node's result has no output, or no possible exit status")
        self._ending = endings.attributes(outcome)
        self._tolerated_stops = 1 if job.output_on_stop else 0
        if outcome.output is None:
            self._rescue_checkpoint()
            raise Stopped
        if ran and state.stages is None and ended != Exit(messages.EXITED, 0) and self._keeps_checkpoint_for_retry():
            return self._retry_from_checkpoint()
        self._phase.enter(RETURNING)
        failure = job.success if ran and job.success and job.success.exit != ended else None
        if state.stages is None:
            if failure or (job.checkpointing and not ran):
                self._outputs.drop_inputs()
            else:
                self._outputs.make_way_for_results()
            returned = self._receive_output(state, outcome.output)
            if not ran:
                self._end()
                return self._stopped(with_outputs=True)
            state = state._replace(stages=returned.stages, problem=returned.problem)
            if state.is_resumed:
                from condor_hooks.hook import resumption

                state = state._replace(stages=resumption.readdressed(returned.stages, job))
            if returned.stages:
                for link in map(self._path, ("out", "err")):  # hook.sh may have tails yet to read.
                    os.unlink(link)
                    os.symlink(os.devnull, link)
                self._save(state)
        problem = state.problem
        if state.stages:
            self._phase.enter(STAGING_OUT)
            results = self._delivered(state, state.stages)
            if results is None:
                return WAIT
            problem = problem or next((result.error for result in results if result.error), "")
        if failure:
            self._outputs.offer_after_failure(failure.failure_files, failure.failure_streams)
        else:
            self._outputs.offer_results(job.core_name if outcome.core_dumped else None)
            problem = problem or self._outputs.problem()
        self._end("held" if problem else "end", problem or "")
        self._sandbox.write_result(self._usage + self._ending)
        return DONE

    def _delivered(self, state: HookState, stages: dict[str, TransferRequest]) -> Optional[list[TransferResult]]:
        """The results, once the transfer queue has them all. The plugin can then tell the starter how it went."""
        self._tolerated_stops = 0
        os.utime(self._path("sent"))
        own = self._credentials(state)
        results = self._client.call("deliver", stages=stages, credentials=own, seconds=_DELIVERY).verdicts or {}
        if len(results) < len(stages):
            return None
        for result in results.values():
            if result.rerun:
                raise Requeue(f"The job's output is missing or damaged: {result.error}")
        outputs = {
            file.name: results[number]._replace(size=file.size, active=results[number].active / len(stage.parcels))
            for number, stage in stages.items()
            for file in stage.parcels
        }
        transfer_results.add(self._folder, transfer_results.OUTPUTS, outputs)
        return [*results.values()]

    def _receive_output(self, state: HookState, blob: Blob) -> Returned:
        """A shared filesystem may show a file late, or in part, so a damaged one is read again."""

        def download() -> Returned:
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

    def _refresh_credentials(self, state: HookState) -> None:
        sent = os.stat(self._path("sent")).st_mtime_ns
        paths = [path for path in map(self._sandbox.file, state.job.credentials) if os.path.exists(path)]
        if any(os.stat(path).st_mtime_ns > sent for path in paths):
            os.utime(self._path("sent"))
            if own := self._credentials(state):
                self._client.call("poll", credentials=own)
            state = self._save(state._replace(credentials_serial=state.credentials_serial + 1))
            self._client.send(self._sandbox.credentials_archive(state.job), state.credentials_serial, state.terms.lease)


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, Error) else f"The condor-hooks starter hook failed: {error!r}"


def main() -> None:
    """usage: FOLDER SANDBOX SOCKET STARTER_PID [REQUEUE_REASON]. The last line on stderr becomes the hold reason."""
    try:
        status = HookStep(*sys.argv[1:5]).run(*sys.argv[5:])
    except Exception as error:
        print(printable(_reason(error), 500), file=sys.stderr, flush=True)
        status = FAILED
    sys.exit(status)
