"""What a hook and the bridge daemon tell each other.

The codec reads these annotations at run time, so they are real types, as Python 3.9 spells them.
Hooks wait through an upgrade, so the names of the fields stay, and a new field needs the default None.
"""

from typing import NamedTuple, Optional

from condor_hooks.data.credentials import JobCredentials
from condor_hooks.protocol.messages import (
    Blob,
    JobServices,
    Policy,
    Progress,
    Resources,
    TransferRequest,
    TransferResult,
    Usage,
)

SENDING, RUNNING, RETURNING, STAGING_OUT = PHASES = ("sending", "running", "returning", "staging out")
STATE_FILE = "memory"  # In the hook's folder.


class Request(NamedTuple):
    """A hook's call to the daemon: see docs/protocol.md."""

    verb: str
    attempt: str
    text: str = ""
    serial: int = 0  # Of new credentials or of a checkpoint. 0 stands for the input or the output.
    offset: int = 0
    size: int = 0
    blob: Optional[Blob] = None
    seconds: float = 0.0
    share: Resources = Resources()
    stages: Optional[dict[str, TransferRequest]] = None
    identity: Optional[dict[str, str]] = None
    starter: int = 0  # The starter's pid.
    credentials: Optional[JobCredentials] = None  # The job's own for grid storage.


class Terms(NamedTuple):
    """What a hook needs to know of its site."""

    policy: Policy
    thread_variables: list[str]
    patience: float  # The seconds to wait for a file that is late or damaged.
    lease: float
    storage: Optional[list[str]] = None  # The entries of STORAGE for this job's owner.
    checksum: str = ""
    supplies: Optional[JobServices] = None
    limits_disk: Optional[bool] = None
    life_cycle: Optional[bool] = None  # The node's agent has the capability of this name.
    images: Optional[dict[str, str]] = None  # The site's IMAGES.
    cache: Optional[bool] = None  # The node's agent has the capability of this name.
    schemes: Optional[list[str]] = None  # Those of the queue, if it has any beside scp and sftp.
    xrootd: Optional[list[str]] = None  # The servers for which the node can stand in.
    takeover: Optional[bool] = None  # The attempt could outlast a reboot of the bridge.
    has_orphan: Optional[bool] = None  # An earlier attempt of this job has done so.


class Reply(NamedTuple):
    lost: str = ""  # Why the attempt cannot go on.
    trouble: str = ""  # Why this call failed, though another may succeed.
    link_down: bool = False
    offset: int = 0
    terms: Optional[Terms] = None
    progress: Optional[Progress] = None
    verdicts: Optional[dict[str, TransferResult]] = None
    cached: Optional[str] = None  # The path of a file in the site's cache, which has `offset` bytes so far.
    attempt: Optional[str] = None  # The one that is taken over. `offset` is then the serial of its credentials.


def usage_attributes(usage: Usage) -> str:
    """Lines for .job.ad.out. The shadow wants MemoryUsage beside ResidentSetSize."""
    return (
        f"RemoteUserCpu = {usage.user_cpu:.2f}\nRemoteSysCpu = {usage.system_cpu:.2f}\n"
        f"ResidentSetSize = {usage.memory_kb}\nImageSize = {usage.memory_kb}\n"
        "MemoryUsage = ((ResidentSetSize + 1023) / 1024)\n"
        + (f"DiskUsage = {usage.disk_kb}\n" if usage.disk_kb else "")
        + ("" if usage.gpus is None else f"GPUsAverageUsage = {usage.gpus:.3f}\n")
    )


def state_attributes(progress: Progress) -> str:
    """More such lines. By these the shadow learns of a suspension, and only then can the job be continued."""
    if progress.suspended is None:
        return ""
    return f'JobState = "{"Suspended" if progress.suspended else "Running"}"\nNumPids = {progress.suspended}\n'
