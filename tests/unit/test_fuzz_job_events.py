"""What a job on a connected node can send to its starter's wrapper."""

import os

import classad2
from fuzzing import encoded, fuzzed

from condor_hooks.agent import processes
from condor_hooks.agent.connected.claim import Claim
from condor_hooks.agent.connected.job_tracker import JobTracker
from condor_hooks.agent.connected.setup import Setup
from condor_hooks.agent.connected.starter_folder import StarterFolder, open_fifo, read_waiting
from condor_hooks.agent.limits.scratch import ScratchWatcher
from condor_hooks.protocol.messages import EXITED, HOLD, SIGNALLED, STOPPED

SETTINGS = Setup([], [], "", {}, 1000, False, False, 60, "none")
EVENTS = ["started", "evicted", "prepared", "ended 0 5 100", "ended -9 5 100", "unstartable 2 /bin/job"]


@fuzzed
def test_events_change_only_the_jobs_own_outcome_and_stay_text_in_its_hold(cases, tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "kill", list)  # The children of this process are not a job's.
    monkeypatch.setattr("condor_hooks.agent.limits.memory.oom_kills", int)
    (tmp_path / "notes").mkdir()
    watcher, holds = ScratchWatcher(str(tmp_path), attachable=True), open_fifo(str(tmp_path / "holds"))
    watcher.pipe.close()
    os.waitpid(watcher.pid, 0)
    folder = StarterFolder(str(tmp_path), SETTINGS, str(tmp_path / "dir_1"))
    machine = 'Name = "slot1_1@node"\nCpus = 1\nTotalCpus = 1\nMemory = 100\nDisk = 1024\n'
    (tmp_path / "dir_1/starter/machine.ad").write_text(machine)
    (tmp_path / "dir_1/starter/job.ad").write_text('Owner = "alice"\n')
    for case in cases:
        claim = Claim(str(tmp_path), SETTINGS, folder, set(), set(), [])
        lines = [" ".join(map(case.near, case.choice(EVENTS).split())) for _ in range(case.randint(1, 4))]
        data = encoded("\n".join([*lines, ""]))
        os.write(folder.events, (case.garble(data) if case.sometimes() else data)[: 1 << 15])
        claim.follow(folder.read_events())
        told = read_waiting(holds).decode("ascii").splitlines()
        claim.close([])
        os.close(claim.samples)
        read_waiting(holds)

        tracker = JobTracker(str(tmp_path / "notes"), float)
        tracker.read_notes()
        (job,) = tracker.to_report().values()
        cases.reach(job.outcome.kind)
        assert job.identity == {"Owner": "alice"} and job.outcome.kind in (EXITED, SIGNALLED, HOLD, STOPPED)
        assert len(told) == (3 if job.outcome.kind == HOLD else 0)
        if told:
            hold = classad2.parseOne(told[1])["CondorHooksHold"]
            assert {*hold} == {"Time", "SubCode", "Reason"} and hold["Reason"] == job.outcome.reason
    cases.expect(EXITED, SIGNALLED, HOLD, STOPPED)
