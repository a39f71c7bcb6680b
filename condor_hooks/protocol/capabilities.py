"""What an agent can do. An allocation outlives an upgrade, so a bridge meets agents that are older than itself.

To add a feature, name its capability here, give its field the default None, and list that field below.
A field that is None is not written at all, so an agent that lacks the capability never meets it.
"""

from typing import TYPE_CHECKING, Any, Dict, List, NamedTuple, Optional

if TYPE_CHECKING:
    from condor_hooks.protocol.messages import Orders

CACHE = "cache"  # It takes a job's image and its common input files from the site's cache.
CONFINEMENT = "confinement"  # It confines jobs where the node allows, and keeps each to its cores and its disk.
CREDENTIALS = "credentials"  # It replaces the proxy or the tokens of a running job.
DEADLINES = "deadlines"  # It has a startd of its own advertise the times of a drain.
DRAIN = "drain"  # It closes a startd of its own to new jobs, and leaves once that is empty.
GRID_STORAGE = "grid-storage"  # It knows URLs beside scp:// and sftp://, and answers a job's xrootd client.
LIFE_CYCLE = "life-cycle"  # It runs a job's scripts, restarts it at a checkpoint, and tells success from failure.
SELF_TEST = "self-test"  # It runs a trial job before it takes any other, and reports the result.
SERVICES = "services"  # It keeps tunnels and tries /cvmfs.
STREAMS = "streams"  # It serves streams to a running job.
SUSPENSION = "suspension"  # It stops and continues a running job.
TUNNEL_PASSWORDS = "tunnel-passwords"  # It keeps its key to itself, and sends frames through its tunnels.
URL_TRANSFERS = "url-transfers"  # It passes a job's files to and from the bridge's transfer queue.

# An agent gives a job back if its manifest has an unknown field, unless the field's name begins with this.
HINT_PREFIX = "hint_"

# The capability that a field needs, for the fields of Orders, of each Order in them, and of its verdicts.
_NODE_FIELDS = {
    "problem": DRAIN,
    "drain": DRAIN,
    "retires": DEADLINES,
    "dies": DEADLINES,
    "self_test": SELF_TEST,
    "services": SERVICES,
}
_ATTEMPT_FIELDS = {
    "checkpoint": LIFE_CYCLE,
    "cpus": CONFINEMENT,
    "credentials": CREDENTIALS,
    "credentials_serial": CREDENTIALS,
    "streams": STREAMS,
    "suspended": SUSPENSION,
    "verdicts": URL_TRANSFERS,
}
_VERDICT_FIELDS = {"adler32": GRID_STORAGE, "changed": GRID_STORAGE, "errno": GRID_STORAGE}


class AgentInfo(NamedTuple):
    """Which agent has written a report."""

    version: str  # The version of condor-hooks that shipped it.
    capabilities: List[str]
    python: Optional[str] = None  # The version and the path of the one that runs it.
    scratch: Optional[str] = None  # The folder in which it has made its own.


# The agent of the first release does not describe itself. It refuses any orders with a field that it does not know.
RELEASE_AGENT = AgentInfo("0.1.0", [CREDENTIALS, DRAIN, SERVICES, URL_TRANSFERS])


def understood(orders: "Orders", agent: AgentInfo) -> "Orders":
    """The orders without the parts for which this agent lacks the capability."""

    def defaults(record: Any, needs: Dict[str, str]) -> Dict[str, Any]:
        return {field: record._field_defaults[field] for field in needs if needs[field] not in agent.capabilities}

    services = orders.services
    if services and services.tunnels and TUNNEL_PASSWORDS not in agent.capabilities:
        ends = {name: end._replace(salt=None) for name, end in services.tunnels.hops.items()}
        orders = orders._replace(services=services._replace(tunnels=services.tunnels._replace(hops=ends)))
    attempts = {name: order._replace(**defaults(order, _ATTEMPT_FIELDS)) for name, order in orders.attempts.items()}
    for name, order in attempts.items():
        if order.verdicts:
            verdicts = {key: it._replace(**defaults(it, _VERDICT_FIELDS)) for key, it in order.verdicts.items()}
            attempts[name] = order._replace(verdicts=verdicts)
    return orders._replace(attempts=attempts, **defaults(orders, _NODE_FIELDS))
