"""SFTP with many requests in flight, so that a batch of files costs the round trips of one."""

from __future__ import annotations

import collections
import contextlib
import errno
import posixpath
import re
import socket
import stat
import subprocess
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any

import paramiko
from paramiko import sftp as wire

from condor_hooks.common.files import PARTIAL
from condor_hooks.ssh import LinkDown
from condor_hooks.ssh.link import Link

_VERSION_REPLY = re.compile(rb"\x00\x00..\x02\x00\x00\x00\x03", re.DOTALL)
_OPENSSH_BLOCK = 255 << 10
_STANDARD_BLOCK = 32 << 10
_BATCH = 200  # files open at once
_WRITE = wire.SFTP_FLAG_WRITE | wire.SFTP_FLAG_CREATE


class _Channel:
    """The part of a paramiko channel that its SFTP client uses, over `ssh -s sftp`."""

    def __init__(self, process: subprocess.Popen[bytes], connection: socket.socket, timeout: float) -> None:
        self._process, self._connection = process, connection
        self._greeting: bytes | None = None
        self.is_openssh = False
        connection.settimeout(timeout)
        self._reader = connection.makefile("rb")

    def get_name(self) -> str:
        return "sftp"

    def send(self, data: bytes) -> int:
        self._connection.sendall(data)
        return len(data)

    def recv(self, size: int) -> bytes:
        if self._greeting is None:
            self._greeting = self._skip_banner()
        if self._greeting:
            data, self._greeting = self._greeting[:size], self._greeting[size:]
            return data
        return self._reader.read(min(size, 1 << 20))

    def close(self) -> None:
        self._reader.close()
        self._connection.close()
        self._process.kill()
        self._process.wait()

    def _skip_banner(self) -> bytes:
        """The server's first packet, without what the account's shell printed before it."""
        seen = b""
        while len(seen) < 1 << 20:
            data = self._reader.read1(65536)
            if not data:
                raise EOFError(f"no SFTP server answered, only {seen[-200:]!r}" if seen else "")
            seen += data
            found = _VERSION_REPLY.search(seen)
            if found:
                self.is_openssh = b"@openssh.com" in seen[found.start() :]
                return seen[found.start() :]
        raise EOFError("the account's shell prints without end at login")


class _Reply:
    """Where paramiko delivers the answer to one request."""

    kind = 0
    message: Any = None

    def _async_response(self, kind: int, message: paramiko.Message, _number: int) -> None:
        self.kind, self.message = kind, message


