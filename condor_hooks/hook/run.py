"""One run of a job as its hook keeps it between steps, and the ways in which it can end without a result."""

import contextlib
import functools
import math
import os
import sys
import time
from typing import NamedTuple, Optional

from condor_hooks.common import codec
from condor_hooks.common.errors import Error
from condor_hooks.common.text import printable
from condor_hooks.condor.jobad import Ad
from condor_hooks.hook import checkpoints, endings, holds, interruption
from condor_hooks.hook.calls import STATE_FILE, Terms
from condor_hooks.hook.client import Client, Requeue
from condor_hooks.hook.holds import Hold
from condor_hooks.hook.outputs import CHANGES, Outputs, returns_output_when_evicted
from condor_hooks.hook.phase import Phase
from condor_hooks.hook.sandbox import Sandbox
from condor_hooks.protocol.life_cycle import CANNOT_START
from condor_hooks.protocol.messages import Chirp, Job, TransferRequest

DONE, FAILED, WAIT, REQUEUE, EVICT, ASK_STARTD = 0, 1, 75, 76, 77, 78  # hook.sh acts on these exit statuses.
_END_TIMEOUT = 3.0


class HookState(NamedTuple):
    attempt: str
    job: Job
    terms: Terms
    stream_sizes: dict[str, int]
    credentials_serial: int = 0
    chirps: Optional[dict[str, Chirp]] = None
    stages: Optional[dict[str, TransferRequest]] = None  # It is set once the sandbox has the rest of the output.
    problem: Optional[str] = None  # Why the starter will hold the job for that output.
    checkpoint: Optional[int] = None  # The serial of the one that the sandbox has.
    is_resumed: Optional[bool] = None  # The result is that of an earlier run.


class Stopped(Exception):
    """The starter wants the job gone, and there is nothing more to wait for."""


