"""root:// and roots://, through XRootD's own library in the process of xrootd_client.py."""

from __future__ import annotations

import contextlib
import errno
import importlib.util
import json
import re
import socket
import stat
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from condor_hooks.common import disk
from condor_hooks.common.daemon import PACKAGE
from condor_hooks.common.disk import SECOND, Status
from condor_hooks.data.credentials import Credential
from condor_hooks.data.grid.base import GridStorage, Reach
from condor_hooks.data.storage.urls import Url
from condor_hooks.ssh import LinkDown

_MAX_LINE = 64 << 20
_BUFFER = 4 << 20
_START = "import sys; sys.path += sys.argv[1:]; from condor_hooks.data.grid.xrootd_client import main; main()"


class XrootdStorage(GridStorage):
    def __init__(self, server: Url, credential: Credential, reach: Reach) -> None:
        if importlib.util.find_spec("XRootD") is None:
            raise OSError(errno.ENOTSUP, "the bridge lacks XRootD's Python library: install python3-xrootd there")
        self._host, self._reach = server.host, reach
        self._socket, theirs = socket.socketpair()
        with theirs:
            for end in (self._socket, theirs):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER)
            argv = [sys.executable, "-IS", "-c", _START, str(PACKAGE.parent), *filter(None, sys.path)]
            nowhere = subprocess.DEVNULL
            self._process = subprocess.Popen(argv, stdin=theirs.fileno(), stdout=nowhere, stderr=nowhere, env={})
        self._socket.settimeout(reach.timeout + 5)
        self._reader = self._socket.makefile("rb")
        self._send(server.endpoint, *credential, reach)

    @property
    def is_lost(self) -> bool:
        return self._process.poll() is not None

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._reader.close()
        self._socket.close()

    def stat(self, path: str) -> Status:
        is_folder, size, changed = self._call("stat", path)
        mode = stat.S_IFDIR | 0o755 if is_folder else stat.S_IFREG | 0o644
        return Status(mode, 0 if is_folder else size, changed * SECOND)

    def list(self, folder: str, limit: int) -> dict[str, int]:
        return dict.fromkeys(self._call("names", folder)[:limit], -1)

    def read_range(self, path: str, offset: int, length: int) -> Iterator[bytes]:
        size = self._call("read", path, offset, length, field="size")
        while size:
            chunks, length = disk.exactly(self._read, size), length - size
            if not length:  # The caller may not come back after the last chunk, so the last answer is read first.
                chunks = iter([*chunks])
                self._receive()
            yield from chunks
            size = length and self._receive("size")

    def put(self, path: str, size: int, chunks: Iterator[bytes]) -> bool:
        self._call("put", path, size)
        for chunk in chunks:
            with self._channel():
                self._socket.sendall(chunk)
        return bool(self._receive())

    def adler32(self, path: str, size: int) -> str | None:
        usual = self._socket.gettimeout()
        self._socket.settimeout(self._reach.time_to_sum(size))
        try:
            found = re.match(r"adler32 ([0-9a-fA-F]{1,8})\b", self._call("adler32", path))
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.EINVAL):
                raise
            return None
        finally:
            self._socket.settimeout(usual)
        return found[1].lower().zfill(8) if found else None

    def delete(self, path: str) -> None:
        self._call("delete", path)

    def _rename(self, old: str, new: str, replace: bool) -> None:
        try:
            self._call("rename", old, new)
        except FileExistsError:
            if not replace:
                raise
            self.delete(new)
            self._call("rename", old, new)

    def _make_one_folder(self, path: str) -> None:
        self._call("make_folder", path)

    def _call(self, method: str, path: str, *arguments: object, field: str = "value") -> Any:
        if any("?" in text for text in (path, *arguments) if isinstance(text, str)):
            raise OSError(errno.EINVAL, "xrootd has no names with a question mark")
        self._send(method, path, *arguments)
        return self._receive(field)

    def _send(self, *words: object) -> None:
        with self._channel():
            self._socket.sendall(json.dumps(words).encode() + b"\n")

    def _receive(self, field: str = "value") -> Any:
        with self._channel():
            answer = json.loads(self._reader.readline(_MAX_LINE))
        if "down" in answer:
            raise LinkDown(f"xrootd on {self._host} has failed: {answer['down']}")
        if "errno" in answer:
            raise OSError(answer["errno"], answer["text"])
        return answer.get(field)

    def _read(self, size: int) -> bytes:
        with self._channel():
            if data := self._reader.read(size):
                return data
            raise ConnectionResetError

    @contextlib.contextmanager
    def _channel(self) -> Iterator[None]:
        try:
            yield
        except socket.timeout:
            raise LinkDown(f"xrootd on {self._host} does not answer") from None
        except (OSError, ValueError):
            raise LinkDown(f"the xrootd client for {self._host} has ended") from None
