"""What the access point stores. Which jobs a batch still has is not stored here: their own ads say so.

The codec reads these annotations at run time, so they are real types, as Python 3.9 spells them.
"""

from typing import NamedTuple, Optional

from condor_hooks.lumberjack.calls import JobRun
from condor_hooks.protocol.batch import Result
from condor_hooks.protocol.messages import Blob


class BatchRecord(NamedTuple):
    origin: str
    site_name: str
    created: float
    accounts: list[str]  # one for each part
    jobs: int = 0
    pausing: Optional[list[int]] = None  # clusters in which jobs may be paused that belong to no batch


class Ending(NamedTuple):
    """How a job leaves its batch."""

    job: str
    attributes: dict[str, str]  # that its ad gets
    logs: list[str]
    events: str
    run: Optional[JobRun] = None
    is_withdrawn: bool = False  # It was held or removed at home, and takes no result.


class Journal(NamedTuple):
    """Endings whose files are in place. It is stored before the schedd and the logs hear of them."""

    part: int
    endings: list[Ending]
    log_sizes: dict[str, int]  # An event that is written twice would lie beyond these.


class Packed(NamedTuple):
    blob: Optional[Blob]  # None if an input has failed midway. Its jobs are among the holds.
    holds: Journal


class Unpacked(NamedTuple):
    results: dict[str, list[Result]]  # by bundle
    damaged: list[str]


class Finished(NamedTuple):
    """It is kept as a receipt, until the bridge has it in its ledger."""

    runs: list[JobRun]
