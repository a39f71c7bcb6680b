"""Gives some of a running job's nodes back to Slurm.

A step that has --no-kill goes on with the nodes that stay. Slurm refuses to take the host of the batch script.
"""

from __future__ import annotations

from collections.abc import Sequence

from condor_hooks.backends import BatchId, Holding
from condor_hooks.backends.commands import Commands
from condor_hooks.backends.slurm_nodes import expand, fields_of, on
from condor_hooks.common.errors import Error


class SlurmResizer:
    def __init__(self, run: Commands) -> None:
        self._run = run

    def holding(self, batch_id: BatchId) -> Holding | None:
        output = self._run("scontrol", *on(batch_id.cluster), "--oneliner", "show", "job", batch_id.id)
        fields = fields_of(output[output.find("JobId=") :])
        if fields.get("JobId") == batch_id.id and fields.get("JobState") != "RUNNING":
            return None  # The counts of a job that completes fall as its nodes are freed.
        hosts, cores = expand(fields.get("NodeList", "")), fields.get("NumCPUs", "")
        if fields.get("JobId") != batch_id.id or fields.get("BatchHost") not in hosts or not cores.isdecimal():
            raise Error(f"scontrol does not show the nodes of job {batch_id.id}, but {output[-300:]!r}")
        return Holding(hosts, fields["BatchHost"], int(cores))

    def keep(self, batch_id: BatchId, hosts: Sequence[str]) -> None:
        self._run("scontrol", *on(batch_id.cluster), "update", f"JobId={batch_id.id}", f"NodeList={','.join(hosts)}")