class Sftp:
    """A remote folder, for one thread at a time.

    A failure of the link raises LinkDown, and the next call reconnects. A failure of one file is an OSError.
    """

    window = 8 << 20  # bytes in flight

    def __init__(self, link: Link, root: str) -> None:
        self._link, self._root = link, root
        self._client: Any = None
        self._block = _STANDARD_BLOCK
        self.operations = 0

    def list(self, folder: str, limit: int) -> dict[str, int]:
        handle = self._handle(self._ask(wire.CMD_OPENDIR, self._path(folder)))
        entries: dict[str, int] = {}
        # The second request usually meets the end, and so saves a round trip.
        asked = collections.deque(self._ask(wire.CMD_READDIR, handle) for _ in range(2))
        try:
            while len(entries) < limit:
                message = self._answer(asked.popleft())
                if message is None:
                    break
                if len(asked) < 2 and entries:
                    asked.extend(self._ask(wire.CMD_READDIR, handle) for _ in range(4))
                for _ in range(message.get_int()):
                    name, _ = message.get_binary().decode("utf-8", "surrogateescape"), message.get_binary()
                    status = status_of(message)
                    entries[name] = status.st_size if stat.S_ISREG(status.st_mode or 0) else -1
        finally:
            self._let_go(handle)
        return {name: size for name, size in entries.items() if name not in (".", "..")}

    def remove(self, names: Sequence[str]) -> None:
        for batch in _batches(names):
            for reply in [self._ask(wire.CMD_REMOVE, self._path(name)) for name in batch]:
                self._wait(reply)

    def upload(self, name: str, offset: int, chunks: Iterable[bytes], confirmed: Callable[[int], None]) -> None:
        handle = self._handle(self._open(name, _WRITE))
        flying: collections.deque[tuple[_Reply, int]] = collections.deque()

        def confirm(leaving: int) -> None:
            while len(flying) > leaving:
                reply, end = flying.popleft()
                self._answer(reply)
                confirmed(end)

        try:
            for chunk in chunks:
                flying.extend(self._send_blocks(handle, offset, chunk))
                offset += len(chunk)
                confirm(self.window // self._block)
        finally:
            self._let_go(handle)
        confirm(0)

    def download(self, name: str, offset: int, size: int, deliver: Callable[[bytes], None]) -> None:
        # Opening a pipe would hang the server.
        if not stat.S_ISREG(status_of(self._answer(self._ask(wire.CMD_LSTAT, self._path(name)))).st_mode or 0):
            raise OSError(errno.EINVAL, "not a plain file")
        with contextlib.closing(self.stream(name, offset, size)) as blocks:
            for data in blocks:
                deliver(data)

    def stream(self, name: str, offset: int, size: int) -> Generator[bytes, None, None]:
        handle = self._handle(self._open(name, wire.SFTP_FLAG_READ))
        end, asked_to = offset + size, offset
        flying: collections.deque[tuple[_Reply, int]] = collections.deque()
        try:
            while offset < end:
                while asked_to < end and asked_to - offset < self.window:
                    length = min(self._block, end - asked_to)
                    flying.append((self._ask(wire.CMD_READ, handle, wire.int64(asked_to), length), length))
                    asked_to += length
                reply, length = flying.popleft()
                data = self._data(reply)[:length]
                if not data:
                    raise OSError(errno.ENODATA, "the file ends early")
                yield data
                offset += len(data)
                if len(data) < length:  # an older server sends at most 64 KiB at once
                    self._block, asked_to = max(len(data), _STANDARD_BLOCK), offset
                    flying.clear()
        finally:
            self._let_go(handle)

    def close(self) -> None:
        if self._client is not None:
            self._client.sock.close()
            self._client = None

    def _path(self, name: str) -> bytes:
        return posixpath.join(self._root, name).encode("utf-8", "surrogateescape")

    def _open(self, name: str, flags: int) -> _Reply:
        private = paramiko.SFTPAttributes()
        private.st_mode = 0o600
        return self._ask(wire.CMD_OPEN, self._path(name), flags, private)

    def _open_all(self, names: Sequence[str], flags: int, failures: dict[str, OSError]) -> dict[str, bytes]:
        handles = {}
        for name, reply in [(name, self._open(name, flags)) for name in names]:
            try:
                handles[name] = self._handle(reply)
            except OSError as error:
                failures[name] = error
        return handles

    def _let_go(self, handle: bytes) -> None:
        """Close a handle without waiting for the answer, unless it went with its session."""
        if self._client is not None:
            self._ask(wire.CMD_CLOSE, handle)

    def _send_blocks(self, handle: bytes, offset: int, data: bytes) -> Iterator[tuple[_Reply, int]]:
        for start in range(0, len(data), self._block):
            block = data[start : start + self._block]
            yield (self._ask(wire.CMD_WRITE, handle, wire.int64(offset + start), block), offset + start + len(block))

    def _handle(self, reply: _Reply) -> bytes:
        return bytes(self._answer(reply).get_binary())

    def _data(self, reply: _Reply) -> bytes:
        message = self._answer(reply)
        return b"" if message is None else bytes(message.get_binary())

    def _answer(self, reply: _Reply) -> Any:
        """The reply's content, or None at the end of a file or folder."""
        self._wait(reply)
        if reply.kind == wire.CMD_STATUS:
            try:
                self._client._convert_status(reply.message)
            except EOFError:
                return None
        return reply.message

    # paramiko's public calls wait for each answer. These two are how it pipelines inside.
    def _ask(self, kind: int, *arguments: object) -> _Reply:
        reply = _Reply()
        self.operations += 1
        with self._session():
            # It holds replies weakly, and drops the answer to one that nobody keeps.
            self._client._async_request(reply, kind, *arguments)
        return reply

    def _wait(self, reply: _Reply) -> None:
        with self._session():
            while not reply.kind:
                self._client._read_response()

    @contextlib.contextmanager
    def _session(self) -> Iterator[None]:
        channel = None
        try:
            if self._client is None:
                channel = _Channel(*self._link.open_sftp(), timeout=2 * self._link.timeout)
                self._client = paramiko.SFTPClient(channel)  # type: ignore[arg-type]
                self._block = _OPENSSH_BLOCK if channel.is_openssh else _STANDARD_BLOCK
            yield
        except (OSError, EOFError, paramiko.SSHException, paramiko.SFTPError) as error:
            if channel is not None:
                channel.close()
            self.close()
            if isinstance(error, socket.timeout):
                self._link.give_up()
            raise LinkDown(f"SFTP failed: {str(error.__context__ or error) or 'the link was lost'}") from None


class SftpDirectory(Sftp):
    """The same, with the calls for many small files that the rendezvous needs."""

    def read(self, sizes: Mapping[str, int]) -> dict[str, bytes]:
        contents = {}
        for batch in _batches([*sizes]):
            asked = {}
            for name, handle in self._open_all(batch, wire.SFTP_FLAG_READ, {}).items():
                offsets = range(0, sizes[name], _STANDARD_BLOCK)
                asked[name] = [self._ask(wire.CMD_READ, handle, wire.int64(at), _STANDARD_BLOCK) for at in offsets]
                self._let_go(handle)
                if len(offsets) > 4:  # keep the requests in flight few enough for the socket's buffer
                    self._wait(asked[name][-1])
            for name, replies in asked.items():
                with contextlib.suppress(OSError):
                    contents[name] = b"".join(map(self._data, replies))
        return contents

    def write(self, files: Mapping[str, bytes]) -> dict[str, OSError]:
        failures: dict[str, OSError] = {}
        for batch in _batches([*files]):
            opened: dict[str, OSError] = {}
            handles = self._open_all([name + PARTIAL for name in batch], _WRITE | wire.SFTP_FLAG_TRUNC, opened)
            failures.update((name[: -len(PARTIAL)], error) for name, error in opened.items())
            asked = {}
            for name in (name for name in batch if name not in failures):
                handle = handles[name + PARTIAL]
                asked[name] = [reply for reply, _ in self._send_blocks(handle, 0, files[name])]
                asked[name].append(self._ask(wire.CMD_CLOSE, handle))
                # Renaming before the writes are confirmed saves a round trip. The reader has the checksum.
                asked[name].append(self._ask(wire.CMD_RENAME, self._path(name + PARTIAL), self._path(name)))
            for name, replies in asked.items():
                try:
                    for reply in replies:
                        self._answer(reply)
                except OSError as error:
                    failures[name] = error
        self.remove([name + ending for name in failures for ending in ("", PARTIAL)])
        return failures


def status_of(message: paramiko.Message) -> Any:
    return paramiko.SFTPAttributes._from_msg(message)  # type: ignore[attr-defined]


def _batches(names: Sequence[str]) -> Iterator[Sequence[str]]:
    return (names[start : start + _BATCH] for start in range(0, len(names), _BATCH))
