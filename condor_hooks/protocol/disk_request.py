"""Tells a request_disk that a user has stated from HTCondor's default, which says nothing of what a job writes."""

from typing import Callable, Optional


def is_stated(number: Callable[[str], Optional[int]]) -> bool:
    """`number` gives an attribute of the job. A starter's ad has only the request's value, and not its formula."""
    request, usage, inputs_mb = (number(name) or 0 for name in ("RequestDisk", "DiskUsage", "TransferInputSizeMB"))
    return request > usage and request != max(1024 << 10, (inputs_mb + 1) * 1280)  # The defaults of 23, and of 25.
