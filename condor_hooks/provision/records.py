"""What the provisioner stores and decides on. Times are by the bridge's wall clock.

The codec reads these annotations at run time, so they are real types, as Python 3.9 spells them.
A field that is added later needs a default.
"""

import enum
from typing import NamedTuple, Optional

from condor_hooks.protocol.messages import Resources

# What an operator has ordered for a site.
RUNNING, PAUSED, DRAINING = "running", "paused", "draining"
# What a decision does to an allocation.
SUBMIT, DRAIN, CANCEL, END = "submit", "drain", "cancel", "end"


class WorkloadKind(NamedTuple):
    """What any part may need to know of what an allocation runs. The behaviour is in workloads/."""

    name: str  # which tells two with the same traits apart
    slots_on_bridge: bool  # its jobs pass through the bridge, so they must be splittable and need the link
    has_token: bool  # its nodes join the pool with an IDTOKEN, which expires and can be revoked


SPLIT = WorkloadKind("split", slots_on_bridge=True, has_token=False)
CONNECTED = WorkloadKind("connected", slots_on_bridge=False, has_token=True)


class AllocationState(enum.Enum):
    SUBMITTING = "submitting"  # it has a record, but no id from the back end
    QUEUED = "queued"
    STARTED = "started"
    DRAINING = "draining"
    ENDED = "ended"


# What each state may become. None stands for having no record.
ALLOCATION_CHANGES: dict[Optional[AllocationState], set[Optional[AllocationState]]] = {
    None: {AllocationState.SUBMITTING, AllocationState.DRAINING},  # the latter after the state was lost
    AllocationState.SUBMITTING: {*AllocationState},
    AllocationState.QUEUED: {AllocationState.STARTED, AllocationState.DRAINING, AllocationState.ENDED},
    AllocationState.STARTED: {AllocationState.DRAINING, AllocationState.ENDED},
    AllocationState.DRAINING: {AllocationState.ENDED},
    AllocationState.ENDED: {None},
}


class Allocation(NamedTuple):
    node_type: str
    site_name: str
    connected: bool
    size: int  # in nodes
    cores: int  # of all its nodes, as the caps and the budget count them
    lifetime: float
    drain: float
    submitted: float
    batch_id: str = ""
    cluster: str = ""
    started: float = 0.0
    draining: str = ""  # why, once it is. There is no way back.
    ended: str = ""  # why, once it has
    heartbeat_interval: Optional[float] = None  # which its nodes keep when the knob changes
    setup: Optional[str] = None  # a hash of what shaped its slots

    @property
    def workload(self) -> WorkloadKind:
        return CONNECTED if self.connected else SPLIT

    @property
    def state(self) -> AllocationState:
        if self.ended:
            return AllocationState.ENDED
        if self.draining:
            return AllocationState.DRAINING
        if self.started:
            return AllocationState.STARTED
        return AllocationState.QUEUED if self.batch_id else AllocationState.SUBMITTING


class Charge(NamedTuple):
    """An allocation that has run."""

    node_type: str
    cores: int
    started: float
    ended: float


class NodeCapacity(NamedTuple):
    """A node that takes jobs."""

    total: Resources
    used: Resources


class NodeSummary(NamedTuple):
    """What the bridge knows of one allocation's nodes."""

    rooms: list[NodeCapacity]
    seen: int = 0  # how many have ever reported
    alive: int = 0
    beating: bool = False  # one has reported just now
    busy: bool = False
    worked: bool = False  # one has had a job
    idle_for: float = 0.0
    began: float = 0.0
    dies: float = 0.0
    outdated: Optional[bool] = None  # true if its agent is from before jobs were confined


class LiveAllocation(NamedTuple):
    """An allocation that was submitted and is not known to have ended."""

    name: str
    allocation: Allocation
    state: str  # a BatchState
    word: str  # the batch system's own name for that state
    nodes: NodeSummary
    missing: bool = False  # it has been absent from the listing for long enough to be believed
    overdue: bool = False  # it has run for long enough that all of its nodes should have reported
    spare_for: float = 0.0  # for how long no idle job has needed it


class Throttle(NamedTuple):
    """What a node type's failures allow."""

    submissions: int
    reason: str


class Situation(NamedTuple):
    """All that a decision rests on, apart from the knobs and the idle jobs."""

    now: float
    order: str
    held: list[LiveAllocation]  # oldest first
    spent: float  # core-seconds in the budget's period, by allocations that have ended
    # By node type:
    hindrances: dict[str, Throttle]
    expired: dict[str, float]  # when an allocation last ended for want of jobs
    slots: dict[str, Resources]  # what a node's slot has


class Decision(NamedTuple):
    action: str
    node_type: str
    allocation: str
    reason: str
    lifetime: float = 0.0
    time: float = 0.0


class SlotSample(NamedTuple):
    """The ad of a node type's real slot."""

    knobs: str  # a digest of those under which it was seen
    time: float
    ad: str
    setup: Optional[str] = None  # that of its allocation


class Control(NamedTuple):
    """From the operator to the provisioner."""

    order: str = RUNNING
    resumed: float = 0.0
    revoked: Optional[list[str]] = None


class ProvisionerStatus(NamedTuple):
    """From the provisioner to the operator."""

    time: float
    problem: str
    situation: Situation
    notes: dict[str, str]  # by node type, why no more is submitted
    decisions: list[Decision]  # the latest, oldest first
    specimens: dict[str, SlotSample]
    budget_period: Optional[str] = None  # that which the situation's `spent` is of
