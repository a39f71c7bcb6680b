"""No batch system: an allocation is a process on the login host. The agent keeps the time limit."""

from __future__ import annotations

import re
from collections.abc import Collection

from condor_hooks.backends import Ask, BatchId, Listed, Request, State

_PROCESS = re.compile(r"(?<!\d)(\d+) +/bin/sh [^\n]* allocation:([\w-]+):end")


class Local:
    launcher = "local.sh"

    def submit_commands(self, request: Request) -> list[list[str]]:
        return [["setsid", "--fork", "/bin/sh", request.script, f"allocation:{request.name}:end"]]

    def submitted_id(self, output: str) -> BatchId | None:
        return None

    def listing(self, ask: Ask, clusters: Collection[str]) -> list[Listed]:
        # The header keeps a banner's last digits from running into the first process id.
        processes = _PROCESS.findall(ask("ps", "-x", "-ww", "-o", "pid,args"))
        return [Listed(BatchId(pid), name, State.RUNNING, "running") for pid, name in processes]

    def cancel_command(self, batch_id: BatchId) -> list[str]:
        return ["kill", batch_id.id]
