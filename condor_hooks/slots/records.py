"""What the bridge daemon tells the slot supervisor.

The codec reads these annotations at run time, so they are real types, as Python 3.9 spells them.
A field that is added later needs a default.
"""

from typing import NamedTuple, Optional

from condor_hooks.protocol.gpus import Survey
from condor_hooks.protocol.layout import NodeId
from condor_hooks.protocol.messages import Description

# A slot's problem after condor_off, and after condor_off -peaceful.
SHUTTING_DOWN = "the bridge is shutting down"
WAITING_TO_SHUT_DOWN = "the bridge is shutting down peacefully, and waits for its running jobs"
# The seconds for which a claim may still start a job after its slot was closed.
SETTLE = 3.0


class Slot(NamedTuple):
    site: str
    node: NodeId
    node_type: str
    site_name: str
    batch_id: str
    description: Description
    gpus: Optional[Survey]
    retires: int
    dies: int
    first_uid: int
    problem: str  # why it takes no jobs
    attributes: Optional[dict[str, str]] = None  # expressions that change as its services do


class SlotList(NamedTuple):
    """The slots that should exist, from the bridge daemon to the supervisor."""

    slots: list[Slot]
