"""The packets of SFTP version 3 (draft-ietf-secsh-filexfer-02), over `ssh -s sftp`.

A request does not wait for its answer, so a batch of files costs the round trips of one.
"""

from __future__ import annotations

import contextlib
import errno
import io
import itertools
import re
import struct
from typing import Any

from condor_hooks.common.disk import SECOND, Status
from condor_hooks.common.text import text_of
from condor_hooks.ssh import LinkDown
from condor_hooks.ssh.channel import Channel
from condor_hooks.ssh.link import Link
from condor_hooks.ssh.sessions import SFTP_GREETING

OPEN, CLOSE, READ, WRITE, LSTAT, SETSTAT = 3, 4, 5, 6, 7, 9
OPENDIR, READDIR, REMOVE, MKDIR, STAT, RENAME, READLINK, EXTENDED = 11, 12, 13, 14, 17, 18, 19, 200
FOR_READING, FOR_WRITING, TRUNCATE = 0x01, 0x02 | 0x08, 0x10  # flags of OPEN; writing creates the file
PERMISSIONS = 0x04  # the flag of attributes that consist of a mode
STANDARD_BLOCK, _OPENSSH_BLOCK = 32 << 10, 255 << 10
_STATUS, _HANDLE, _DATA, _NAME, _ATTRS = range(101, 106)
_OK, _END_OF_FILE = 0, 1
_ERRNO = {2: errno.ENOENT, 3: errno.EACCES}
_MAX_PACKET = 16 << 20
_VERSION_PACKET = re.compile(rb"\x00\x00(..)\x02\x00\x00\x00\x03", re.DOTALL)


class Offset(int):
    """A field of 64 bits. Any other number has 32."""


class Reply:
    """The answer to one request, once it has arrived."""

    arrived = False
    value: Any = None


class SftpClient:
    """One session, for one thread at a time. Once it has raised LinkDown, it stays closed."""

    def __init__(self, link: Link) -> None:
        self.channel = Channel(link, 2 * link.timeout, "-s", command="sftp", greeting=SFTP_GREETING)
        self._numbers = itertools.count()
        self._unanswered: dict[int, Reply] = {}
        with self.channel.exchange():
            self.extensions = self._read_extensions()
        self.block = _OPENSSH_BLOCK if b"@openssh.com" in self.extensions else STANDARD_BLOCK

    def ask(self, kind: int, *fields: bytes | int) -> Reply:
        """Send a request. Its answer may be ignored."""
        number, parts = next(self._numbers) & 0xFFFFFFFF, []
        for field in fields:
            if isinstance(field, int):
                parts.append(field.to_bytes(8 if isinstance(field, Offset) else 4, "big"))
            else:
                parts += (len(field).to_bytes(4, "big"), field)
        with self.channel.exchange():
            self.channel.socket.sendall(b"".join([struct.pack(">IBI", 5 + sum(map(len, parts)), kind, number), *parts]))
        reply = self._unanswered[number] = Reply()
        return reply

    def wait(self, reply: Reply) -> None:
        with self.channel.exchange():
            while not reply.arrived:
                length, kind, number = struct.unpack(">IBI", self.channel.reader.read(9))
                if not 5 <= length <= _MAX_PACKET:
                    raise ValueError(length)
                answered = self._unanswered.pop(number)
                answered.value, answered.arrived = _parse(kind, io.BytesIO(self._read(length - 5))), True

    def result(self, reply: Reply) -> Any:
        """Bytes, a Status, or names with their Status. None is a bare success, or the end of a file or folder."""
        self.wait(reply)
        if isinstance(reply.value, OSError):
            raise reply.value
        return reply.value

    def _read(self, length: int) -> bytes:
        data = self.channel.reader.read(length)
        if len(data) < length:
            raise ConnectionError
        return data

    def _read_extensions(self) -> bytes:
        """The rest of the server's first packet. The account's shell may print anything before that packet."""
        seen = bytearray()
        with contextlib.suppress(ConnectionError):
            while len(seen) < 1 << 20:
                seen += self._read(1)
                if found := _VERSION_PACKET.fullmatch(seen[-9:]):
                    return self._read(max(0, int.from_bytes(found[1], "big") - 5))
            self.channel.close()
            raise LinkDown("the account's shell prints without end at login")
        self.channel.close()
        raise LinkDown(f"no SFTP server answered, only {bytes(seen[-200:])!r}" if seen else "the link was lost")


def _parse(kind: int, body: io.BytesIO) -> object:
    if kind == _STATUS:
        code = _number(body)
        if code in (_OK, _END_OF_FILE):
            return None
        text = f"SFTP status {code}"
        with contextlib.suppress(struct.error):  # Some servers leave the text out.
            text = _string(body).decode(errors="replace")
        return OSError(_ERRNO[code], text) if code in _ERRNO else OSError(text)
    if kind in (_HANDLE, _DATA):
        return _string(body)
    if kind == _NAME:
        entries = [(_string(body), _string(body), _status(body)) for _ in range(_number(body))]
        return [(text_of(name), status) for name, _, status in entries]
    return _status(body) if kind == _ATTRS else body.read()


def _status(body: io.BytesIO) -> Status:
    """Each flag says that some fields are present."""
    flags = _number(body)
    size, _owners, mode, times = (
        _number(body, form) if flags & flag else 0 for flag, form in ((1, ">Q"), (2, ">Q"), (4, ">I"), (8, ">Q"))
    )
    for _ in range(2 * _number(body) if flags & 0x80000000 else 0):  # extensions
        _string(body)
    return Status(mode, size, (times & 0xFFFFFFFF) * SECOND)  # the time of access comes first


def _number(body: io.BytesIO, form: str = ">I") -> int:
    return int(struct.unpack(form, body.read(struct.calcsize(form)))[0])


def _string(body: io.BytesIO) -> bytes:
    return body.read(_number(body))
