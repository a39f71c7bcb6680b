"""The parts of messages that say how a job's programs end, and what follows from that."""

from typing import Dict, List, NamedTuple, Optional

# HTCondor's codes for the holds that a split slot makes, and the subcodes of OUT_OF_RESOURCES.
CANNOT_START, CANNOT_OPEN_OUTPUT, CANNOT_OPEN_INPUT = 6, 7, 8
OUTPUT_TOO_LARGE, OUT_OF_RESOURCES, CANNOT_CHECKPOINT, PRE_SCRIPT_FAILED, POST_SCRIPT_FAILED = 33, 34, 36, 43, 44
CANNOT_START_CONTAINER = 45
OVER_MEMORY, OVER_DISK = 102, 104

# A job's programs, by what HTCondor puts before the names of their attributes.
PRE, MAIN, POST = PROGRAMS = ("Pre", "", "Post")


class Exit(NamedTuple):
    """How a program has ended."""

    kind: str  # EXITED or SIGNALLED.
    code: int


class HoldCode(NamedTuple):
    code: int = CANNOT_START
    subcode: int = 0


class Script(NamedTuple):
    """A job's PreCmd or PostCmd."""

    executable: str
    arguments: List[str]
    environment: Dict[str, str]
    success: Optional[Exit]  # If it is set, any other end holds the job.


class Success(NamedTuple):
    """A job that ends in any other way has failed, and returns only these files."""

    exit: Exit
    failure_files: List[str]
    failure_streams: bool


class Checkpointing(NamedTuple):
    """A job that ends in this way has saved its state, and is started again."""

    exit: Exit
    files: Optional[List[str]]  # None stands for the job's outputs.
