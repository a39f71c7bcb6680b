"""Storage URLs, and the prefixes to which a site's key is limited."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from condor_hooks.common.errors import Error
from condor_hooks.data.storage import SCHEMES
from condor_hooks.ssh import HOST_PATTERN

# HTCondor encodes nothing, so the path is literal.
_URL = re.compile(rf"({'|'.join(SCHEMES)})://({HOST_PATTERN})(/[^\0]*)", re.IGNORECASE | re.ASCII)


class Url(NamedTuple):
    scheme: str
    host: str  # [user@]host[:port]
    path: str


def parse(text: str) -> Url:
    found = _URL.fullmatch(text)
    if found is None:
        raise Error("expected a URL such as scp://[user@]host[:port]/path")
    return Url(found[1].lower(), found[2], found[3])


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
    return is_inside and server(url.host) == server(folder.host) and user(url.host) in ("", user(folder.host))


def user(host: str) -> str:
    return host.rpartition("@")[0]


def server(host: str) -> str:
    """A host's name and port in one spelling, without its user."""
    name, _, port = host.rpartition("@")[2].partition(":")
    return f"{name.lower()}:{int(port or 22)}"


def steps(path: str) -> list[str]:
    return [step for step in path.split("/") if step not in ("", ".")]
