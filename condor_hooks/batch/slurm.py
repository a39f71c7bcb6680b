from __future__ import annotations

import math
import re
from collections.abc import Sequence
from importlib import resources

from condor_hooks.batch import Listed, Request, State

_WORDS = {
    State.PENDING: "PENDING CONFIGURING REQUEUED REQUEUE_FED REQUEUE_HOLD RESV_DEL_HOLD",
    State.RUNNING: "RUNNING RESIZING SIGNALING",
    State.ENDED: "BOOT_FAIL CANCELLED COMPLETED COMPLETING DEADLINE FAILED NODE_FAIL OUT_OF_MEMORY PREEMPTED "
    "STAGE_OUT TIMEOUT",
}
_STATES = {word: state for state, words in _WORDS.items() for word in words.split()}
# Marks at both ends tell our lines from a login banner, and a whole line from one cut short.
_FORMAT = "allocation|%i|%T|%j|end"
_LINE = re.compile(r"allocation\|(\d+)\|([^|\n]+)\|([^|\n]*)\|end")
_ID = re.compile(r"^(\d+)(?:;[\w.-]+)?\s*$|Submitted batch job (\d+)", re.MULTILINE)


class Slurm:
    def script(self) -> bytes:
        return (resources.files("condor_hooks.batch") / "slurm.sh").read_bytes()

    def submit_command(self, request: Request) -> list[str]:
        # Of two values for an option sbatch takes the last: the site may change those before its own.
        return [
            *("sbatch", "--parsable", "--exclusive", "--no-kill"),
            *request.options,
            f"--job-name={request.name}",
            f"--nodes={request.nodes}",
            f"--time={math.ceil(request.seconds / 60)}",
            f"--chdir={request.folder}",
            f"--output={request.log}",
            "--no-requeue",
            *request.script,
        ]

    def submitted_id(self, output: str) -> str | None:
        ids = {parsable or spoken for parsable, spoken in _ID.findall(output)}
        return ids.pop() if len(ids) == 1 else None

    def list_command(self) -> list[str]:
        return ["squeue", "--me", "--all", "--noheader", "--states=all", f"--format={_FORMAT}"]

    def listed(self, output: str) -> list[Listed]:
        return [
            Listed(batch_id, name, _STATES.get(word.partition(" ")[0], State.UNKNOWN), word)
            for batch_id, word, name in _LINE.findall(output)
        ]

    def cancel_command(self, ids: Sequence[str]) -> list[str]:
        return ["scancel", *ids]
