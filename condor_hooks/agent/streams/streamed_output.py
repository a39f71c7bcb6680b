"""Copies what a job adds to its stdout and stderr to the access point, for stream_output and stream_error."""

import contextlib
import os
import threading
import time
from typing import Dict

from condor_hooks.agent.jobs.sandbox import Sandbox
from condor_hooks.agent.streams.access_point import AccessPoint
from condor_hooks.protocol import chirp
from condor_hooks.protocol.messages import Job

_INTERVAL, _AFTER_FAILURE = 4.0, 60.0
_PIECE = 1 << 20
_LARGEST = 2**31 - 1 - _PIECE  # Chirp's offsets have 32 bits. The rest arrives when the job ends.


class StreamedOutput:
    def __init__(self, job: Job, sandbox: Sandbox, access_point: AccessPoint) -> None:
        self._sandbox, self._access_point = sandbox, access_point
        names = {chirp.STDOUT: job.stdout, chirp.STDERR: job.stderr}
        self._names = {kind: name for kind, name in names.items() if name in (job.hint_streamed or ())}
        if job.stdout == job.stderr:
            self._names.pop(chirp.STDERR, None)
        self._sent: Dict[int, int] = dict.fromkeys(self._names, 0)
        self._is_sending, self._next_look, self._failed_until = False, 0.0, 0.0

    def send_news(self, at_once: bool = False) -> bool:
        """Returns whether some is under way."""
        now = time.monotonic()
        if not self._is_sending and now >= self._failed_until and (at_once or now >= self._next_look):
            self._next_look = now + _INTERVAL
            if any(self._sent[kind] < min(self._sandbox.size(self._names[kind]), _LARGEST) for kind in self._names):
                self._is_sending = True
                threading.Thread(target=self._send, daemon=True).start()
        return self._is_sending

    def _send(self) -> None:
        try:
            for kind, name in self._names.items():
                end = min(self._sandbox.size(name), _LARGEST)
                while self._sent[kind] < end:
                    data = self._read(name, self._sent[kind])
                    if not data or self._access_point.call(kind, b"%d" % self._sent[kind], data) != b"%d\n" % len(data):
                        self._failed_until = time.monotonic() + _AFTER_FAILURE
                        return
                    self._sent[kind] += len(data)
        finally:
            self._is_sending = False
            self._access_point.wake()

    def _read(self, name: str, offset: int) -> bytes:
        # The job may have put a link or a pipe in its place.
        pinned = self._sandbox.view.pinned(self._sandbox.path(name))
        with contextlib.suppress(OSError), pinned as file, open(os.open(file, os.O_NONBLOCK), "rb") as source:
            return os.pread(source.fileno(), _PIECE, offset)
        return b""
