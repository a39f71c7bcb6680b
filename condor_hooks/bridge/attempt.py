"""One attempt at a job, as the bridge daemon follows it."""

from __future__ import annotations

import base64
import binascii
import threading
from pathlib import Path

from condor_hooks.bridge import bell
from condor_hooks.bridge.records import AttemptRecord, usage_attributes
from condor_hooks.rendezvous.messages import Progress, Tail

_GAP = b"\n[condor-hooks: %d bytes are not shown while the job runs]\n"


class Attempt:
    def __init__(self, name: str, record: AttemptRecord, folder: Path, now: float) -> None:
        self.name, self.record, self.folder = name, record, folder
        self.began = now
        self.progress = record.final or Progress()
        self.finished = threading.Event()
        self._shown: dict[str, int] = {}
        if record.final:
            self.finished.set()

    def relay(self, progress: Progress, tail_bytes: int) -> None:
        """Pass on a node's news. Only a change in chirped attributes costs the hook a start of Python."""
        lines = bell.lines("ad", usage_attributes(progress.usage).encode())
        for stream, tail in (("out", progress.stdout), ("err", progress.stderr)):
            if tail is not None:
                lines += bell.lines(stream, self._unseen(stream, tail, tail_bytes))
        if progress.chirps != self.progress.chirps:
            lines.append(bell.WAKE)
        self.progress = progress._replace(stdout=None, stderr=None)
        bell.ring(self.folder, lines)

    def hook_is_there(self, lost: bool, queued: bool) -> bool:
        """Also reminds the hook of a result or a loss, in case it missed the first call.

        That is how the output of a finished job gets into the transfer queue again after a restart.
        """
        return bell.ring(self.folder, [bell.WAKE] if (not queued if self.finished.is_set() else lost) else [])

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
