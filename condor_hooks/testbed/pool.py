"""The rig's pool as its users and its administrator see it."""

from __future__ import annotations

import functools
import json
import os
import secrets
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

from condor_hooks.common import codec
from condor_hooks.common.errors import Error
from condor_hooks.slots.records import SlotList
from condor_hooks.testbed.host import PATIENCE, Host, wait_for
from condor_hooks.testbed.rig import Rig

Ad = dict[str, Any]
ORDINARY = "T2_DEMO_LOCAL"
SPLIT = "T3_DEMO_HPC"
RENDEZVOUS = "/gpfs/projects/demo/condor-hooks"
BRIDGE_LOG = "/var/log/condor/CondorHooksBridgeLog"
SLOT_LIST = "/var/lib/condor-hooks/bridge/slots"
# Event numbers in a job's log.
EXECUTE, EVICTED, TERMINATED, ABORTED, HELD, FILE_TRANSFER = 1, 4, 5, 9, 12, 40


@dataclass(frozen=True)
class Cluster:
    """Jobs that were submitted together, from a folder of their own."""

    ap: Host
    user: str
    id: str
    iwd: str
    _events: dict[int, list[Any]] = field(default_factory=lambda: defaultdict(list), compare=False, repr=False)

    @property
    def folder(self) -> Path:
        return self.ap.path(self.iwd)

    @property
    def log(self) -> str:
        return self.ap.path(self.iwd + ".log").read_text(errors="replace")

    def read(self, name: str = "out") -> str:
        return (self.folder / name).read_text(encoding="utf-8")

    def events(self, number: int) -> list[Mapping[str, Any]]:
        """The events of one type so far, with the attributes that HTCondor gives them."""
        for event in self._reader.events(stop_after=0):
            self._events[event["EventTypeNumber"]].append(event)
        return [*self._events[number]]

    @functools.cached_property
    def _reader(self) -> Any:
        # Without a configuration the import would set CONDOR_CONFIG, and every program that is run would inherit it.
        with mock.patch.dict(os.environ, CONDOR_CONFIG="ONLY_ENV"):
            import htcondor2

            return htcondor2.JobEventLog(str(self.ap.path(self.iwd + ".log")))

    def count(self, event: int) -> int:
        return len(self.events(event))

    def wait(self, event: int = TERMINATED, times: int = 1, timeout: float = PATIENCE, reruns: bool = False) -> None:
        """Wait for an event, and fail at once if a job ends, is held or is unexpectedly evicted instead."""
        unexpected = {HELD, ABORTED, *([] if reruns else [EVICTED])} - {event}
        if event in (HELD, ABORTED):  # HTCondor logs an eviction first
            unexpected.discard(EVICTED)

        def happened() -> bool:
            wrong = any(map(self.count, unexpected))
            ended = event != TERMINATED and self.count(TERMINATED) >= times
            return self.count(event) >= times or wrong or ended

        try:
            wait_for(f"event {event} of job {self.id}", happened, timeout, every=0.1)
        except Error as error:
            raise Error(f"{error}:\n{self.log[-3000:]}") from None
        if self.count(event) < times:
            raise Error(f"job {self.id} did not reach event {event}:\n{self.log[-3000:]}")

    def command(self, tool: str, *options: str) -> str:
        return self.ap.run(tool, self.id, *options, user=self.user)

    def tail(self, *options: str) -> str | None:
        """What condor_tail shows of the first job, or None while it cannot reach the starter."""
        done = self.ap.attempt("timeout", "5", "condor_tail", *options, f"{self.id}.0", user=self.user)
        return None if done.returncode else done.stdout

    def queued(self) -> list[Ad]:
        return _ads(self.command("condor_q", "-json"))

    def held(self) -> Ad:
        """The job's ad, once the queue shows it as held."""
        return wait_for(f"job {self.id} to be held", lambda: [ad for ad in self.queued() if ad["JobStatus"] == 5])[0]

    def history(self, jobs: int = 1) -> list[Ad]:
        def recorded() -> list[Ad] | None:
            ads = _ads(self.command("condor_history", "-json", "-limit", str(jobs)))
            return ads if len(ads) == jobs else None

        return wait_for(f"job {self.id} in the history", recorded)


