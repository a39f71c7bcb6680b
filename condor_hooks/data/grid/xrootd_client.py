"""The program that holds one session with xrootd servers. It talks to data/grid/xrootd.py on a socket, its stdin.

XRootD's library has one credential for a whole process, and can hang. So each session is a process of its own.
A request is a line of JSON with a method of Client and its arguments, and each answer is a line of JSON too.
The bytes of a file follow the answer that gives their number, or the answer that asks for them.
"""

from __future__ import annotations

import collections
import contextlib
import errno
import json
import os
import re
import socket
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from condor_hooks.data.grid.base import HOST, MAX_REDIRECTS, SPREAD, Reach, in_memory

_BLOCK, _BLOCKS_IN_FLIGHT = 2 << 20, 4
_SERVER_ERROR, _REDIRECT, _TLS_ERROR, _AUTHENTICATION_FAILED = 400, 401, 110, 204
_CHECKSUM_QUERY, _READ, _NEW_FILE = 3, 0x10, 0x8 | 0x100 | 0x1000  # The server drops a new file that is not closed.
_IS_MANAGER = 0x2
_ERRORS = {
    3000: errno.EINVAL,
    3002: errno.ENAMETOOLONG,
    3009: errno.ENOSPC,
    3010: errno.EACCES,
    3011: errno.ENOENT,
    3013: errno.ENOTSUP,
    3016: errno.EISDIR,
    3018: errno.EEXIST,
    3021: errno.EDQUOT,
    3025: errno.EROFS,
    3028: errno.EACCES,
    3030: errno.EACCES,
}
_PASSING = (3008, 3012, 3014, 3017, 3020, 3024, 3034, 3035)
_TARGET = re.compile(rf"redirect: x?(roots?)://(?:[^@/]*@)?({HOST}):(\d{{1,5}})/([^?\n]*)\??(.*)", re.ASCII)


class Down(Exception):
    """The server could not be asked, or cannot answer now."""


class Client:
    def __init__(self, channel: Any, server: str, reach: Reach) -> None:
        from XRootD import client  # type: ignore[import-not-found,import-untyped,unused-ignore]

        self._library, self._channel, self._server, self._reach = client, channel, server, reach
        self._threads = ThreadPoolExecutor(_BLOCKS_IN_FLIGHT)
        self._was_redirected = False  # at the last request
        self._reading: tuple[str, int, Any] | None = None  # a path, the offset that would come next, and its file

    def stat(self, path: str) -> list[object]:
        found = self._ask(path, lambda system, path: system.stat(path))
        return [bool(found.flags & 0x2), found.size, found.modtime]

    def names(self, path: str) -> list[str]:
        if self._ask(path, lambda system, _: system.protocol()).hostinfo & _IS_MANAGER:
            raise OSError(errno.ENOTSUP, SPREAD)
        return [entry.name for entry in self._ask(path, lambda system, path: system.dirlist(path))]

    def adler32(self, path: str) -> str:
        def ask(system: Any, path: str) -> Any:
            return system.query(_CHECKSUM_QUERY, f"{path}{'&' if '?' in path else '?'}cks.type=adler32")

        return str(self._ask(path, ask).decode("latin-1"))

    def delete(self, path: str) -> None:
        self._ask(path, lambda system, path: system.rm(path))

    def rename(self, old: str, new: str) -> None:
        self._ask(old, lambda system, path: system.mv(path, new))

    def make_folder(self, path: str) -> None:
        self._ask(path, lambda system, path: system.mkdir(path, 0, 0o755))

    def read(self, path: str, offset: int, length: int) -> None:
        """Only a read that goes on where the last has ended shares its open file."""
        if self._reading is None or self._reading[:2] != (path, offset):
            self._close_file()
            self._reading = path, offset, self._open(path, _READ)
        file, end = self._reading[2], offset + length
        blocks: collections.deque[tuple[Future[Any], int]] = collections.deque()
        for start in range(offset, end, _BLOCK):
            size = min(_BLOCK, end - start)
            blocks.append((self._threads.submit(file.read, start, size), size))
            if len(blocks) > _BLOCKS_IN_FLIGHT:
                self._pass_on(*blocks.popleft())
        while blocks:
            self._pass_on(*blocks.popleft())
        self._reading = path, end, file
        if not length or length % _BLOCK:
            self._close_file()

    def put(self, path: str, size: int) -> bool:
        """One block is written while the next arrives. All of them are taken, also after an error."""
        file = self._open(path, _NEW_FILE, 0o644)
        self.answer(value=None)
        status = None
        last: Future[Any] | None = None
        for start in range(0, size, _BLOCK):
            data = self._channel.read(min(_BLOCK, size - start))
            if len(data) < min(_BLOCK, size - start):
                os._exit(1)
            status = status if last is None else last.result()[0]
            last = self._threads.submit(file.write, data, start) if status is None or status.ok else None
        status = status if last is None else last.result()[0]
        if status is not None:
            _check(status)
        _check(file.close()[0])
        return self._was_redirected

    def answer(self, data: bytes = b"", **fields: object) -> None:
        self._channel.write(json.dumps(fields).encode() + b"\n")
        self._channel.write(data)
        self._channel.flush()

    def _pass_on(self, block: Future[Any], size: int) -> None:
        status, data = block.result()
        if not status.ok or len(data) != size:
            self._reading = None
            _check(status)
            raise OSError(errno.ENODATA, "the file ends early")
        self.answer(data, size=size)

    def _close_file(self) -> None:
        if self._reading is not None:
            self._reading[2].close()
        self._reading = None

    def _open(self, path: str, flags: int, mode: int = 0) -> Any:
        def attempt(server: str, path: str) -> Any:
            file = self._library.File()
            for name in ("FollowRedirects", "ReadRecovery", "WriteRecovery"):
                file.set_property(name, "false")
            return file.open(f"{server}/{path}", flags, mode)[0], file

        return self._follow(path, attempt)

    def _ask(self, path: str, request: Callable[[Any, str], Any]) -> Any:
        def attempt(server: str, path: str) -> Any:
            system = self._library.FileSystem(server)
            system.set_property("FollowRedirects", "false")
            return request(system, path)

        return self._follow(path, attempt)

    def _follow(self, path: str, attempt: Callable[[str, str], Any]) -> Any:
        """The library would follow a redirect to any host, and to this host's own files."""
        server, query = self._server, ""
        for _ in range(MAX_REDIRECTS):
            status, result = attempt(server, path + query)
            if status.code != _REDIRECT:
                _check(status)
                self._was_redirected = server != self._server
                return result
            target = _TARGET.search(status.message)
            if target is None:
                raise OSError(errno.EINVAL, "the server redirects to no xrootd URL with a plain host")
            self._reach.check(target[2], int(target[3]))
            server = f"{'roots' if server.startswith('roots:') else target[1]}://{target[2]}:{target[3]}"
            path = target[4] or path
            # What begins with xrd would be an option for the library.
            words = [word for word in re.split("[&?]", target[5].strip()) if word and not re.match(r"xrd(cl)?\.", word)]
            query = "?" + "&".join(words) if words else ""
        raise OSError(errno.ELOOP, "the server redirects without end")


