"""What is mounted where, as this process sees it."""

import os
import re
from typing import Dict, List, NamedTuple


class Entry(NamedTuple):
    filesystem: str
    options: List[str]


def mount_table() -> Dict[str, Entry]:
    """Each mount point, with the uppermost mount there."""
    with open("/proc/self/mountinfo", "rb") as table:
        rows = [line.split(b" ") for line in table]
    covered, found = {(row[1], row[4]) for row in rows}, {}
    for row in (row for row in rows if (row[0], row[4]) not in covered):
        path = re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code.group(1), 8)]), row[4])
        found[os.fsdecode(path)] = Entry(os.fsdecode(row[row.index(b"-", 6) + 1]), row[5].decode().split(","))
    return found
