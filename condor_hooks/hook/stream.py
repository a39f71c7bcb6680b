"""The bridge's end of a stream. It lives in a process with the job's uid, and so outlasts the daemon."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
import time

from condor_hooks.common import codec
from condor_hooks.hook.calls import Reply, Request
from condor_hooks.protocol.stream import Stream, receive_packets, send_packet

_PAUSE = 0.3


def open_stream(socket_path: str, attempt: str, kind: str) -> Stream:
    """It is aborted when its job has ended, and is closed when this process ends."""
    return _Carrier(socket_path, attempt, kind).stream


class _Carrier:
    def __init__(self, socket_path: str, attempt: str, kind: str) -> None:
        self.stream, self._path = Stream(), socket_path
        self._request = Request("stream", attempt, text=f"{kind} {os.urandom(12).hex()}")
        self._daemon: socket.socket | None = None
        self._sending = threading.Lock()
        for work in (self._receive, self._send):
            threading.Thread(target=work, daemon=True).start()

    def _receive(self) -> None:
        while not self.stream.problem:
            with socket.socket(socket.AF_UNIX) as daemon, contextlib.suppress(OSError):
                daemon.connect(self._path)
                daemon.sendall(codec.dumps(self._request) + b"\n")
                with daemon.makefile("rb", buffering=0) as answer:
                    line = answer.readline()
                reply = codec.loads(Reply, line) if line.endswith(b"\n") else Reply(trouble="no answer")
                if reply.lost:
                    self.stream.abort(reply.lost)
                elif not reply.trouble:
                    self._request, self._daemon = self._request._replace(serial=1), daemon
                    self.stream.repeat()
                    for packet in receive_packets(daemon):
                        self.stream.accept(packet)
                    with self._sending:
                        self._daemon = None
            time.sleep(_PAUSE)

    def _send(self) -> None:
        for packet in self.stream.packets():
            with self._sending, contextlib.suppress(OSError):
                if self._daemon is not None:
                    send_packet(self._daemon, packet)
