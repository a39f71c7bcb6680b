"""One attempt at a job, as the bridge daemon follows it."""

from __future__ import annotations

import base64
import binascii
import threading
from collections.abc import MutableMapping
from pathlib import Path

from condor_hooks.bridge.outbox import Outbox
from condor_hooks.bridge.records import AttemptRecord
from condor_hooks.common.errors import Error
from condor_hooks.common.text import printable
from condor_hooks.hook import hook_fifo
from condor_hooks.hook.calls import RETURNING, RUNNING, SENDING, STAGING_OUT, usage_attributes
from condor_hooks.protocol.layout import NodeId
from condor_hooks.protocol.messages import Order, Outcome, Progress, Tail

_GAP = b"\n[condor-hooks: %d bytes are not shown while the job runs]\n"


class Lost(Error):
    """The attempt cannot go on here."""


class Attempt:
    def __init__(
        self, name: str, records: MutableMapping[str, AttemptRecord], outbox: Outbox, folder: Path, now: float
    ) -> None:
        self._records, self._outbox = records, outbox
        self.name, self.record, self.folder = name, records[name], folder
        self.began = now
        self.progress = self.record.final or Progress()
        self.finished = threading.Event()
        self._shown: dict[str, int] = {}
        if self.record.final:
            self.finished.set()

    def phase(self, queued: bool) -> str:
        if self.record.final is None:
            return SENDING if self.record.order is None else RUNNING
        return STAGING_OUT if queued else RETURNING

    def instruct(self, order: Order) -> None:
        self.record = self._records[self.name] = self.record._replace(order=order)
        self._outbox.renew(self.record.node)

    def conclude(self, progress: Progress, outcome: Outcome) -> None:
        outcome = outcome._replace(reason=printable(outcome.reason))
        self.progress = progress._replace(stdout=None, stderr=None, outcome=outcome, stages=None, steps=None)
        self.record = self._records[self.name] = self.record._replace(final=self.progress)
        self.finished.set()
        hook_fifo.send(self.folder, [hook_fifo.WAKE])

    def drop(self, node: NodeId) -> None:
        """Have the node kill the job, and its files removed."""
        order = self.record.order
        del self._records[self.name]
        serials = range(1, 1 + min(order.credentials_serial if order else 0, 10000))
        self._outbox.discard([node.input(self.name), node.output(self.name)])
        self._outbox.discard(node.credentials(self.name, serial) for serial in serials)
        if order is not None:
            self._outbox.renew(self.record.node)
        self._outbox.changed.set()

    def relay(self, progress: Progress, tail_bytes: int) -> None:
        """Pass on a node's news. Only a change in chirped attributes costs the hook a start of Python."""
        lines = hook_fifo.lines("ad", usage_attributes(progress.usage).encode())
        for stream, tail in (("out", progress.stdout), ("err", progress.stderr)):
            if tail is not None:
                lines += hook_fifo.lines(stream, self._unseen(stream, tail, tail_bytes))
        if progress.chirps != self.progress.chirps:
            lines.append(hook_fifo.WAKE)
        self.progress = progress._replace(stdout=None, stderr=None, steps=None)
        hook_fifo.send(self.folder, lines)

    def hook_is_there(self, lost: bool, queued: bool) -> bool:
        """Also reminds the hook of a result or a loss, in case it missed the first call.

        That is how the output of a finished job gets into the transfer queue again after a restart.
        """
        return hook_fifo.send(self.folder, [hook_fifo.WAKE] if (not queued if self.finished.is_set() else lost) else [])

    def _unseen(self, stream: str, tail: Tail, limit: int) -> bytes:
        try:
            data = base64.b64decode(tail.data)
        except (binascii.Error, ValueError):
            return b""
        data = data[max(0, len(data) - limit) :]
        new = tail.size - self._shown.get(stream, 0)
        self._shown[stream] = tail.size
        if new <= 0:
            return b""
        return data[-new:] if new <= len(data) else _GAP % (new - len(data)) + data
