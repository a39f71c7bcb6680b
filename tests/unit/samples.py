from condor_hooks.bridge.state import SiteState
from condor_hooks.bridge.store import Store
from condor_hooks.bridge.uids import UidPool
from condor_hooks.config import loading
from condor_hooks.protocol.layout import NodeId
from condor_hooks.protocol.messages import Description
from condor_hooks.provision.records import Allocation
from condor_hooks.slots.records import Slot
from condor_hooks.workloads.registry import WORKLOADS

NODE = Description(4, 8000, 1 << 20, "x86_64", "5.14", "sles", "15.4", "SLES 15", ["avx2"], False, "namespaces")
SITE = "CONDOR_HOOKS_SITE_MN_"
KNOBS = {
    "FULL_HOSTNAME": "bridge.example.org",
    "CONDOR_HOOKS_SITES": "mn",
    SITE + "LOGIN_HOSTS": "login1",
    SITE + "DIRECTORY": "/gpfs/x",
    SITE + "NODE_CPUS": "48",
    SITE + "NODE_MEMORY": "96000",
}
UID = 1900000000
SLOT = Slot("MN", NodeId("0123abcd", "cn-1"), "DEFAULT", "T3_MN", "77", NODE, None, 1000, 2000, UID, "")


def bridge(other=None, **site_knobs):
    return loading.load({**KNOBS, **{SITE + name: value for name, value in site_knobs.items()}, **(other or {})})


def site(**knobs):
    return bridge(**{name: str(value) for name, value in knobs.items()}).hpc_sites["MN"]


class Clock:
    now = 1000.0

    def __call__(self):
        return self.now


def site_state(folder, clock, run=1):
    """What a daemon that starts now would load from this folder."""
    knobs = bridge({"CONDOR_HOOKS_STATE_DIR": "/nonexistent"})
    uids = UidPool(knobs.job_uids)
    return SiteState(knobs, knobs.hpc_sites["MN"], Store(folder / "state"), uids, WORKLOADS, run, clock, clock)


def allocate(state, name, connected=False, nodes=1):
    state.allocations[name] = Allocation("DEFAULT", "MN", connected, nodes, 48 * nodes, 86400, 7200, 0.0)
    change_allocation(state, name, batch_id="1")


def change_allocation(state, name, **fields):
    state.allocations[name] = state.allocations[name]._replace(**fields)
