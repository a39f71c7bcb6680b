"""davs:// and https://. A server without WebDAV can only be read, one file at a time."""

from __future__ import annotations

import contextlib
import email.utils
import errno
import http.client
import os
import posixpath
import re
import socket
import ssl
import stat
import time
from collections.abc import Iterator, Mapping
from urllib.parse import unquote, urljoin, urlsplit
from xml.etree import ElementTree

import requests
import urllib3

from condor_hooks.common import disk
from condor_hooks.common.disk import SECOND, Status
from condor_hooks.common.text import bytes_of
from condor_hooks.data.credentials import Credential
from condor_hooks.data.grid.base import HOST, MAX_REDIRECTS, SPREAD, GridStorage, Reach, in_memory
from condor_hooks.data.storage.urls import Url
from condor_hooks.ssh import LinkDown

_REDIRECTS = (301, 302, 303, 307, 308)
_PASSING = (408, 425, 429, 500, 502, 503, 504)
_ERRORS = {
    401: errno.EACCES,
    403: errno.EACCES,
    404: errno.ENOENT,
    405: errno.ENOTSUP,
    410: errno.ENOENT,
    412: errno.EEXIST,
    413: errno.EFBIG,
    416: errno.ENODATA,
    501: errno.ENOTSUP,
    507: errno.ENOSPC,
}
_MAX_LISTING, _MAX_REMARK = 64 << 20, 64 << 10
_CONTINUE_TIME = 60  # after which a server is taken to ignore `Expect`. A redirector may first search for 5 s.
_PROPERTIES = b'<propfind xmlns="DAV:"><prop><resourcetype/><getcontentlength/><getlastmodified/></prop></propfind>'
_REFUSED_TLS = re.compile(r"CERTIFICATE_VERIFY_FAILED[^(]*|ALERT_\w*(?:CERTIFICATE|UNKNOWN_CA)\w*|PEM lib")
_NETWORK = (requests.RequestException, urllib3.exceptions.HTTPError, http.client.HTTPException, OSError)


