"""Where each file lies, relative to one bridge's rendezvous directory, and how often to look."""

import os
import re
from typing import NamedTuple, Optional, Tuple

CACHE = "cache"
REPORTS = "reports"
STAGE = "stage"
STREAMS = "streams"
SOFTWARE = "software"
AGENT = "agent.pyz"
BATCH_SCRIPT = "allocation.sh"
START_SCRIPT = "start.sh"
SETTINGS = "settings"
SELF_TEST = "self-test"
TOKEN = "token"
WITHDRAWN = "withdrawn"
LOG = "log"
# Where a pod has its Secret, its own rendezvous directory and its scratch space.
POD_SECRET, POD_RENDEZVOUS, POD_SCRATCH = ("/condor-hooks/" + name for name in ("secret", "rendezvous", "scratch"))
POD_RELAY = "relay.py"

HOST = r"[A-Za-z0-9][A-Za-z0-9_-]{0,62}"
ATTEMPT = re.compile(r"[0-9a-f]{24}\Z")
_REPORT = re.compile(r"([0-9a-f]{8})\.(%s)\.([0-9]{1,18})\Z" % HOST)


class NodeId(NamedTuple):
    allocation: str
    host: str

    def __str__(self) -> str:
        return "%s-%s" % (self.host, self.allocation)

    @property
    def orders(self) -> str:
        return "%s/%s.orders" % (self.allocation, self.host)

    @property
    def data(self) -> str:
        return "%s/%s.data" % (self.allocation, self.host)

    def report(self, serial: int) -> str:
        return "%s/%s.%s.%d" % (REPORTS, self.allocation, self.host, serial)

    def input(self, attempt: str) -> str:
        return "%s/%s.in" % (self.data, attempt)

    def output(self, attempt: str) -> str:
        return "%s/%s.out" % (self.data, attempt)

    def checkpoint(self, attempt: str, place: int) -> str:
        return "%s/%s.checkpoint.%d" % (self.data, attempt, place)

    def credentials(self, attempt: str, serial: int) -> str:
        return "%s/%s.credentials.%d" % (self.data, attempt, serial)


def staged(folder: str) -> str:
    """It lies outside any allocation's folder, since a transfer can outlast its node."""
    return "%s/%s" % (STAGE, folder)


def input_folder(key: str) -> str:
    """A new name for a cached input. Its first half stands for the key, which changes whenever the input does."""
    return "in.%s%s" % (key[:8], os.urandom(4).hex())


def input_version(source: str) -> str:
    """That half, from a path in such a folder."""
    return source[len(staged("in.")) :][:8]


def staged_archive(attempt: str, number: str) -> str:
    """The output archive of a job that has files for URLs. It may have to outlast its attempt."""
    return staged("%s.%s/output" % (attempt, number))


def cached(name: str) -> str:
    return "%s/%s" % (CACHE, name)


def parse_report_name(name: str) -> Optional[Tuple[NodeId, int]]:
    found = _REPORT.match(name)
    return (NodeId(found.group(1), found.group(2)), int(found.group(3))) if found else None


def poll_delay(quiet_for: float, longest: float) -> float:
    """Look often just after a change, then back off: the filesystem serves many other users."""
    return min(max(quiet_for / 20, 0.02), longest)
