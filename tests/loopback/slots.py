"""A stand-in for the supervisor, its startds and the schedd: it runs idle jobs on the slots that the daemon lists."""

import contextlib
import itertools
import json
import os
import shutil
import subprocess
import time

from jobs import HELD, TERMINATED, format_ad
from processes import write_program
from starter import Starter

from condor_hooks.common.daemon import PACKAGE
from condor_hooks.slots import folder


class Node:
    """The folder of one slot, laid out as the supervisor does it, and the starters there."""

    def __init__(self, bridge, slot):
        self.slot, self.host, self.name = slot, slot["node"]["host"], name_of(slot)
        self.path = bridge.folder / "state" / "slots" / self.name
        self.folder = bridge.view(self.path)
        self.uids = range(slot["first_uid"], slot["first_uid"] + slot["description"]["cpus"])
        self.starters = []
        shutil.rmtree(self.folder, ignore_errors=True)
        for name in ("execute", "evictions", *(f"hooks/{uid}" for uid in self.uids)):
            (self.folder / name).mkdir(parents=True)
        for uid in self.uids:
            os.mkfifo(self.folder / "hooks" / str(uid) / "bell")
        state = bridge.folder / "state"  # No fork server listens there, since only root can be one.
        for name, text in folder.scripts(self.path, PACKAGE.parent, state / "bridge/socket", state / "none").items():
            write_program(self.folder / name, text)
        self.name_startd()

    def name_startd(self):
        """This process stands for each startd, under a start time that is new every time."""
        (self.folder / "pid").write_text(f"{os.getpid()} {time.monotonic_ns()}\n")

    def takes(self, job):
        free = len(self.uids) - sum(starter.job.ad["RequestCpus"] for starter in self.starters)
        wanted = job.next in (None, self.host) and (job.first in (None, self.host) or job.nodes)
        return wanted and (job.despite_problem or not self.slot["problem"]) and job.ad["RequestCpus"] <= free

    def start(self, job):
        uid = min({*self.uids} - {starter.uid for starter in self.starters})
        job.is_idle = job.despite_problem = job.is_cut_off = False
        job.nodes.append(self.host)
        job.starter = Starter(self, job, uid)
        self.starters.append(job.starter)
        job.starter.start()


class Pool:
    def __init__(self, bridge):
        self._bridge, self._lists = bridge, {"idle_jobs": "", "queued_jobs": "", "job_places": ""}
        self.nodes, self.jobs, self.job_numbers = {}, [], itertools.count(1)
        for name in self._lists:
            (bridge.folder / name).touch()
        (bridge.folder / "held_jobs").touch()  # for tests to fill

    def step(self):
        listed = {name_of(slot): slot for slot in self._bridge.slots()}
        for name in listed.keys() - self.nodes.keys():
            with contextlib.suppress(OSError, subprocess.CalledProcessError):  # on a full disk
                self.nodes[name] = Node(self._bridge, listed[name])
        for name, node in [*self.nodes.items()]:
            node.slot = listed.get(name) or {**node.slot, "problem": "it is shutting down"}
            node.starters = [starter for starter in node.starters if starter.is_alive()]
            if name not in listed:
                for starter in node.starters:
                    starter.stop()
                if not node.starters:
                    shutil.rmtree(self.nodes.pop(name).folder, ignore_errors=True)
        for job in [job for job in self.jobs if job.is_idle]:
            if node := next((node for _, node in sorted(self.nodes.items()) if node.takes(job)), None):
                node.start(job)
        idle = "\n".join(format_ad({**job.ad, "JobCount": 1}) for job in self.jobs if job.is_idle)
        queued = [job for job in self.jobs if not (job.is_leaving or job.events[-1:] in ([TERMINATED], [HELD]))]
        lists = {"idle_jobs": idle, "queued_jobs": "".join(f"{job.ad['GlobalJobId']}\n" for job in queued)}
        lists["job_places"] = "".join(f"{job.ad['GlobalJobId']} {job.place}\n" for job in queued)
        for name, text in lists.items() - self._lists.items():
            (self._bridge.folder / f"{name}.new").write_text(text)
            (self._bridge.folder / f"{name}.new").replace(self._bridge.folder / name)
        self._lists = lists

    def reboot(self):
        """The jobs stay away until they are released, as while their shadows try to reconnect."""
        for node in self.nodes.values():
            node.name_startd()
        for job in self.jobs:
            job.is_cut_off = True
        self.kill_starters()

    def kill_starters(self):
        for starter in [job.starter for job in self.jobs if job.starter]:
            while starter.is_alive():
                starter.kill()
                starter.join(0.05)


def name_of(slot):
    return "{host}-{allocation}".format(**slot["node"])


def read_slot_list(path):
    """The file's records as plain JSON. The daemon writes it for a supervisor that may be of another version."""
    try:
        return json.loads(path.read_bytes().partition(b"\n")[2])["slots"]
    except FileNotFoundError:
        return []
