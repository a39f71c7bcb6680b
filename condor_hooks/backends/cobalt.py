from __future__ import annotations

import math
import re
from collections.abc import Collection

from condor_hooks.backends import Ask, BatchId, Listed, Request, State, states, the_only
from condor_hooks.backends.account import account

_STATES = states(
    {
        State.PENDING: "queued starting user_hold admin_hold dep_hold maxrun_hold",
        State.RUNNING: "running",
        State.ENDED: "exiting killing done",
    }
)
_ID = re.compile(r"^(\d+)\s*$", re.MULTILINE)
_JOB = re.compile(r"JobID: (\d+)\s*\n +JobName *: (\S+)\s*\n +State *: (\w+)\s*\n")


class Cobalt:
    launcher = "cobalt.sh"

    def submit_commands(self, request: Request) -> list[list[str]]:
        return [
            ["chmod", "700", request.script],
            [
                "qsub",
                *request.options,
                *(["-q", request.partition] if request.partition else []),
                *("--mode", "script", "--jobname", request.name),
                *("-n", str(request.nodes), "-t", str(math.ceil(request.seconds / 60))),
                *("--cwd", request.folder, "-o", request.log, "-e", request.log),
                *("--debuglog", f"{request.log}.cobalt", request.script),
            ],
        ]

    def submitted_id(self, output: str) -> BatchId | None:
        return the_only([BatchId(found) for found in _ID.findall(output)])

    def listing(self, ask: Ask, clusters: Collection[str]) -> list[Listed]:
        output = ask("qstat", "-l", "-u", account(ask), "--header", "JobID:JobName:State")
        return [
            Listed(BatchId(number), name, _STATES.get(word, State.UNKNOWN), word)
            for number, name, word in _JOB.findall(output)
        ]

    def cancel_command(self, batch_id: BatchId) -> list[str]:
        return ["qdel", batch_id.id]
