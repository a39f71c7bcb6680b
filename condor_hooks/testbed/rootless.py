"""Being root of a user namespace, for a user who is not root of the machine."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from condor_hooks.common.errors import Error
from condor_hooks.testbed import root

JOB_UIDS = "50000-59999"  # among the 65,536 that a user is given
_UNSHARE = ("unshare", "--user", "--map-root-user", "--map-auto")


def become_root(arguments: Sequence[str]) -> NoReturn:
    """Start this command afresh there, with a cache of the user's own."""
    if not root.can_bootstrap():
        raise Error(f"without root, the demo needs these installed: apt-get install {' '.join(root.TOOLS)}")
    tried = subprocess.run([*_UNSHARE, "--mount", "--net", "true"], capture_output=True, text=True)
    if tried.returncode:
        raise Error(
            f"cannot make a user namespace ({' '.join(tried.stderr.split())}). The machine must allow them, "
            "and /etc/subuid and /etc/subgid must give you 65536 ids. Else run this with sudo"
        )
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    os.environ.setdefault("CONDOR_HOOKS_CACHE", os.path.join(home, "condor-hooks"))
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    os.execvp(_UNSHARE[0], [*_UNSHARE, sys.executable, "-m", "condor_hooks", *arguments])


def has_few_ids() -> bool:
    return sum(map(int, Path("/proc/self/uid_map").read_text().split()[2::3])) < 2**31
