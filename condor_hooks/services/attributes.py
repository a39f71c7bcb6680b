"""What a slot says of its services, as ClassAd expressions."""

from __future__ import annotations

import re
from collections.abc import Mapping

from condor_hooks.common.text import quoted
from condor_hooks.services.records import CopyRecord

_MAX_PROBLEM = 1000


def of_services(problems: Mapping[str, str], defaults: list[str]) -> dict[str, str]:
    """`problems` has an entry for each service, which is empty if it works."""
    failing = "; ".join(f"{name}: {problem}" for name, problem in problems.items() if problem)
    return {
        "CondorHooksServices": quoted(",".join(name for name, problem in problems.items() if not problem)),
        "CondorHooksDefaultServices": quoted(",".join(defaults)),
        "CondorHooksServiceProblem": quoted(failing[:_MAX_PROBLEM]),
    }


def of_tunnels(up: list[str], alarm: str) -> dict[str, str]:
    return {"CondorHooksTunnels": quoted(",".join(up)), "CondorHooksAlarm": quoted(alarm)}


def of_replica(name: str, copy: CopyRecord) -> dict[str, str]:
    """The revision has the name that pilots give it."""
    stem = "CVMFS_" + re.sub(r"\W", "_", name)
    return {f"{stem}_REVISION": copy.version, f"{stem}_AGE": _age(copy)}


def of_mirror(name: str, copy: CopyRecord) -> dict[str, str]:
    return {f"MIRROR_{name}_VERSION": quoted(copy.version), f"MIRROR_{name}_AGE": _age(copy)}


def _age(copy: CopyRecord) -> str:
    return f"time() - {int(copy.current)}"
