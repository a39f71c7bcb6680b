"""What is asked of the access point, and what it answers: see docs/protocol.md.

The codec reads these annotations at run time, so they are real types, as Python 3.9 spells them.
"""

from typing import NamedTuple, Optional

from condor_hooks.protocol.messages import Blob, Outcome, Usage

MARK = b"condor-hooks lumberjack 1 "  # It begins each answer, since the account's shell may print anything before.
STATUS, EXPORT, PACK, RECEIVE, RECALL, FORGET = "status", "export", "pack", "receive", "recall", "forget"


class Request(NamedTuple):
    verb: str
    origin: str  # the bridge and its site, or that it is carried over by hand. Empty means any
    batch: str = ""
    site_name: str = ""
    jobs: Optional[list[str]] = None
    part: int = 0
    bundles: Optional[list[str]] = None  # Their bytes follow, in this order.
    spared: Optional[list[int]] = None  # parts that a recall leaves alone, since they have results yet to come
    receipts: Optional[list[str]] = None  # those that the caller has recorded


class JobRun(NamedTuple):
    """For the ledger. The times are the supercomputer's word."""

    job: str  # its GlobalJobId
    identity: dict[str, str]
    cpus: int
    host: str
    began: float
    ended: float
    usage: Usage
    outcome: Outcome


class Batch(NamedTuple):
    name: str
    origin: str
    site_name: str
    created: float
    jobs: int
    parts: int
    paused: list[str]
    receipts: dict[str, list[JobRun]]  # what has come home since the caller last said so
    problem: str = ""  # why some of its endings have yet to reach the schedd or a log


class Reply(NamedTuple):
    error: str = ""
    schedd: str = ""
    site_names: Optional[list[str]] = None  # those to which the caller may export, unless it may to any
    batches: Optional[list[Batch]] = None
    size: Optional[int] = None  # So many bytes of a part follow, and then another answer.
    blob: Optional[Blob] = None
    damaged: Optional[list[str]] = None  # bundles that may yet become whole