class Run:
    """Each way to end returns the status with which the step exits."""

    def __init__(self, folder: str, sandbox: str, socket: str, starter: str) -> None:
        self._starter = starter
        self._folder, self._sandbox, self._socket = folder, Sandbox(sandbox), socket
        self._usage = self._interruption = self._ending = ""  # These are lines for the result.
        self._deadline = math.inf  # For all waiting.
        self._phase = Phase(folder, self._sandbox)
        self._state: Optional[HookState] = None
        with contextlib.suppress(FileNotFoundError):
            self._state = codec.read(HookState, self._path(STATE_FILE))
        self._attempt = self._state.attempt if self._state else os.urandom(12).hex()
        self._client = Client(socket, self._attempt, self._check)
        # The starter's first request to stop is passed on to a job that has begun. Any further one ends the step.
        self._tolerated_stops = 1 if self._state else 0

    @functools.cached_property
    def _ad(self) -> Ad:
        """The job's ad as it came, which no input can replace."""
        return Ad.read(self._path(".job.ad"))

    @functools.cached_property
    def _machine(self) -> Ad:
        return Ad.read(self._path(".machine.ad"))

    @functools.cached_property
    def _outputs(self) -> Outputs:
        return Outputs(self._path(CHANGES), self._sandbox, self._ad, self._attempt)

    def _fetch_checkpoint(self, state: HookState) -> HookState:
        held, folder = state.checkpoint or 0, self._outputs.checkpoint
        serial = checkpoints.fetch(self._client, self._sandbox, state.job, folder, held, state.terms.patience)
        if serial == held:
            return state
        state = self._save(state._replace(checkpoint=serial))
        self._client.call("checkpoints", serial=serial)
        return state

    def _leave_time_for_checkpoint(self) -> None:
        """A starter that has run out of its vacate time returns nothing, so the job gets only half of that."""
        self._deadline = min(self._deadline, time.monotonic() + checkpoints.vacate_time(self._ad, self._machine) / 2)

    def _keeps_checkpoint_for_retry(self) -> bool:
        """Whether the job, which has failed, will run again and has a new checkpoint from which it should."""
        if not (self._state and self._state.job.checkpointing and checkpoints.is_retried(self._ad, self._ending)):
            return False
        self._fetch_checkpoint(self._state)
        return bool(self._state.checkpoint) and checkpoints.count_retry(self._ad, self._sandbox.chirp_config)

    def _retry_from_checkpoint(self) -> int:
        self._give_up()
        self._ending = ""
        self._explain("It has failed, and is retried from its last checkpoint")
        return self._evict()

    def _stopped(self, with_outputs: bool) -> int:
        """Unless the node has said otherwise, the job was killed. A starter with nothing to return must end fast."""
        self._explain()
        is_returning = self._ad.flag("WantFTOnCheckpoint", False) or returns_output_when_evicted(self._ad)
        status = REQUEUE if is_returning else DONE
        if with_outputs or (self._state and self._state.checkpoint):
            with contextlib.suppress(OSError):  # Half of a checkpoint must not replace a whole one.
                self._offer_at_eviction(with_outputs)
                status = DONE
        elif not is_returning:
            with contextlib.suppress(OSError):
                self._outputs.withhold_streams()
        self._write_interruption()
        return status

    def _requeue(self, reason: str) -> int:
        self._rescue_checkpoint()
        self._give_up("end", reason)
        self._ending = ""
        self._explain(reason)
        return self._evict()

    def _hold(self, hold: Hold) -> int:
        """Raises the hold, if a failure of the hook is the best way to it."""
        self._rescue_checkpoint()
        self._give_up("held", str(hold))
        if holds.eviction_can_hold(self._ad) and not self._stop_requests():
            self._interruption = hold.attributes(self._machine.text("Name") or "")
            self._write_interruption()
            return self._evict()
        if self._state and self._state.checkpoint and holds.put_off(self._ad, self._sandbox.chirp_config):
            self._explain(f"Its checkpoint is saved first, which a hold would lose: {hold}")
            return self._evict()
        if hold.code == CANNOT_START:
            raise hold
        hold.ask_startd(self._folder)
        print(hold, file=sys.stderr, flush=True)  # In case the startd does not act.
        return ASK_STARTD

    def _evict(self) -> int:
        """Only a starter that shuts down gracefully takes a checkpoint along."""
        if self._state and self._state.checkpoint:
            with contextlib.suppress(OSError):
                self._offer_at_eviction(with_outputs=False)
                self._write_interruption()
                return EVICT
        return REQUEUE

    def _offer_at_eviction(self, with_outputs: bool) -> None:
        if self._state and self._state.checkpoint:
            earlier = self._ad.number("CheckpointNumber")
            self._usage += f"CheckpointNumber = {(-1 if earlier is None else earlier) + self._state.checkpoint}\n"
        self._outputs.offer_at_eviction(with_outputs)

    def _rescue_checkpoint(self) -> None:
        """The node may be lost, but what it has reported can still be on the shared filesystem."""
        if self._state and self._state.job.checkpointing:
            self._tolerated_stops = 1
            self._leave_time_for_checkpoint()
            with contextlib.suppress(Stopped, Requeue, Error, OSError):
                self._fetch_checkpoint(self._state)

    def _explain(self, reason: str = "") -> None:
        """Tell the job's owner why this run ends. Without a reason, it is the one for which the slot is stopped."""
        if reason := reason or interruption.stop_reason(self._folder):
            self._interruption = interruption.attributes(reason)
            with contextlib.suppress(OSError):
                self._write_interruption()
            interruption.log(self._sandbox.chirp_config, reason)

    def _write_interruption(self) -> None:
        self._sandbox.write_result(self._usage + self._interruption + endings.or_killed(self._ending))

    def _give_up(self, verb: str = "end", problem: str = "") -> None:
        with contextlib.suppress(OSError):
            self._sandbox.write_result(self._usage)
            # What condor_tail was shown has gaps, and must not be kept as the job's output.
            for name, size in self._state.stream_sizes.items() if self._state else ():
                os.truncate(self._sandbox.file(name), size)
        self._end(verb, problem)

    def _end(self, verb: str = "end", problem: str = "") -> None:
        """Tell the daemon, but do not insist: it also notices by itself that a hook is gone."""
        deadline = time.monotonic() + _END_TIMEOUT

        def check() -> None:
            if time.monotonic() > deadline:
                raise Stopped

        with contextlib.suppress(Stopped, Requeue):
            Client(self._socket, self._attempt, check).call(verb, text=printable(problem))

    def _check(self) -> None:
        if self._stop_requests() > self._tolerated_stops or time.monotonic() > self._deadline:
            raise Stopped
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
