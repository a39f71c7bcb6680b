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
SUBMIT, DRAIN, SHRINK, CANCEL, END = "submit", "drain", "shrink", "cancel", "end"
# What a budget counts, and what it has in place of a calendar period if it lies between two dates.
CORE_HOURS, NODE_HOURS, GPU_HOURS = "core-hours", "node-hours", "GPU-hours"
GRANT = "grant"
RECENT = 7 * 86400  # the time over which a budget's rate is averaged


class WorkloadKind(NamedTuple):
    """What any part may need to know of what an allocation runs. The behaviour is in workloads/."""

    name: str  # which tells two with the same traits apart
    slots_on_bridge: bool  # its jobs pass through the bridge, so they must be splittable and need the link
    has_token: bool  # its nodes join the pool with an IDTOKEN, which expires and can be revoked
    exports: bool = False  # it runs a batch of paused jobs in a pool of its own


SPLIT = WorkloadKind("split", slots_on_bridge=True, has_token=False)
CONNECTED = WorkloadKind("connected", slots_on_bridge=False, has_token=True)
LUMBERJACK = WorkloadKind("lumberjack", slots_on_bridge=False, has_token=False, exports=True)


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


class Size(NamedTuple):
    """Of a whole allocation."""

    cores: int
    nodes: int
    gpus: int


class Price(NamedTuple):
    unit: str
    factor: float  # the CHARGE_FACTOR at the submission
    rate: float  # the budget's hours for each hour of the allocation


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
    # Like `cores`, these two are what is expected until the allocation is `measured`, and then what it really has.
    nodes: Optional[int] = None
    gpus: Optional[int] = None
    measured: Optional[str] = None  # by whom
    request: Optional[str] = None  # the same for all that ask for the same nodes
    price: Optional[Price] = None
    setup: Optional[str] = None  # a hash of what shaped its slots
    token_expires: Optional[float] = None
    lumberjack: Optional[bool] = None
    least_lifetime: Optional[float] = None  # if the batch system may shorten it
    closed_hosts: Optional[list[str]] = None  # its nodes that take no more jobs, so that they can be given back
    # How many nodes it has given back. They have charges of their own, and count only in `size`.
    returned: Optional[int] = None

    @property
    def span(self) -> tuple[float, float]:
        """From its start to its time limit."""
        return self.started, self.started + self.lifetime

    def charge(self, started: float, now: float) -> "Charge":
        ended = min(now, started + self.lifetime)
        return Charge(self.node_type, self.cores, started, ended, self.nodes or self.size, self.gpus, self.price)

    @property
    def workload(self) -> WorkloadKind:
        return LUMBERJACK if self.lumberjack else CONNECTED if self.connected else SPLIT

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
    nodes: Optional[int] = None
    gpus: Optional[int] = None
    price: Optional[Price] = None

    @property
    def span(self) -> tuple[float, float]:
        return self.started, self.ended


class Terms(NamedTuple):
    """A budget's knobs."""

    hours: float  # if 0, any number
    unit: str
    period: str  # of the calendar, or GRANT
    start: float  # of a grant
    end: float
    spent: float
    spent_at: float
    spread: bool


class Reading(NamedTuple):
    """BUDGET_SPENT, and the time up to which it includes the bridge's own use."""

    hours: float
    unit: str
    date: float  # BUDGET_SPENT_AT, or 0
    seen: float  # when the bridge first had this figure

    @property
    def time(self) -> float:
        return min(self.date or self.seen, self.seen)

    def split(self, window: tuple[float, float]) -> float:
        return min(max(self.time, window[0]), window[1])


class Tally(NamedTuple):
    """What the allocations that have ended have cost, in the budget's unit but in seconds."""

    terms: Terms
    reading: Reading
    counted: float  # when. That says which period it is of
    first: float  # the start of the first that cost anything
    before: float = 0.0  # in the budget's window, before the reading
    after: float = 0.0
    recent: float = 0.0  # from RECENT before it was counted
    latest: float = 0.0  # the start of the last one
    latest_cost: float = 0.0


class NodeCapacity(NamedTuple):
    """A node that takes jobs."""

    total: Resources
    used: Resources


