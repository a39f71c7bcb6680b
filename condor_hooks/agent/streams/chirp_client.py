"""Serves one of the job's chirp connections, from its first request that only the access point can answer."""

import contextlib
import io
import socket
from typing import Callable, List

from condor_hooks.agent.streams.access_point import AccessPoint
from condor_hooks.common.text import bytes_of, text_of
from condor_hooks.protocol import chirp
from condor_hooks.protocol.stream import read_exactly

_PIECE = 4 << 20
_UPLOAD_TIMEOUT = 60.0
_WHOLE_FILES = ("getfile", "putfile")


def needs_access_point(words: List[str]) -> bool:
    verbs = {*chirp.FILE_REQUESTS, *chirp.JOB_REQUESTS, *_WHOLE_FILES} - {"set_job_attr"}
    return bool(words) and words[0] in verbs


class ChirpClient:
    def __init__(
        self,
        connection: socket.socket,
        received: bytes,
        access_point: AccessPoint,
        answer_here: Callable[[List[str]], bytes],
        unsent: Callable[[str], List[str]],
    ) -> None:
        """`unsent` gives the request that sets an attribute, if the job's value may have yet to reach the queue."""
        self._connection, self._received = connection, io.BytesIO(received)
        self._access_point, self._answer_here, self._unsent = access_point, answer_here, unsent

    def serve(self) -> None:
        with self._connection, self._access_point.in_use(), contextlib.suppress(OSError):
            self._connection.settimeout(None)
            while True:
                words = chirp.split(text_of(self._read_line()))
                self._connection.sendall(self._answer(words) if needs_access_point(words) else self._answer_here(words))

    def _answer(self, words: List[str]) -> bytes:
        if words[0] == "getfile" and len(words) == 2:
            return self._get_file(words[1])
        if words[0] == "putfile" and chirp.data_size(["chown", *words[1:]]) is not None:
            with self._access_point.uploading():
                return self._put_file(words[1], words[2], max(int(words[3]), 0))
        size = chirp.data_size(words)
        if size is None:
            return chirp.INVALID
        if size > chirp.MAX_DATA:
            for offset in range(0, size, _PIECE):
                read_exactly(self._read, min(_PIECE, size - offset))
            return chirp.TOO_BIG
        if words[0] == "get_job_attr":
            setting = self._unsent(words[1])
            if setting:
                self._call(*setting)
        return self._call(*words, data=read_exactly(self._read, size))

    def _get_file(self, path: str) -> bytes:
        """Whole files pass in pieces, since the starter would hold each in the bridge's memory."""
        opened = self._call("open", path, "r", "0")
        if _status(opened) < 0:
            return opened
        descriptor = str(_status(opened))
        try:
            end = self._call("lseek", descriptor, "0", "2")
            if _status(end) < 0:
                return end
            self._connection.sendall(end)
            offset, size = 0, _status(end)
            while offset < size:
                piece = self._call("pread", descriptor, str(min(_PIECE, size - offset)), str(offset))
                if _status(piece) <= 0:
                    raise ConnectionError("the file ends early")
                self._connection.sendall(piece.partition(b"\n")[2])
                offset += _status(piece)
            return b""
        finally:
            self._call("close", descriptor)

    def _put_file(self, path: str, mode: str, size: int) -> bytes:
        opened = self._call("open", path, "wct", mode)
        if _status(opened) < 0:
            return opened
        descriptor, failure = str(_status(opened)), b""
        try:
            self._connection.settimeout(_UPLOAD_TIMEOUT)
            if size:  # An empty file has only one answer.
                self._connection.sendall(b"0\n")
            for offset in range(0, size, _PIECE):
                data = read_exactly(self._read, min(_PIECE, size - offset))
                while data and not failure:
                    answer = self._call("write", descriptor, str(len(data)), data=data)
                    failure = b"" if _status(answer) > 0 else answer
                    data = data[_status(answer) :]
        finally:
            self._connection.settimeout(None)
            closed = self._call("close", descriptor)
        return failure or (closed if _status(closed) < 0 else b"%d\n" % size)

    def _call(self, *words: str, data: bytes = b"") -> bytes:
        line = bytes_of(chirp.join([*words]))
        return self._access_point.call(chirp.REQUEST, line, data) if len(line) <= chirp.MAX_LINE else chirp.TOO_BIG

    def _read(self, size: int) -> bytes:
        return self._received.read(size) or self._connection.recv(size)

    def _read_line(self) -> bytes:
        line = bytearray()
        while not line.endswith(b"\n"):
            if len(line) > 4 * chirp.MAX_LINE:
                raise ConnectionError("the line is too long")
            line += read_exactly(self._read, 1)
        return bytes(line[:-1])


def _status(answer: bytes) -> int:
    with contextlib.suppress(ValueError):
        return int(answer[:20].partition(b"\n")[0])
    return -1
