"""What the bridge daemon stores of nodes and attempts, and the changes that each can go through.

The codec reads these annotations at run time, so they are real types, as Python 3.9 spells them.
A field that is added later needs a default.
"""

import enum
from typing import NamedTuple, Optional

from condor_hooks.data.owners import Owner
from condor_hooks.protocol.capabilities import AgentInfo
from condor_hooks.protocol.gpus import Survey
from condor_hooks.protocol.layout import NodeId
from condor_hooks.protocol.messages import Description, Order, Progress, Resources


class NodeState(enum.Enum):
    NEW = "new"
    USED = "used"  # it has had a job
    LOST = "lost"  # whatever it reports from now on, its jobs run elsewhere


class AttemptState(enum.Enum):
    SENDING = "sending"  # its input is on the way to the shared filesystem
    RUNNING = "running"
    STOPPING = "stopping"  # the starter has asked for the job's kill signal
    FINISHED = "finished"  # the node has reported its outcome


# What each state may become. None stands for having no record.
NODE_CHANGES: dict[Optional[NodeState], set[Optional[NodeState]]] = {
    None: {NodeState.NEW},
    NodeState.NEW: {NodeState.USED, NodeState.LOST},
    NodeState.USED: {NodeState.LOST},
    NodeState.LOST: {None},
}
ATTEMPT_CHANGES: dict[Optional[AttemptState], set[Optional[AttemptState]]] = {
    None: {AttemptState.SENDING},
    AttemptState.SENDING: {AttemptState.RUNNING, AttemptState.FINISHED, None},  # the second by a kept result
    AttemptState.RUNNING: {AttemptState.STOPPING, AttemptState.FINISHED, None},
    AttemptState.STOPPING: {AttemptState.FINISHED, None},
    AttemptState.FINISHED: {None},
}


class NodeRecord(NamedTuple):
    id: NodeId
    description: Description
    gpus: int  # those that jobs can have
    first_uid: int  # its jobs have one uid for each core on the bridge; 0 if its slot is not there
    began: float  # by the bridge's wall clock
    dies: float
    worked: bool = False  # it has had a job
    lost: str = ""  # why, once it is
    survey: Optional[Survey] = None
    agent: Optional[AgentInfo] = None
    cores: Optional[int] = None  # that the batch system gave it. The description has those that its slot advertises
    tested: Optional[str] = None  # the key of the self-test that it has passed

    @property
    def state(self) -> NodeState:
        return NodeState.LOST if self.lost else NodeState.USED if self.worked else NodeState.NEW


class Claim(NamedTuple):
    """The slot in which a job has taken over its earlier attempt."""

    node: str
    share: Resources
    replaced: str  # the attempt with which its hook began


class AttemptRecord(NamedTuple):
    node: str
    uid: int
    job: str  # its GlobalJobId
    share: Resources  # its slot's
    order: Optional[Order] = None  # once the input is there
    final: Optional[Progress] = None
    owner: Optional[Owner] = None  # from its job ad on the bridge
    cached: Optional[list[str]] = None  # the names of its files in the site's cache
    has_credentials: Optional[bool] = None  # Its job has a token or a proxy for the storage, which is not stored.
    key: Optional[str] = None  # a digest of all that decides its job's output
    origin: Optional[str] = None  # the earlier attempt whose result it has taken over
    delivered: Optional[bool] = None  # The storage has all of its output.
    startd: Optional[str] = None  # the process that has its slot, if its job could take it over
    orphaned: Optional[float] = None  # since when it has no starter and no uid, by the bridge's wall clock
    lost_slot: Optional[str] = None  # the node whose slot had that starter
    claim: Optional[Claim] = None

    @property
    def state(self) -> AttemptState:
        if self.final is not None:
            return AttemptState.FINISHED
        if self.order is None:
            return AttemptState.SENDING
        return AttemptState.STOPPING if self.order.stop else AttemptState.RUNNING


class KeptResult(NamedTuple):
    job: str  # its GlobalJobId
    owner: str
    key: str
    final: Progress
    until: float  # when its schedd is next asked about the job, by the bridge's wall clock


class CachedFile(NamedTuple):
    key: str  # what it holds, or empty if no further job should get it
    size: int
    used: float  # by the bridge's wall clock
    writer: str  # the attempt that is making it, or empty once it is whole


class NodeConfinement(NamedTuple):
    """What the newest node of a type has found. It is kept when the node has gone."""

    mechanism: str
    problem: str


class SlotAttributes(NamedTuple):
    """A node type's SLOT_ATTRS. They are kept when the type or its site is removed, since APEL needs their score."""

    expressions: dict[str, str]


class Run(NamedTuple):
    """A number that grows with each start of the daemon."""

    number: int
