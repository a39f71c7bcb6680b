"""Storage URLs, and the prefixes to which a site's jobs are limited."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import quote, unquote

from condor_hooks.common.errors import Error
from condor_hooks.common.text import bytes_of
from condor_hooks.ssh import HOST_PATTERN

SSH, XROOTD, HTTP = "scp", "root", "https"
# The schemes of one protocol lead to the same files.
PROTOCOLS = {"scp": SSH, "sftp": SSH, "root": XROOTD, "roots": XROOTD, "davs": HTTP, "https": HTTP}
_PORTS = {SSH: 22, XROOTD: 1094, HTTP: 443}
_URL = re.compile(rf"(?:([\w.-]+)\+)?({'|'.join(PROTOCOLS)})://({HOST_PATTERN})(/[^\0]*)", re.IGNORECASE | re.ASCII)


class Url(NamedTuple):
    scheme: str
    host: str  # [user@]host[:port]
    path: str  # as the server's filesystem has it

    def __str__(self) -> str:
        path = {SSH: self.path, XROOTD: f"/{self.path}", HTTP: quote(bytes_of(self.path))}[self.protocol]
        return f"{self.scheme}://{self.host}{path}"

    @property
    def protocol(self) -> str:
        return PROTOCOLS[self.scheme]

    @property
    def user(self) -> str:
        return self.host.rpartition("@")[0]

    @property
    def address(self) -> tuple[str, int]:
        name, _, port = self.host.rpartition("@")[2].partition(":")
        return name.lower(), int(port or _PORTS[self.protocol])

    @property
    def server(self) -> str:
        """In one spelling, without the user."""
        return ("" if self.protocol == SSH else f"{self.protocol}://") + "{}:{}".format(*self.address)

    @property
    def endpoint(self) -> str:
        """The server, and how it is spoken to."""
        return self.host if self.protocol == SSH else f"{self.scheme}://{self.host}"


def parse(text: str) -> Url:
    """HTCondor encodes nothing, so only the path of an HTTP URL has escapes."""
    found = _URL.fullmatch(text)
    if found is None or (found[1] and PROTOCOLS[found[2].lower()] == SSH):
        raise Error("expected a URL such as scp://[user@]host[:port]/path or root://host[:port]//path")
    url = Url(found[2].lower(), found[3], found[4])
    if url.protocol == SSH:
        return url
    path = unquote(url.path, errors="surrogateescape") if url.protocol == HTTP else url.path
    # xrootd's client takes options from a query, such as the file that holds its credential.
    if url.user or "?" in url.path or "\0" in path or not 0 < url.address[1] < 65536:
        raise Error(f"a {url.scheme}:// URL may have neither a user nor a query here, and needs a port below 65536")
    return url._replace(path="/" + path.lstrip("/"))


def service(text: str) -> str:
    """That of the token which a URL asks for, as in `scitokens+davs://`."""
    found = _URL.fullmatch(text)
    return (found and found[1]) or ""


def of_endpoint(endpoint: str) -> Url:
    return parse(f"{endpoint}/" if "://" in endpoint else f"{SSH}://{endpoint}/")


def admit(text: str, prefixes: Sequence[str]) -> Url:
    """Check that a URL lies below one of the prefixes. Returns its normal path, with that prefix's user and host."""
    path = "/" + "/".join(steps(parse(text).path))
    for prefix in prefixes:
        if is_below(text, prefix):
            return parse(prefix)._replace(path=path)
    raise Error(f"{text} is not in this site's storage, which is {', '.join(prefixes) or 'none'}")


def is_below(text: str, prefix: str) -> bool:
    """By its spelling. A URL that names no user fits a prefix with any."""
    url, folder = parse(text), parse(prefix)
    own, its = steps(url.path), steps(folder.path)
    is_inside = own[: len(its)] == its and ".." not in own
    return is_inside and url.server == folder.server and url.user in ("", folder.user)


def steps(path: str) -> list[str]:
    return [step for step in path.split("/") if step not in ("", ".")]