class JobAges(NamedTuple):
    """For how long an allocation's jobs have been running."""

    mean: float  # in which each counts by its cores
    oldest: float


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
    cores: Optional[int] = None  # that those which were seen have found, whatever their slots advertise
    untested: Optional[bool] = None  # true if none of them has passed its self-test
    failure: Optional[str] = None  # what one has found in its self-test, if none has passed or is still trying
    exported: Optional[int] = None  # the jobs of its batch, once it has one
    paused: Optional[int] = None  # those of them that have yet to come home
    has_only_user: Optional[bool] = None  # true for a pod that takes no other user's jobs
    job_ages: Optional[JobAges] = None  # if it has jobs
    # Of an allocation with several nodes:
    idle_hosts: Optional[dict[str, float]] = None  # those that could take a job, and for how long each has had none
    gone_hosts: Optional[list[str]] = None  # those that have left


class LiveAllocation(NamedTuple):
    """An allocation that was submitted and is not known to have ended."""

    name: str
    allocation: Allocation
    state: str  # a BatchState
    word: str  # the batch system's own name for that state
    nodes: NodeSummary
    missing: bool = False  # the batch system denies knowing it, or does not show it though its time is over
    overdue: bool = False  # it has run for long enough that all of its nodes should have reported
    spare_for: float = 0.0  # for how long no idle job has needed it
    # By the batch system. A figure that it does not give is 0.
    reason: str = ""  # why it waits
    expected_start: float = 0.0
    allocated_nodes: int = 0  # these three are of all its nodes together, and stay once they have been listed
    allocated_cores: int = 0
    allocated_gpus: int = 0
    suspended: bool = False
    # By the operator's drains:
    deadline: Optional[float] = None
    ending: Optional[str] = None  # why it is to be cancelled now


class Gap(NamedTuple):
    """The next time in which a node type's allocations can run, if that is shorter than their LIFETIME."""

    opens: float
    closes: float
    lifetime: float  # the longest that fits. If 0, none is submitted.
    cause: str  # what closes it


class Throttle(NamedTuple):
    """What a node type's failures allow."""

    submissions: int
    reason: str


class Request(NamedTuple):
    """What another system asks of a node type. Its counts are of allocations."""

    name: str
    identity: str
    node_type: str
    expires: float
    held: int  # even when they are empty
    waiting: int  # in the batch queue, beside those
    most: int  # that wait or run, beside those
    excess: str  # a frontend's ReqRemoveExcess


class RunTimes(NamedTuple):
    """Of a node type's recent attempts."""

    finished: int
    finished_seconds: float
    seconds: float  # of all, also of those that still run or were cut short


class Offer(NamedTuple):
    """What a site tells the later ones of its bridge, which leave to it the jobs that it will run."""

    time: float
    unplaced: dict[str, int]  # for each node type that takes jobs, how many it has no room for
    services: dict[str, str]  # as its slots describe them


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
    tally: Optional[Tally] = None
    sizes: Optional[dict[str, Size]] = None  # what the last allocation really had, by its `request`
    gaps: Optional[dict[str, Gap]] = None
    requests: Optional[list[Request]] = None
    run_times: Optional[dict[str, RunTimes]] = None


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


class Drain(NamedTuple):
    """An operator's drain of a site, or of one allocation, or of one node of that."""

    start: float  # no job starts from then on
    deadline: Optional[float] = None  # what still runs then is ended
    until: Optional[float] = None  # when it lapses by itself
    allocation: str = ""
    host: str = ""
    cancels: bool = False  # it is a cancellation, which cannot be withdrawn


class Control(NamedTuple):
    """From the operator to the provisioner."""

    order: str = RUNNING
    resumed: float = 0.0
    revoked: Optional[list[str]] = None
    drains: Optional[list[Drain]] = None  # A plain drain of the whole site is the order instead.


class ProvisionerStatus(NamedTuple):
    """From the provisioner to the operator."""

    time: float
    problem: str
    situation: Situation
    notes: dict[str, str]  # by node type, why no more is submitted
    decisions: list[Decision]  # the latest, oldest first
    specimens: dict[str, SlotSample]
    budget_period: Optional[str] = None  # that which the situation's `spent` is of
    offer: Optional[Offer] = None
