"""Tells a command's own exit status 255, such as that of a qstat without its server, from that of ssh."""

from __future__ import annotations

import re
import subprocess
from collections.abc import Sequence
from typing import Any

_DEBUG = re.compile(r"debug[12]: .*\n")
_RECEIVED = re.compile(r"debug2: .*Received exit status from master")


def run_through(ssh: Sequence[str], *arguments: str, **options: Any) -> subprocess.CompletedProcess[str]:
    """Run ssh through a master. The return code is negative unless it has come from the other side."""
    done: subprocess.CompletedProcess[str] = subprocess.run([*ssh, "-oLogLevel=DEBUG2", *arguments], **options)
    if done.returncode == 255 and not _RECEIVED.search(done.stderr):
        done.returncode = -255
    done.stderr = _DEBUG.sub("", done.stderr)
    return done
