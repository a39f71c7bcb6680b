"""The one job that a trace sends, and its schedd. It is spooled, since a bridge has no schedd of its own."""

from __future__ import annotations

import json
import os
import secrets
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from condor_hooks.common.errors import Error
from condor_hooks.common.files import write_atomically
from condor_hooks.condor.pool import Pool, tool
from condor_hooks.config.settings import Site
from condor_hooks.provision.settings import NodeType

_ATTRIBUTES = "JobStatus,GlobalJobId,HoldReason,HoldReasonCode,RemoteHost,NumShadowStarts,ExitCode,ExitSignal"


def choose_schedd(site: Site) -> str:
    names = site.schedds[:1] or Pool(site.collector, site.query_token_directory).schedds()
    if len(names) != 1:
        raise Error(f"say with --schedd where to submit the job: the pool has {', '.join(names[:10]) or 'no schedd'}")
    return names[0]


class Probe:
    def __init__(self, site: Site, schedd: str, token: bytes, folder: Path) -> None:
        """`folder` is empty, and only this user can enter it."""
        self._site, self.schedd, self._folder = site, schedd, folder
        self._question = secrets.token_hex(1 << 15).encode()
        self.id = ""
        (folder / "tokens").mkdir()
        write_atomically(str(folder / "tokens/user"), [token])
        self._knobs = {"SEC_TOKEN_DIRECTORY": str(folder / "tokens"), "SEC_CLIENT_AUTHENTICATION_METHODS": "IDTOKENS"}
        if site.collector:
            self._knobs["COLLECTOR_HOST"] = site.collector

    def submit(self, node_types: Sequence[NodeType], patience: float, commands: Sequence[str]) -> None:
        script = (resources.files("condor_hooks.accounting") / "probe.sh").read_bytes()
        write_atomically(str(self._folder / "probe.sh"), [script], 0o700)
        write_atomically(str(self._folder / "question"), [self._question])
        types, names = (",".join(dict.fromkeys(one)) for one in zip(*((t.id, t.site_name) for t in node_types)))
        settings = {
            "initialdir": self._folder,
            "executable": self._folder / "probe.sh",
            "transfer_input_files": "question",
            "should_transfer_files": "YES",
            "output": "host",
            "batch_name": "condor-hooks-trace",
            # By naming Arch and OpSys, it keeps condor_submit from asking for the bridge's.
            "requirements": f'TARGET.CondorHooksSite =?= "{self._site.id}" && TARGET.Arch isnt undefined && '
            f'TARGET.OpSys isnt undefined && stringListMember(TARGET.CondorHooksNodeType, "{types}")',
            "My.DESIRED_Sites": f'"{names}"',
            # In case this process is killed.
            "periodic_remove": f"time() - QDate > {patience + 600:.0f}",
            "leave_in_queue": "JobStatus == 4 && time() - EnteredCurrentStatus < 600",
        }
        lines = [*(f"{name} = {value}" for name, value in settings.items()), *commands, "queue\n"]
        said = self._ask("condor_submit", "-spool", "-terse", "-", stdin="\n".join(lines))
        self.id = said.split()[0]

    def ad(self) -> dict[str, Any]:
        """Empty once the job has left the queue."""
        text = self._ask("condor_q", self.id, "-json", "-attributes", _ATTRIBUTES)
        return dict(json.loads(text, strict=False)[0]) if text.strip() else {}

    def fetch_output(self) -> str:
        """Returns the host on which the job has run."""
        self._ask("condor_transfer_data", self.id)
        answer, host = self._folder / "answer", self._folder / "host"
        if not (os.path.isfile(answer) and os.path.isfile(host)) or answer.read_bytes() != self._question:
            raise Error("the job's output is missing, or is not what it wrote")
        return host.read_text(errors="replace").strip()

    def remove(self) -> None:
        if self.id and self.ad():
            self._ask("condor_rm", self.id)

    def _ask(self, program: str, *arguments: str, stdin: str = "") -> str:
        return tool(program, "-name", self.schedd, *arguments, knobs=self._knobs, stdin=stdin)
