"""The figures that the bridge daemon writes to statistics.json, for the monitor and the operator's commands.

Field names are the keys of that file and of `condor-hooks status --json`, so they cannot change. A new field needs
a default. The codec reads these annotations at run time, so they are written as Python 3.9 spells them.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple, Optional

from condor_hooks.common import codec
from condor_hooks.common.errors import Refused
from condor_hooks.common.state_files import load_state, save_state


class JobUsage(NamedTuple):
    claimed_core_seconds: float
    used_core_seconds: float
    jobs: dict[str, int]  # by phase


class DiskUsage(NamedTuple):
    """The shared filesystem's quota. A limit of 0 means no limit. If there is a problem, all figures are None."""

    used_bytes: Optional[int]
    limit_bytes: Optional[int]
    used_files: Optional[int]
    limit_files: Optional[int]
    problem: str = ""


class DirectionStatistics(NamedTuple):
    """The transfers of one direction, either to the storage or from it."""

    pending: int
    active: int
    done: int
    failed: int
    shared: int
    bytes_per_second: int
    waiting_seconds: float
    active_seconds: float
    longest_wait: float
    trouble: str  # why a pending transfer failed when it was last tried


class TransferStatistics(NamedTuple):
    problem: str  # why the queue takes no more jobs
    free_bytes: Optional[int]
    directions: dict[str, DirectionStatistics]  # "out" and "in", which JSON has beside the other fields
    read_problem: str = ""  # why it takes no more jobs that read
    cached_bytes: int = 0


class ServiceStatistics(NamedTuple):
    nodes_up: int
    problem: str
    version: str  # of a replica or a mirror
    age: Optional[int]  # seconds since that copy was last known to equal its source


OPENING = "it is being opened"  # in place of a tunnel's problem


class TunnelStatistics(NamedTuple):
    nodes_up: int
    bytes: int
    problem: str


class SiteServicesStatistics(NamedTuple):
    nodes: int  # those that should have the services
    services: dict[str, ServiceStatistics]
    tunnels: dict[str, TunnelStatistics]
    alarms: list[str]  # one for each node that is over TUNNEL_BUDGET
    planned_attributes: dict[str, str]  # what the slot of a future node would advertise


class Confinement(NamedTuple):
    """How the newest node of a type keeps jobs apart."""

    mechanism: str
    problem: str  # why it has none
    unconfined_owners: list[str]


class Credential(NamedTuple):
    """A certificate or a token that has an expiry."""

    kind: str  # the name of its alarm, such as certificate:login
    name: str
    valid_from: float  # 0 if that is not known
    expires: float


class BatchStatistics(NamedTuple):
    """The exported jobs of one allocation."""

    jobs: int
    paused: int  # those that have yet to come home
    problem: str  # on the access point
    trouble: str  # why it could not be moved when that was last tried


class SiteStatistics(NamedTuple):
    """The defaults describe a site about which nothing is known."""

    ticks: int = 0
    tick_seconds: float = 0.0
    operations: int = 0
    link_problem: str = ""
    slot_problem: str = ""
    node_problems: dict[str, int] = {}  # noqa: RUF012 - how many nodes take no jobs, by reason
    usage: Optional[JobUsage] = None
    disk: Optional[DiskUsage] = None
    transfers: Optional[TransferStatistics] = None
    services: Optional[SiteServicesStatistics] = None
    agents: dict[str, int] = {}  # noqa: RUF012 - live nodes, by the version of their agent
    store_problem: str = ""  # why the state database or the ledger cannot be written now
    confinement: dict[str, Confinement] = {}  # noqa: RUF012 - by node type
    unused_nodes: dict[str, int] = {}  # noqa: RUF012 - how many have taken no jobs for too long, by reason
    starter_problems: dict[str, str] = {}  # noqa: RUF012 - how starters keep dying, by host
    certificates: list[Credential] = []  # noqa: RUF012
    hosts: dict[str, list[str]] = {}  # noqa: RUF012 - the live nodes, by allocation
    self_tests: dict[str, str] = {}  # noqa: RUF012 - by node type, how a node of a present allocation has failed
    batches: dict[str, BatchStatistics] = {}  # noqa: RUF012 - by allocation, which a batch can outlast

    @property
    def directions(self) -> dict[str, DirectionStatistics]:
        """The transfer queue's two directions, or none at a site that has no storage."""
        return self.transfers.directions if self.transfers else {}


def write(path: Path, sites: dict[str, SiteStatistics], now: float) -> None:
    """Replace the file, or raise OSError."""
    stored = as_json(sites)
    for site in stored.values():
        for part in ("transfers", "services"):
            if site[part] is None:
                del site[part]
    save_state(path, time=now, sites=stored)


def read(path: Path, site: str) -> SiteStatistics:
    """A missing or damaged file says nothing about the site. The daemon replaces it within seconds."""

    def parse(stored: dict[str, Any]) -> SiteStatistics:
        fields = dict(as_json(stored["sites"][site]))
        if transfers := fields.get("transfers"):
            directions = {direction: transfers[direction] for direction in ("out", "in")}
            fields["transfers"] = {**transfers, "directions": directions}
        return codec.loads(SiteStatistics, json.dumps(fields).encode(), unknown=[])

    try:
        return load_state(path, parse) or SiteStatistics()
    except Refused:
        return SiteStatistics()


def as_json(value: Any) -> Any:
    """A record as the dicts and lists that json.dumps takes. Unlike the codec, this keeps fields that are None."""
    if isinstance(value, TransferStatistics):
        fields = value._asdict()
        return {**as_json(fields.pop("directions")), **fields}
    if hasattr(value, "_asdict"):
        return as_json(value._asdict())
    if isinstance(value, dict):
        return {name: as_json(item) for name, item in value.items()}
    if isinstance(value, list):
        return [as_json(item) for item in value]
    # An age is negative after the clock is set back, and `df` can print exabytes. The codec would refuse both.
    return min(max(value, 0), 2**62) if type(value) in (int, float) else value
