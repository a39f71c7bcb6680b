"""Whether the daemons on this host run the code that is installed, and would take the knobs."""

from __future__ import annotations

from collections.abc import Iterator

from condor_hooks.check import DOUBTFUL, Finding
from condor_hooks.common.daemon import process_name
from condor_hooks.condor import processes
from condor_hooks.config import pinned
from condor_hooks.config.settings import Bridge


def outdated() -> Iterator[Finding]:
    """These are warnings, since an upgrade runs `check` before condor_reconfig."""
    current = process_name()
    for name, process in processes.daemons():
        if process.name != current:
            advice = "run condor_reconfig. If this stays, read its log and CondorHooksUpgradeLog"
            yield Finding(DOUBTFUL, "code", f"{name} runs other code than is installed: {advice}")


def refusals(bridge: Bridge) -> Iterator[Finding]:
    """These are warnings, since the knobs themselves may be right."""
    for problem in pinned.problems(bridge):
        yield Finding(DOUBTFUL, "knobs", f"condor_reconfig will be refused: {problem}")
