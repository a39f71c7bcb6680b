"""What is stored of replicas and mirrors. The codec reads these annotations at run time."""

from typing import NamedTuple, Optional


class CopyRecord(NamedTuple):
    """A whole copy on the shared filesystem."""

    path: str
    version: str  # of a replica, the repository's revision
    source: str  # a digest of what was copied
    current: float  # when the source was last seen to be the same
    sent: float = 0.0  # of a replica: what the cache had before this time is there
    retired: Optional[dict[str, float]] = None  # of a mirror: older versions, and when each was replaced
    checked: Optional[float] = None  # when all of its files were last seen to be there