class WebdavStorage(GridStorage):
    def __init__(self, server: Url, credential: Credential, reach: Reach) -> None:
        self._server, self._token, self._reach = server._replace(scheme="https"), credential.token, reach
        self._opened = contextlib.ExitStack()
        self._proxy = credential.proxy and f"/proc/self/fd/{self._opened.enter_context(in_memory(credential.proxy))}"
        self._session = self._opened.enter_context(requests.Session())
        self._session.trust_env = False  # The daemon's own .netrc is no job's.
        self._session.headers["Accept-Encoding"] = "identity"
        self._is_xrootd = False  # as the last answer has said

    def close(self) -> None:
        self._opened.close()

    def stat(self, path: str) -> Status:
        try:
            return next(iter(self._properties(path, depth=0).values()))
        except FileNotFoundError:
            raise
        except (OSError, StopIteration):
            pass
        with self._request("HEAD", path) as response:
            size = response.headers.get("Content-Length", "")
            if not re.fullmatch(r"[0-9]{1,18}", size):
                raise OSError(errno.ENOTSUP, "the server does not tell its size")
            return Status(stat.S_IFREG | 0o644, int(size), _time(response.headers.get("Last-Modified")))

    def list(self, folder: str, limit: int) -> dict[str, int]:
        inside = {path: found for path, found in self._properties(folder, 1).items() if path != folder.rstrip("/")}
        return {
            posixpath.basename(path): found.size if stat.S_ISREG(found.mode) else -1 for path, found in inside.items()
        }

    def read_range(self, path: str, offset: int, length: int) -> Iterator[bytes]:
        with self._request("GET", path, {"Range": f"bytes={offset}-{offset + length - 1}"} if length else {}) as answer:

            def read(size: int) -> bytes:
                with self._network():
                    if data := answer.raw.read(size):
                        return bytes(data)
                    raise ConnectionResetError("the answer ends early")

            if answer.status_code != 206:  # The server knows no ranges.
                for _ in disk.exactly(read, offset):
                    pass
            yield from disk.exactly(read, length)

    def adler32(self, path: str, size: int) -> str | None:
        try:
            with self._request("HEAD", path, {"Want-Digest": "adler32"}, summed=size) as response:
                found = re.search(r"(?i)\badler32=([0-9a-f]{1,8})(?:,|$)", response.headers.get("Digest", ""))
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.EACCES):  # Before 5.9, XRootD forbids what it cannot do.
                raise
            self._request("HEAD", path).close()
            return None
        return found[1].lower().zfill(8) if found else None

    def put(self, path: str, size: int, chunks: Iterator[bytes]) -> bool:
        url = self._url(path)
        for redirects in range(MAX_REDIRECTS):
            status, reason, location, is_sent = self._put(url, size, chunks)
            if status not in _REDIRECTS:
                self._check(status, reason)
                return redirects > 0
            if is_sent:
                raise OSError(errno.ENOTSUP, "the server redirects an upload only after it has taken the data")
            url = self._redirected(url, location)
        raise OSError(errno.ELOOP, "the server redirects without end")

    def delete(self, path: str) -> None:
        self._request("DELETE", path).close()

    def _rename(self, old: str, new: str, replace: bool) -> None:
        destination = self._url(new)
        if self._is_xrootd:  # It does not decode this header, and trims all but visible ASCII from its end.
            if re.search(r"[\0-\x1f?]", new):
                raise OSError(errno.EINVAL, "the server cannot give a file such a name")
            destination = self._url("") + bytes_of(new).decode("latin-1") + "?end=1"
        self._request("MOVE", old, {"Destination": destination, "Overwrite": "T" if replace else "F"}).close()

    def _make_one_folder(self, path: str) -> None:
        try:
            self._request("MKCOL", path).close()
        except OSError as error:
            if error.errno != errno.ENOTSUP:  # which is also the answer for a folder that exists
                raise

    def _properties(self, path: str, depth: int) -> dict[str, Status]:
        with self._request("PROPFIND", path, {"Depth": str(depth)}, _PROPERTIES) as response, self._network():
            text = response.raw.read(_MAX_LISTING) if response.status_code == 207 else b""
        if depth and self._is_xrootd and urlsplit(response.url).netloc.lower() != self._server.host.lower():
            raise OSError(errno.ENOTSUP, SPREAD)
        try:
            entries = ElementTree.fromstring(text).findall("{DAV:}response")
            return {self._path(entry.findtext("{DAV:}href", "")): _status(entry) for entry in entries}
        except (ElementTree.ParseError, ValueError, LookupError):
            raise OSError(errno.ENOTSUP, "the server gives no WebDAV listing of it") from None

    def _path(self, reference: str) -> str:
        """XRootD does not encode the paths in a listing."""
        path = reference if reference.startswith("/") else urlsplit(reference).path
        return re.sub("/+", "/", path if self._is_xrootd else unquote(path, errors="surrogateescape")).rstrip("/")

    def _request(
        self, method: str, path: str, headers: Mapping[str, str] | None = None, body: bytes = b"", summed: int = 0
    ) -> requests.Response:
        """The server may have to read `summed` bytes before it answers."""
        url, timeout = self._url(path), (self._reach.timeout, self._reach.time_to_sum(summed))
        for _ in range(MAX_REDIRECTS):
            request = requests.Request(method, url, {**(headers or {}), **self._authorization(url)}, data=body)
            with self._network():
                prepared = self._session.prepare_request(request)
                # Session.send would read all of a redirect's body, however long.
                response = self._session.get_adapter(url).send(
                    prepared, True, timeout, self._reach.authorities or True, self._proxy or None
                )
            self._is_xrootd = response.headers.get("Server", "").lower().startswith("xrootd")
            if response.status_code < 300:
                if method != "GET" and method != "PROPFIND":
                    response.raw.drain_conn()  # so that the connection serves the next request
                return response
            response.close()
            if response.status_code not in _REDIRECTS:
                self._check(response.status_code, response.reason)
            url = self._redirected(url, response.headers.get("Location", ""))
        raise OSError(errno.ELOOP, "the server redirects without end")

    def _put(self, url: str, size: int, chunks: Iterator[bytes]) -> tuple[int, str, str, bool]:
        """A redirect must come before the data. That takes `Expect: 100-continue`, which requests lacks."""
        parts, headers = urlsplit(url), {"Content-Length": str(size), **self._authorization(url)}
        with self._network():
            connection = self._connection(parts.scheme, parts.netloc)
        with contextlib.closing(connection):
            with self._network():
                connection.putrequest("PUT", parts._replace(scheme="", netloc="").geturl())
                for name, value in {**headers, **({"Expect": "100-continue"} if size else {})}.items():
                    connection.putheader(name, value)
                connection.endheaders()
                response, is_wanted = _first_answer(connection.sock, self._reach.timeout, has_body=bool(size))
            with response:
                for chunk in chunks if is_wanted else ():
                    try:
                        connection.sock.sendall(chunk)
                    except OSError:  # A server that is full says so, and hangs up.
                        break
                with self._network():
                    response.begin()
                with contextlib.suppress(*_NETWORK):  # A hang-up in mid-answer is an error in the server's log.
                    response.read(_MAX_REMARK)
                return response.status, response.reason, response.getheader("Location", ""), is_wanted

    def _connection(self, scheme: str, host: str) -> http.client.HTTPConnection:
        if scheme == "http":
            return http.client.HTTPConnection(host, timeout=self._reach.timeout)
        folder = self._reach.authorities
        context = ssl.create_default_context(capath=folder) if folder else ssl.create_default_context()
        if self._proxy:
            context.load_cert_chain(self._proxy)
        return http.client.HTTPSConnection(host, timeout=self._reach.timeout, context=context)

    def _url(self, path: str) -> str:
        return str(self._server._replace(path=path))

    def _authorization(self, url: str) -> dict[str, str]:
        """A door may send its client on to a disk server without TLS, which needs no token."""
        return {"Authorization": f"Bearer {self._token}"} if self._token and url.startswith("https:") else {}

    def _redirected(self, url: str, location: str) -> str:
        try:
            parts = urlsplit(urljoin(url, location))
            port = parts.port or {"http": 80, "https": 443}[parts.scheme]
            if parts.scheme not in ("http", "https") or not re.fullmatch(rf"({HOST})(:\d+)?", parts.netloc, re.ASCII):
                raise ValueError(location)
        except (ValueError, KeyError):
            raise OSError(errno.EINVAL, "the server redirects to no HTTP URL with a plain host") from None
        self._reach.check(parts.hostname or "", port)
        return requests.utils.requote_uri(parts._replace(fragment="").geturl())

    def _check(self, status: int, reason: str) -> None:
        said = f"HTTP {status} {reason[:100]}".strip()
        if status in _PASSING:
            raise LinkDown(f"{self._server.host} answers {said}")
        if status >= 300:
            number = _ERRORS.get(status, errno.EIO)
            raise OSError(number, f"{os.strerror(number)} ({said})")

    @contextlib.contextmanager
    def _network(self) -> Iterator[None]:
        """An error's own text is left out, since it may quote a URL with a token that the server has put there."""
        try:
            yield
        except _NETWORK as error:
            if refused := _REFUSED_TLS.search(str(error)):
                raise OSError(errno.EACCES, f"TLS with {self._server.host} has failed: {refused[0].strip()}") from None
            cause = re.search(r"\[Errno -?\d+\] ([\w ]+)|(timed out)", str(error))
            said = cause[cause.lastindex or 0] if cause else type(error).__name__
            raise LinkDown(f"the connection to {self._server.host} has failed: {said}") from None


