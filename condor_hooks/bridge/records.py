"""What the bridge's processes store, and tell one another.

The codec reads these annotations at run time, so they are real types, as Python 3.9 spells them.
A field that is added later needs a default.
"""

from typing import NamedTuple, Optional

from condor_hooks.protocol.gpus import Survey
from condor_hooks.protocol.layout import NodeId
from condor_hooks.protocol.messages import Description, Order, Progress, Resources


class NodeRecord(NamedTuple):
    id: NodeId
    description: Description
    gpus: int  # those that jobs can have
    first_uid: int  # one for each core; 0 for a connected node
    began: float  # by the bridge's wall clock
    dies: float
    worked: bool = False  # it has had a job
    lost: str = ""  # why, once it is
    survey: Optional[Survey] = None


class AttemptRecord(NamedTuple):
    node: str
    uid: int
    job: str  # its GlobalJobId
    share: Resources  # its slot's
    order: Optional[Order] = None  # once the input is there
    final: Optional[Progress] = None


class Run(NamedTuple):
    """How often the daemon has started."""

    number: int