def _check(status: Any) -> None:
    if status.ok:
        return
    said = re.sub(r"^\[\w+\] (Server responded with an error: )?|\?\S+", "", " ".join(status.message.split()))[:300]
    if status.code == _SERVER_ERROR and "checksum not supported" in said:  # which has the number of a passing error
        raise OSError(errno.ENOTSUP, said)
    if status.code == _SERVER_ERROR and status.errno not in _PASSING:
        raise OSError(_ERRORS.get(status.errno, errno.EIO), said)
    if status.code == _AUTHENTICATION_FAILED or (status.code == _TLS_ERROR and status.fatal):
        raise OSError(errno.EACCES, said)
    raise Down(said)


def _environment(token: str, proxy_file: str, reach: Reach) -> dict[str, str]:
    """The library must find no credential of the daemon's own."""
    protocols = [*["ztn"] * bool(token), *["gsi"] * bool(proxy_file), "unix"]
    seconds = str(min(max(round(reach.timeout), 1), 65000))
    variables = {
        "BEARER_TOKEN": token,
        "X509_USER_PROXY": proxy_file,
        "X509_CERT_DIR": reach.authorities or "/etc/ssl/certs",
        "XrdSecGSICREATEPROXY": "0",
        "XrdSecGSIDELEGPROXY": "0",
        "XrdSecPROTOCOL": ",".join(protocols),
        "XRD_METALINKPROCESSING": "0",  # Such a file would name other hosts.
        "XRD_CONNECTIONRETRY": "1",
        "XRD_CONNECTIONWINDOW": seconds,
        "XRD_STREAMERRORWINDOW": "0",
        **dict.fromkeys(("XRD_REQUESTTIMEOUT", "XRD_STREAMTIMEOUT"), "65000"),  # The daemon keeps the time.
    }
    return {name: value for name, value in variables.items() if value}


def main() -> None:
    channel = socket.socket(fileno=0).makefile("rwb")
    server, token, proxy, (addresses, patterns, *rest) = json.loads(channel.readline())
    reach = Reach([(host, port) for host, port in addresses], patterns, *rest)
    with in_memory(proxy) as descriptor, contextlib.suppress(ConnectionError):
        os.environ.update(_environment(token, proxy and f"/proc/self/fd/{descriptor}", reach))
        client = Client(channel, server, reach)
        for method, *arguments in map(json.loads, channel):
            try:
                client.answer(value=getattr(client, method)(*arguments))
            except Down as error:
                client.answer(down=str(error))
            except OSError as error:
                client.answer(errno=error.errno, text=error.strerror)
            except UnicodeError:
                client.answer(errno=errno.EILSEQ, text="XRootD's library takes only names in UTF-8")
    os._exit(0)  # The library's own threads can hang at the interpreter's end.


if __name__ == "__main__":
    main()
