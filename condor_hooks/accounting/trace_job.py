"""The job that `condor-hooks trace` submits. It is spooled, because a bridge has no schedd of its own."""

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
from condor_hooks.condor.pool import Pool
from condor_hooks.condor.tools import tool
from condor_hooks.config.settings import Site
from condor_hooks.provision.settings import NodeType

_ATTRIBUTES = "JobStatus,GlobalJobId,HoldReason,HoldReasonCode,RemoteHost,NumShadowStarts,ExitCode,ExitSignal"


def choose_schedd(site: Site) -> str:
    names = site.schedds[:1] or Pool(site.collector, site.query_token_directory).schedds()
    if len(names) != 1:
        raise Error(f"say with --schedd where to submit the job: the pool has {', '.join(names[:10]) or 'no schedd'}")
    return names[0]


class TraceJob:
    def __init__(self, site: Site, node_types: Sequence[NodeType], schedd: str, token: bytes, folder: Path) -> None:
        """`folder` must be empty and private, because the user's token is put there."""
        self.site, self.schedd, self._folder = site, schedd, folder
        self.node_types = {node_type.id: node_type for node_type in node_types}
        self._input = secrets.token_hex(1 << 15).encode()
        self.id = ""
        (folder / "tokens").mkdir()
        write_atomically(str(folder / "tokens/user"), [token])
        self._knobs = {"SEC_TOKEN_DIRECTORY": str(folder / "tokens"), "SEC_CLIENT_AUTHENTICATION_METHODS": "IDTOKENS"}
        if site.collector:
            self._knobs["COLLECTOR_HOST"] = site.collector

    def submit(self, timeout: float, commands: Sequence[str]) -> None:
        script = (resources.files("condor_hooks.accounting") / "trace_job.sh").read_bytes()
        write_atomically(str(self._folder / "trace_job.sh"), [script], 0o700)
        write_atomically(str(self._folder / "input"), [self._input])
        types = ",".join(self.node_types)
        names = ",".join({node_type.site_name for node_type in self.node_types.values()})
        settings = {
            "initialdir": self._folder,
            "executable": self._folder / "trace_job.sh",
            "transfer_input_files": "input",
            "should_transfer_files": "YES",
            "output": "host",
            "batch_name": "condor-hooks-trace",
            # Unless Arch and OpSys are named, condor_submit requires those of the bridge.
            "requirements": f'TARGET.CondorHooksSite =?= "{self.site.id}" && TARGET.Arch isnt undefined && '
            f'TARGET.OpSys isnt undefined && stringListMember(TARGET.CondorHooksNodeType, "{types}")',
            "My.DESIRED_Sites": f'"{names}"',
            # The job removes itself in case this process is killed.
            "periodic_remove": f"time() - QDate > {timeout + 600:.0f}",
            "leave_in_queue": "JobStatus == 4 && time() - EnteredCurrentStatus < 600",
        }
        lines = [*(f"{name} = {value}" for name, value in settings.items()), *commands, "queue\n"]
        self.id = self._run("condor_submit", "-spool", "-terse", "-", stdin="\n".join(lines)).split()[0]

    def ad(self) -> dict[str, Any]:
        """The job's ad, which is empty once the job has left the queue."""
        text = self._run("condor_q", self.id, "-json", "-attributes", _ATTRIBUTES)
        return dict(json.loads(text, strict=False)[0]) if text.strip() else {}

    def fetch_output(self) -> str:
        """Returns the host on which the job has run."""
        self._run("condor_transfer_data", self.id)
        copy, host = self._folder / "copy", self._folder / "host"
        if not (os.path.isfile(copy) and os.path.isfile(host)) or copy.read_bytes() != self._input:
            raise Error("the job's output is missing, or is not what it wrote")
        return host.read_text(errors="replace").strip()

    def remove(self) -> None:
        if self.id and self.ad():
            self._run("condor_rm", self.id)

    def _run(self, program: str, *arguments: str, stdin: str = "") -> str:
        return tool(program, "-name", self.schedd, *arguments, knobs=self._knobs, stdin=stdin)