class Pool:
    def __init__(self, rig: Rig) -> None:
        self.rig = rig
        self.ap, self.bridge, self.login = rig["ap"], rig["bridge"], rig["login"]

    def prepare(self, files: Mapping[str, str], user: str = "alice") -> str:
        """Make a user's folder with these files. Those that start with #! are executable."""
        iwd = f"/home/{user}/{secrets.token_hex(4)}"
        self.ap.path(iwd).mkdir()
        for name, text in files.items():
            self.ap.write(f"{iwd}/{name}", text, 0o755 if text.startswith("#!") else 0o644)
        owner = self.ap.path(f"/home/{user}").stat()
        for path in (self.ap.path(iwd), *self.ap.path(iwd).rglob("*")):
            os.chown(path, owner.st_uid, owner.st_gid)
        return iwd

    def submit(
        self,
        script: str,
        commands: str = "",
        *,
        site: str = SPLIT,
        jobs: int = 1,
        files: Mapping[str, str] | None = None,
        user: str = "alice",
    ) -> Cluster:
        """Submit a bash script, with further submit commands that may override the usual ones."""
        iwd = self.prepare({"job.sh": f"#!/bin/bash\n{script}\n", **(files or {})}, user)
        return self.submit_from(iwd, commands, site=site, jobs=jobs, user=user)

    def submit_from(
        self, iwd: str, commands: str = "", *, site: str = SPLIT, jobs: int = 1, user: str = "alice"
    ) -> Cluster:
        suffix = ".$(Process)" if jobs > 1 else ""
        description = (
            f"executable = job.sh\noutput = out{suffix}\nerror = err{suffix}\nlog = {iwd}.log\n"
            f'+DESIRED_Sites = "{site}"\n{commands}\nqueue {jobs}\n'
        )
        ids = self.ap.run("env", "-C", iwd, "condor_submit", "-terse", "-", user=user, stdin=description)
        return Cluster(self.ap, user, ids.split(".")[0], iwd)

    def slots(self, constraint: str = "PartitionableSlot && CondorHooksReady isnt undefined") -> list[Ad]:
        return _ads(self.ap.run("condor_status", "-json", "-constraint", constraint))

    def allocations(self) -> list[str]:
        """The ids of the Slurm jobs that are pending or running."""
        return self.login.run("squeue", "-h", "-t", "PD,R", "-o", "%i").split()

    def bridge_log(self) -> str:
        return self.bridge.path(BRIDGE_LOG).read_text(errors="replace")

    def status(self) -> Ad:
        return dict(json.loads(self.bridge.run("condor-hooks", "status", "DEMO", "--json"))[0])

    def wait_for_note(self, text: str, node_type: str = "DEFAULT") -> str:
        """Wait until the provisioner's note on a node type has this text, and return the note."""

        def noted() -> str:
            (note,) = (entry["note"] for entry in self.status()["node_types"] if entry["name"] == node_type)
            return str(note) if text in note else ""

        return wait_for(f"the note {text!r}", noted)

    def decisions(self, since: float = 0.0) -> list[Ad]:
        return [
            decision
            for decision in _ads(self.bridge.run("condor-hooks", "decisions", "--json"))
            if decision["time"] >= since
        ]

    def hold_nodes(self, held: bool = True) -> None:
        """Keep an allocation on each isolated node whatever the demand, or go back to following it."""
        knobs = "CONDOR_HOOKS_SITE_DEMO_POLICY = fixed\nCONDOR_HOOKS_SITE_DEMO_ALLOCATIONS = 2\n"
        self.bridge.write("/etc/condor/config.d/95-held.conf", knobs if held else "")
        self.configure()
        if held:
            self.settle()

    def configure(self, knobs: str = "", /, **site_knobs: object) -> None:
        """Replace what was configured here before, and wait until the bridge daemon has taken it."""
        for name, value in site_knobs.items():
            knobs += f"\nCONDOR_HOOKS_SITE_DEMO_{name} = {value}"
        self.bridge.write("/etc/condor/config.d/99-experiment.conf", knobs + "\n")
        self.bridge.run("condor-hooks", "check", "--knobs")
        before = self.bridge_log().count("Configuration read")
        self.bridge.run("condor_reconfig")
        wait_for("the reconfiguration", lambda: self.bridge_log().count("Configuration read") > before)

    def settle(self, nodes: int = 2, timeout: float = PATIENCE) -> list[Ad]:
        """Wait until exactly this many split slots exist, all ready and in allocations that still run.

        The collector may still show a node as ready that is testing new knobs, so the bridge daemon has to agree.
        """
        slot_list, began = self.bridge.path(SLOT_LIST), time.time()

        def settled() -> list[list[Ad]]:
            if not slot_list.exists() or slot_list.stat().st_mtime <= began:
                return []
            closed = {slot.batch_id for slot in codec.read(SlotList, slot_list).slots if slot.problem}
            slots, running = self.slots(), {*self.allocations()}
            good = [slot for slot in slots if slot["CondorHooksReady"] and slot["CondorHooksBatchId"] in running]
            return [slots] if len(good) == len(slots) == nodes and running.isdisjoint(closed) else []

        return wait_for(f"{nodes} ready split slots", settled, timeout)[0]

    def renew_allocations(self, nodes: int = 2) -> list[Ad]:
        """Replace the allocations, so that settings which a node reads at its start take effect."""
        self.login.run("scancel", "--user=hpcuser")
        return self.settle(nodes)


def _ads(text: str) -> list[Ad]:
    return list(json.loads(text, strict=False)) if text.strip() else []
