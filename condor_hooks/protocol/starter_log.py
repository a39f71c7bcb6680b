"""A starter tells only its shadow, and its own log, that a transfer holds the job."""

import re

from condor_hooks.common.text import plain

# An upload that will be tried again has no code, and a subcode of -1000 or less only evicts the job.
_FAILED_TRANSFER = re.compile(
    r"(?:(DoUpload): \(Condor error code [0-9]+, subcode (?!-[0-9]{4})-?[0-9]+\)|Failed to transfer files:)(.*)"
)


def hold_reason(log: str) -> str:
    """Why the starter that wrote these lines has had its job held for a transfer, or nothing."""
    found = _FAILED_TRANSFER.search(log)
    if found is None:
        return ""
    what = "output" if found.group(1) else "input"
    return "The transfer of the %s failed: %s" % (what, plain(found.group(2).strip()[:900]))
