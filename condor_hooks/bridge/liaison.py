"""Between a site's attempts and its transfer queue: what they ask of it, and how its verdicts get back."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager

from condor_hooks.bridge.attempt import Attempt, Lost
from condor_hooks.data.transfer_queue import TransferQueue
from condor_hooks.hook import hook_fifo
from condor_hooks.protocol.messages import TransferRequest, TransferResult


class Liaison:
    def __init__(
        self, backlog: TransferQueue, attempts: Mapping[str, Attempt], lock: AbstractContextManager[object]
    ) -> None:
        """`lock` guards the attempts, and so keeps a transfer from outliving the one that wants it."""
        self._backlog, self._attempts, self._lock = backlog, attempts, lock

    def deliver(self, name: str, stages: Mapping[str, TransferRequest]) -> dict[str, TransferResult]:
        """Queue a finished job's output."""
        with self._lock:
            if name not in self._attempts:
                raise Lost("The attempt has ended")
            return self._backlog.want(name, stages)

    def follow(self, attempt: Attempt) -> None:
        """Queue what the running job waits for. A verdict stays in the orders until the node has taken it."""
        with self._lock:
            order, stages = attempt.record.order, attempt.progress.stages or {}
            if order is None:
                return
            verdicts = {number: verdict for number, verdict in (order.verdicts or {}).items() if number in stages}
            verdicts |= self._backlog.want(attempt.name, {one: stages[one] for one in stages if one not in verdicts})
            if verdicts != (order.verdicts or {}):
                attempt.instruct(order._replace(verdicts=verdicts or None))

    def judged(self, owner: str) -> None:
        """The queue has a verdict for an attempt, or for a plugin, which asks by itself."""
        with self._lock:
            attempt = self._attempts.get(owner)
            if attempt is not None and attempt.record.final is None:
                self.follow(attempt)
            elif attempt is not None and not self._backlog.waits(owner):
                hook_fifo.send(attempt.folder, [hook_fifo.WAKE])
