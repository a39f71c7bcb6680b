"""A hook's calls to the bridge daemon. Each is repeated until the daemon answers, as after a restart."""

from __future__ import annotations

import io
import socket
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from condor_hooks.common import codec
from condor_hooks.common.errors import Damaged
from condor_hooks.hook.calls import Reply, Request
from condor_hooks.protocol.archive import Archive

_PAUSE = 0.3


class Requeue(Exception):
    """The job must run again, for a reason that is not its own."""


class Client:
    """`check` is called during every wait, and ends it by raising."""

    def __init__(self, path: str, attempt: str, check: Callable[[], None]) -> None:
        self._path, self._attempt, self.check = path, attempt, check

    def call(self, verb: str, body: Callable[[], Iterable[bytes]] = tuple, **fields: Any) -> Reply:
        """`body` gives the bytes that follow the request, anew for each try."""
        while True:
            try:
                with self.open(verb, body(), **fields) as answer:
                    return _reply(answer.readline())
            except _DaemonAway:
                self.pause()

    def open(self, verb: str, body: Iterable[bytes] = (), **fields: Any) -> io.BufferedReader:
        """Send a request, and return the stream that has the answer."""
        stream = _Stream(self.check)
        try:
            stream.connect(self._path)
            if stream.send(codec.dumps(Request(verb, self._attempt, **fields)) + b"\n"):
                all(map(stream.send, body))
        except BaseException:
            stream.close()
            raise
        return io.BufferedReader(stream)

    def pause(self) -> None:
        self.check()
        time.sleep(_PAUSE)

    def send(self, archive: Archive, serial: int, patience: float) -> None:
        """Put an archive on the shared filesystem, and tell the node of it."""
        self._put("put", archive, patience, serial)
        self.call("announce", serial=serial, blob=archive.blob)

    def share(self, archive: Archive, digest: str, patience: float) -> str | None:
        """Put an archive into the site's cache unless it is there, and return its path. None means no room."""
        reply = self.call("share", text=digest, size=archive.size)
        if reply.cached is not None and not reply.offset:
            self._put("put shared", archive, patience)
        return reply.cached

    def _put(self, verb: str, archive: Archive, patience: float, serial: int = 0) -> None:
        offset, deadline = 0, time.monotonic() + patience
        while True:
            reply = self.call(verb, partial(archive.chunks, offset), serial=serial, offset=offset, size=archive.size)
            if not reply.trouble:
                return
            if reply.offset > offset:
                offset, deadline = reply.offset, time.monotonic() + patience
            if time.monotonic() > deadline:
                raise Requeue(f"Cannot write to the shared filesystem: {reply.trouble}")
            self.pause()


class Download:
    """The output archive, or with a serial a checkpoint, as one stream, however often it must be resumed."""

    def __init__(self, client: Client, serial: int = 0) -> None:
        self._client, self._serial = client, serial
        self._answer: io.BufferedReader | None = None
        self._offset = self._frame = 0

    def read(self, size: int) -> bytes:
        while True:
            try:
                return self._read(size)
            except _DaemonAway:
                self.close()
                self._client.pause()

    def close(self) -> None:
        if self._answer is not None:
            self._answer.close()
        self._answer, self._frame = None, 0

    def _read(self, size: int) -> bytes:
        if self._answer is None:
            self._answer = self._client.open("get", serial=self._serial, offset=self._offset)
        if not self._frame:
            line = self._answer.readline()
            if not line.endswith(b"\n") or not line[:-1].isdigit():
                reply = _reply(line)
                if reply.link_down:
                    raise _DaemonAway
                raise Damaged(reply.trouble or "the archive ends early")
            self._frame = int(line)
        data = self._answer.read(min(size, self._frame))
        if not data:
            raise _DaemonAway
        self._offset += len(data)
        self._frame -= len(data)
        return data


class _DaemonAway(Exception):
    """The daemon, or its link, did not see the call through."""


class _Stream(io.RawIOBase):
    def __init__(self, check: Callable[[], None]) -> None:
        self._check = check
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2 << 20)
        self._socket.settimeout(_PAUSE)

    def connect(self, path: str) -> None:
        if self._socket.connect_ex(path):
            raise _DaemonAway

    def send(self, data: bytes) -> bool:
        """Returns False if the daemon has hung up, perhaps with an answer that says why."""
        rest = memoryview(data)
        while rest and (sent := self._transfer(self._socket.send, rest)):
            rest = rest[sent:]
        return not rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._transfer(self._socket.recv_into, buffer)

    def close(self) -> None:
        self._socket.close()
        super().close()

    def _transfer(self, move: Callable[[Any], int], buffer: Any) -> int:
        """The number of bytes moved, which is 0 once the daemon has hung up."""
        while True:
            self._check()
            try:
                return move(buffer)
            except socket.timeout:
                continue
            except ConnectionError:
                return 0


def _reply(line: bytes) -> Reply:
    if not line.endswith(b"\n"):
        raise _DaemonAway
    reply = codec.loads(Reply, line)
    if reply.lost:
        raise Requeue(reply.lost)
    return reply
