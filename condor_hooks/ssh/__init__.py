"""Supervised links to a login host, over the system's own OpenSSH client."""

from typing import NamedTuple, Optional

from condor_hooks.common.errors import Error

HOST_PATTERN = r"(?:\w[\w.@-]*@)?\w[\w.-]*(?::\d{1,5})?"  # [user@]host[:port]


class LinkDown(Error):
    """The other side could not be asked, so nothing is known about what it did."""


class Refusal(NamedTuple):
    """The stored record of a failed authentication. The codec reads these annotations at run time."""

    credentials: str  # a digest of those that were refused
    time: float
    reason: str
    files: Optional[list[str]] = None  # the keys and certificates that the digest covers
