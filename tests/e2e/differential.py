"""Gives one job to an ordinary slot and to split slots, and gathers what its user sees."""

import re
import stat
from dataclasses import dataclass, field

from condor_hooks.testbed.pool import HELD, ORDINARY, SPLIT, TERMINATED

ENDING = ("ExitCode", "ExitBySignal", "ExitSignal", "NumJobCompletions", "PostExitCode")
HOLD = ("HoldReasonCode", "HoldReasonSubCode")
TREE = {"data/a.txt": "a\n", "data/sub/b.txt": "b\n", "top.txt": "top\n"}
MAKE_TREE = "mkdir -p res/sub res/empty; echo a >res/a; echo b >res/sub/b; echo top >top; echo other >other"
STEPS = """n=$(cat state 2>/dev/null || echo 0); echo run $n; mkdir -p work; echo $n >work/n; touch junk$n
echo $((n + 1)) >state; [ $n = 2 ] || exit 85; echo r >result"""


@dataclass
class Case:
    script: str
    commands: str = ""
    files: dict = field(default_factory=dict)
    expect: dict = field(default_factory=dict)  # text that these files must hold, lest all slots fail alike
    ad: dict = field(default_factory=lambda: {"ExitCode": 0})
    setup: str = ""
    reason: str = ""  # part of the split slot's hold reason
    hold_on_23: tuple = ()  # the split slot's codes, where that series leaves no way to the ordinary ones

    @property
    def held(self):
        return "HoldReasonCode" in self.ad


def submit(pool, case, node=""):
    """To the ordinary slot, unless a node is named."""
    iwd = pool.prepare({"job.sh": f"#!/bin/bash\n{case.script}\n", **case.files})
    if case.setup:
        pool.ap.shell(f"cd {iwd}; {case.setup}", user="alice")
    where = f'\nrequirements = CondorHooksNode == "{node}"' if node else "\nrequirements = true"
    # A schedd would also put the job into a larger slot that an earlier one has left.
    where += " && (TARGET.PartitionableSlot =?= true || TARGET.Cpus == RequestCpus)"
    return pool.submit_from(iwd, case.commands + where, site=SPLIT if node else ORDINARY)


def files_of(job):
    """The mode and the content of each. Two core files agree in no more than that they are not empty."""
    found = {}
    for path in job.folder.rglob("*"):
        name, is_core = re.subn(rf"^core\.{job.id}\.0$", "core.JOB", str(path.relative_to(job.folder)))
        content = path.is_file() and path.read_bytes()
        found[name] = stat.filemode(path.stat().st_mode), content[:4] if is_core else content
    return found


def seen_by_user(job, is_held, reruns=False):
    job.wait(HELD if is_held else TERMINATED, reruns=reruns)
    ad = job.held() if is_held else job.history()[0]
    # A job that is held for its output has ended.
    names = ENDING if not is_held else (*HOLD, "ExitCode") if ad["HoldReasonCode"] == 12 else HOLD
    seen = {name: ad.get(name) for name in names}
    return {**seen, "JobCoreDumped": bool(ad.get("JobCoreDumped"))}, files_of(job), ad


def compare(case, ordinary, by_node, series):
    reruns = "NumJobCompletions" in case.ad
    ad, files, _ = seen_by_user(ordinary, case.held, reruns)
    assert {key: ad[key] for key in case.ad} == case.ad
    for file, text in case.expect.items():
        assert text.encode() in files[file][1]
    if series == 23:
        ad.update(zip(HOLD, case.hold_on_23))

    for node, job in by_node.items():
        split_ad, split_files, whole_ad = seen_by_user(job, case.held, reruns)
        assert split_ad == ad
        assert split_files == files
        assert case.reason in whole_ad.get("HoldReason", "")
        assert f"@{node}-" in whole_ad["LastRemoteHost"]
