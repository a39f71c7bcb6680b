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
    folders: Optional[str] = None  # a digest of its folders' times, which change when a file is removed
    objects: Optional[int] = None  # of a replica: how many the cache had
    damaged: Optional[bool] = None  # whether files are gone, and have yet to be replaced
