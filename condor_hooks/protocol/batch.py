"""A batch of exported jobs on the shared filesystem. It lies outside its allocation's folder, which it outlasts.

Its parts are archives, one for each owner. Their results come back as archives too, which are called bundles.
"""

import re
from typing import Dict, List, NamedTuple, Optional

from condor_hooks.protocol.messages import Blob

BATCHES = "batches"
INDEX, WANTED, RESULTS = "index", "wanted", "results"  # In a batch's folder, as is the next.
FINISHED = "finished"  # The id of each job that has had a result, one a line.
ENDED = "ended"  # The same, once the allocation has written its last.
JOBS = "jobs"  # In a part. It has an ExportedJob on each line, and the other members are the inputs.
# In a job's own folder. Each of the first three has the one file of its kind, and a bundle has the last three.
EXECUTABLE, STDIN, PROXY, INPUTS = "executable", "stdin", "proxy", "in"
OUTPUTS, STDOUT, STDERR = "out", "stdout", "stderr"
REMOVED, COMPLETED, HELD = 3, 4, 5  # Values of JobStatus.
JOB_ID = re.compile(r"[0-9]{1,9}\.[0-9]{1,9}\Z")
_BUNDLE = re.compile(r"([0-9]{1,6})\.[0-9a-f]{16}\.([0-9]{1,18})\.([0-9a-f]{8})\Z")

# All that a job's ad at home takes from its result, by type.
FLAGS = ("ExitBySignal", "JobCoreDumped")
REALS = (
    *("BytesRecvd", "BytesSent", "CommittedSlotTime", "CumulativeRemoteSysCpu", "CumulativeRemoteUserCpu"),
    *("CumulativeSlotTime", "LastRemoteWallClockTime", "RemoteSysCpu", "RemoteUserCpu", "RemoteWallClockTime"),
)
DATES = ("CompletionDate", "JobCurrentStartDate", "JobStartDate")
COUNTS = (
    *("CommittedTime", "DiskUsage", "ExitCode", "ExitSignal", "HoldReasonCode", "HoldReasonSubCode", "ImageSize"),
    *("JobRunCount", "NumJobCompletions", "NumJobStarts", "NumShadowStarts", "ResidentSetSize"),
)
NUMBERS = (*FLAGS, *REALS, *DATES, *COUNTS)


class Index(NamedTuple):
    """It is written after the parts."""

    parts: List[Optional[Blob]]  # None for one that could not be packed.


class Wanted(NamedTuple):
    """The jobs that are still paused at home. Any other is stopped."""

    jobs: List[str]


class ExportedJob(NamedTuple):
    id: str
    attributes: Dict[str, str]  # As condor_q -long prints them.
    folders: List[str]  # Below its own folder, each after its parent.
    files: Dict[str, str]  # The part's member for each name in there. Jobs share the members.


class Result(NamedTuple):
    id: str
    status: int
    numbers: Dict[str, float]
    host: str = ""
    reason: str = ""  # Why it is held or removed.


class Results(NamedTuple):
    """A bundle's manifest. Each job's files are in a folder that has its id as its name."""

    jobs: List[Result]


class Bundle(NamedTuple):
    part: int
    blob: Blob


def folder(name: str) -> str:
    return "%s/%s" % (BATCHES, name)


def part_name(number: int) -> str:
    return "part.%d" % number


def bundle_name(bundle: Bundle, unique: str) -> str:
    return "%d.%s.%d.%08x" % (bundle.part, unique, bundle.blob.size, bundle.blob.crc32)


def parse_bundle_name(name: str) -> Optional[Bundle]:
    found = _BUNDLE.match(name)
    return Bundle(int(found.group(1)), Blob(int(found.group(2)), int(found.group(3), 16))) if found else None
