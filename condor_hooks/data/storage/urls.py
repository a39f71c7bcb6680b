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
    url = parse(text)
    user, server, steps = _parts(url)
    for prefix in map(parse, prefixes):
        its_user, its_server, its_steps = _parts(prefix)
        inside = steps[: len(its_steps)] == its_steps and ".." not in steps
        if inside and server == its_server and user in ("", its_user):
            return prefix._replace(path="/" + "/".join(steps))
    raise Error(f"{text} is not in this site's storage, which is {', '.join(prefixes) or 'none'}")


def _parts(url: Url) -> tuple[str, tuple[str, int], list[str]]:
    user, _, server = url.host.rpartition("@")
    name, _, port = server.partition(":")
    return user, (name.lower(), int(port or 22)), [step for step in url.path.split("/") if step not in ("", ".")]
