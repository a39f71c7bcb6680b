"""A runner's link to its agent. Every wait of the runner's goes through it, and ends if the attempt is abandoned."""

import contextlib
import os
import signal
import socket
import time
from typing import Any, Dict, List, NamedTuple, Optional, Sequence

from condor_hooks.agent import processes
from condor_hooks.agent.pipe import Pipe, readable
from condor_hooks.protocol.messages import Order, Progress


class Instruction(NamedTuple):
    """What the agent sends to a runner."""

    order: Order
    sample: Optional[List[int]] = None  # The job's processes, if the agent has just listed them.


class Abandoned(Exception):
    """The attempt is no longer wanted, or the allocation is ending."""


class AgentLink:
    def __init__(self, agent: socket.socket, order: Order) -> None:
        self.order = order  # The newest.
        self._pipe = Pipe(agent, Instruction)
        self._sample: Optional[List[int]] = None
        self._signal_times: Dict[int, float] = {}
        self._wakeup, self._wakeup_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(self._wakeup_writer)
        for number in (signal.SIGCHLD, signal.SIGCONT, *processes.ENDING_SIGNALS):
            signal.signal(number, lambda number, _: self._signal_times.update({number: time.monotonic()}))

    @property
    def is_allocation_ending(self) -> bool:
        return bool(self._signal_times.keys() & processes.ENDING_SIGNALS)

    def send(self, progress: Progress) -> None:
        self._pipe.send(progress)

    def take_sample(self) -> Optional[List[int]]:
        sample, self._sample = self._sample, None
        return sample

    def wake(self) -> None:
        """For other threads."""
        with contextlib.suppress(BlockingIOError):
            os.write(self._wakeup_writer, b"\0")

    def unless_abandoned(self, chunk: bytes) -> bytes:
        """Lets a long copy notice after each chunk that the attempt is no longer wanted."""
        self.wait(0)
        return chunk

    def wait_for_ending_signal(self) -> None:
        """Slurm sends SIGCONT to every process of an allocation that ends, and then SIGTERM.

        A job that got its SIGTERM before we got ours must not be reported, whatever its exit code.
        """
        self.wait(0)
        while time.monotonic() < self._signal_times.get(signal.SIGCONT, -10.0) + 2:
            self.wait(0.1)

    def wait(self, seconds: float, others: Sequence[Any] = ()) -> List[Any]:
        """Take in signals and instructions, and return those of the other sockets that are ready."""
        ready = readable([self._wakeup, self._pipe, *others], seconds)
        if self._wakeup in ready:
            os.read(self._wakeup, 4096)
        if self.is_allocation_ending:
            raise Abandoned
        if self._pipe in ready:
            try:
                for instruction in self._pipe.receive():
                    self.order, self._sample = instruction.order, instruction.sample or self._sample
            except EOFError:
                raise Abandoned from None
        return [item for item in ready if item in others]
