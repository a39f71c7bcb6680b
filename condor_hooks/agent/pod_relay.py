"""Carries a pod's reports and orders over its own standard streams. It is a program, and imports nothing of ours.

usage: pod_relay.py RENDEZVOUS TIMEOUT

It prints each new report as a line with the file's name and its content in base64. A line that it reads is a path
with content to write, a path alone to remove, or empty, which it answers alike. It ends after TIMEOUT without a line.
"""

import base64
import contextlib
import os
import re
import select
import sys
import time
from typing import List, Set

_TICK = 0.25
_REPORT = re.compile(r"[\w.-]+\.([0-9]+)\Z")


def main(timeout: float) -> None:
    pending, heard = b"", time.monotonic()
    sent: Set[str] = set()
    while time.monotonic() - heard < timeout:
        if select.select([0], [], [], _TICK)[0]:
            data, heard = os.read(0, 1 << 16), time.monotonic()
            if not data:
                return
            *lines, pending = (pending + data).split(b"\n")
            for line in lines:
                with contextlib.suppress(FileNotFoundError):
                    _obey(line)
        names = _reports()
        for name in (name for name in names if name not in sent):
            with contextlib.suppress(FileNotFoundError), open("reports/" + name, "rb") as report:
                print(name, base64.b64encode(report.read()).decode(), flush=True)
        sent = set(names)


def _obey(line: bytes) -> None:
    path, _, content = line.partition(b" ")
    if not path:
        print(flush=True)
    elif not content:
        os.unlink(path)
    else:
        with open(path + b".partial", "wb") as aside:
            aside.write(base64.b64decode(content))
        os.rename(path + b".partial", path)


def _reports() -> List[str]:
    """The oldest come first."""
    found = filter(None, map(_REPORT.match, os.listdir("reports") if os.path.isdir("reports") else ()))
    return [name.group() for name in sorted(found, key=lambda name: int(name.group(1)))]


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    main(float(sys.argv[2]))
