"""The user that HTCondor's daemons run as."""

from __future__ import annotations

import os
import pwd
from collections.abc import Mapping


def condor_ids(config: Mapping[str, str]) -> str:
    """UID.GID, or nothing. HTCondor lets the variable override the knob."""
    return os.environ.get("CONDOR_IDS") or config.get("CONDOR_IDS", "")


def uid(ids: str) -> int:
    """As in HTCondor, that is whoever runs it, unless root does. Raises KeyError or ValueError if there is none."""
    return os.geteuid() or (int(ids.split(".")[0]) if ids else pwd.getpwnam("condor").pw_uid)
