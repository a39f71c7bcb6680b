"""A server that has a shell and Python: disk.py runs there, so a checksum costs no second crossing."""

from __future__ import annotations

import base64
import contextlib
import functools
import json
import re
import socket
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from condor_hooks.common import disk
from condor_hooks.common.disk import Ending, Entry, Fault, Piece
from condor_hooks.data.storage.base import Store
from condor_hooks.ssh import LinkDown
from condor_hooks.ssh.link import Link
from condor_hooks.ssh.login import Login

_MAX_BANNER_LINES = 10000
_MAX_LINE = 64 << 20


class NoShell(Exception):
    """The server answers, but does not run our program."""


class ShellStore:
    """No name reaches the shell: the command is always the same, and names travel as data."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._process, self._connection = link.open_command(["python3", "-IS", "-c", _program()])
        self._connection.settimeout(link.timeout)
        self._reader = self._connection.makefile("rb")
        with self._session():
            # An SFTP server that is forced on every command takes these bytes for a length, and gives up.
            with contextlib.suppress(ConnectionError):
                self._connection.sendall(b"hello\n")
            with contextlib.suppress(ConnectionError):
                for _, line in zip(range(_MAX_BANNER_LINES), iter(self._line, b"")):
                    if line.endswith(disk.GREETING):
                        return
        self.close()
        if not link.is_up:
            raise LinkDown("the link was lost")
        raise NoShell

    def survey(self, paths: Sequence[str]) -> list[list[Entry] | Fault]:
        return self._call("survey", paths)

    def read(self, pieces: Sequence[Piece]) -> Iterator[bytes]:
        with self._session():
            self._send("read", pieces)
            for _, _, length in pieces:
                yield from disk.exactly(self._reader.read, length)

    def write(self, pieces: Sequence[Piece], data: Iterator[bytes]) -> list[Fault | None]:
        with self._session():
            self._send("write", pieces)
            if isinstance(data, disk.Reading):
                data.send(self._connection)
            else:
                for chunk in data:
                    self._connection.sendall(chunk)
            return self._receive(len(pieces))

    def digests(self, pieces: Sequence[Piece], algorithm: str) -> list[str | Fault]:
        return self._call("digests", pieces, algorithm)

    def finish(self, endings: Sequence[Ending]) -> list[Fault | None]:
        return self._call("finish", endings, True)

    def remove(self, paths: Sequence[str]) -> list[Fault | None]:
        return self._call("remove", paths)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)
        self._connection.close()

    def _call(self, verb: str, items: Sequence[object], *more: object) -> list[Any]:
        with self._session():
            self._send(verb, items, *more)
            return self._receive(len(items))

    def _send(self, *request: object) -> None:
        self._connection.sendall(json.dumps(request).encode() + b"\n")

    def _receive(self, count: int) -> list[Any]:
        results = [Fault(*one["fault"]) if "fault" in one else one["value"] for one in json.loads(self._line())]
        if len(results) != count:
            raise ValueError(results)
        return results

    def _line(self) -> bytes:
        return self._reader.readline(_MAX_LINE)

    @contextlib.contextmanager
    def _session(self) -> Iterator[None]:
        try:
            yield
        except socket.timeout:
            self.close()
            self._link.give_up()
            raise LinkDown(f"nothing has moved for {self._link.timeout:g} s") from None
        except (OSError, ValueError, TypeError, KeyError):
            self.close()
            raise LinkDown("the link was lost") from None


@functools.cache
def _program() -> str:
    packed = base64.b64encode(zlib.compress(Path(disk.__file__).read_bytes())).decode()
    return f'import base64,zlib;exec(zlib.decompress(base64.b64decode("{packed}")))'


# A refused login is known by other means.
_PERMANENT = re.compile(
    "Host key verification failed|Name or service not known|cannot run ssh|No user exists|Bad (owner|configuration)"
    "|subsystem request failed|no SFTP server answered"
)


def permanent(login: Login, error: LinkDown) -> str:
    """The cause of a loss that trying again will not mend."""
    return login.refusal or (str(error) if _PERMANENT.search(str(error)) else "")


class Stores:
    """Opens sessions of the best kind that a server has. `shell` is whether to try for one before SFTP."""

    def __init__(self, shell: bool) -> None:
        self._shell, self._proven = shell, False

    def open(self, link: Link) -> Store:
        if self._shell:
            try:
                store = ShellStore(link)
                self._proven = True
                return store
            except NoShell:
                if self._proven:
                    raise LinkDown("the server refused a session, as it does beyond its MaxSessions") from None
                self._shell = False
        from condor_hooks.data.storage.sftp import SftpStore

        return SftpStore(link)
