"""scp://, for a server that has a shell and Python. Any other server gets SFTP.

common/disk.py runs on the server, so a batch costs one round trip, and a checksum needs no second transfer.
"""

from __future__ import annotations

import base64
import contextlib
import json
import shlex
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from condor_hooks.common import disk
from condor_hooks.common.disk import Piece, Problem
from condor_hooks.data.storage.base import Storage
from condor_hooks.data.storage.local import LocalPieces
from condor_hooks.data.storage.sftp import SftpEndpoint, SftpStorage
from condor_hooks.ssh import LinkDown
from condor_hooks.ssh.channel import Channel
from condor_hooks.ssh.link import Link

_MAX_BANNER_LINES = 10000
_MAX_LINE = 64 << 20
# The source is read at import, since an upgrade replaces the file while the old daemon still runs.
_PACKED = base64.b64encode(zlib.compress(Path(disk.__file__).read_bytes())).decode()
_COMMAND = shlex.join(
    ["python3", "-IS", "-c", f'import base64,zlib;exec(zlib.decompress(base64.b64decode("{_PACKED}")))']
)


class _NoProgram(Exception):
    """The server answers, but does not run the program."""


class ScpEndpoint(SftpEndpoint):
    _runs_program: bool | None = None  # unknown until the first session

    def open(self, number: int) -> Storage:
        if self._runs_program is not False:
            try:
                storage = ScpStorage(self._link(number))
                self._runs_program = True
                return storage
            except _NoProgram:
                if self._runs_program:
                    raise LinkDown("the server has not started python3 this time") from None
                self._runs_program = False
        return super().open(number)

    def disconnect(self) -> None:
        super().disconnect()
        self._runs_program = None


class ScpStorage(SftpStorage):
    """Batches go to the program. No name reaches the shell: the command is always the same, and names are data."""

    def __init__(self, link: Link) -> None:
        super().__init__(link)
        # An SFTP server that is forced on every command takes the greeting for a length, and gives up.
        self._channel = Channel(link, link.timeout, command=_COMMAND, greeting=b"hello\n")
        with self._channel.exchange(), contextlib.suppress(ConnectionError):
            for _, line in zip(range(_MAX_BANNER_LINES), iter(self._line, b"")):
                if line.endswith(disk.GREETING):
                    return
        self.close()
        raise _NoProgram if link.is_up else LinkDown("the link was lost")

    @property
    def is_lost(self) -> bool:
        return self._channel.is_lost

    def close(self) -> None:
        self._channel.close()
        super().close()

    def each(self, method: Callable[..., Any], items: Iterable[Sequence[Any]]) -> Sequence[Any]:
        items = [*items]
        with self._channel.exchange():
            self._send(method.__name__, items)
            return self._receive(len(items))

    def read_pieces(self, pieces: Sequence[Piece]) -> Iterator[bytes]:
        with self._channel.exchange():
            self._send("read", pieces)
            for _, _, length in pieces:
                yield from disk.exactly(self._channel.reader.read, length)

    def write_pieces(self, pieces: Sequence[Piece], data: Iterator[bytes]) -> Sequence[Problem | None]:
        with self._channel.exchange():
            self._send("write", pieces)
            if isinstance(data, LocalPieces):
                data.send(self._channel.socket)
            else:
                for chunk in data:
                    self._channel.socket.sendall(chunk)
            return self._receive(len(pieces))

    def remove_abandoned_after(self, seconds: float) -> None:
        with self._channel.exchange():
            self._send("expire", [seconds])

    remove = Storage.remove  # one batch for the program, and not SFTP's requests

    def _send(self, verb: str, items: Sequence[object]) -> None:
        self._channel.socket.sendall(json.dumps([verb, items]).encode() + b"\n")

    def _receive(self, count: int) -> Sequence[Any]:
        answers = json.loads(self._line())
        if len(answers) != count:
            raise ValueError(answers)
        return [Problem(*answer["problem"]) if "problem" in answer else answer["value"] for answer in answers]

    def _line(self) -> bytes:
        return self._channel.reader.readline(_MAX_LINE)