def _first_answer(connection: socket.socket, timeout: float, has_body: bool) -> tuple[http.client.HTTPResponse, bool]:
    """The response that has yet to be read, and whether the server waits for the body."""
    response = http.client.HTTPResponse(connection, method="PUT")
    if not has_body:
        return response, False
    connection.settimeout(min(_CONTINUE_TIME, timeout))
    try:
        return response, response.fp.peek(12)[8:12] == b" 100"
    except socket.timeout:
        response.close()
        return http.client.HTTPResponse(connection, method="PUT"), True
    finally:
        connection.settimeout(timeout)


def _status(entry: ElementTree.Element) -> Status:
    changed = _time(entry.findtext(".//{DAV:}getlastmodified"))
    if entry.find(".//{DAV:}collection") is not None:
        return Status(stat.S_IFDIR | 0o755, 0, changed)
    size = int(entry.findtext(".//{DAV:}getcontentlength") or "")
    if not 0 <= size < 2**62:
        raise ValueError(size)
    return Status(stat.S_IFREG | 0o644, size, changed)


def _time(text: str | None) -> int:
    """A file without a time has always just changed, so no earlier copy passes for it."""
    parsed = email.utils.parsedate_tz(text or "")
    return max(0, email.utils.mktime_tz(parsed)) * SECOND if parsed else time.time_ns()
