"""A job is kept to its share of a node, and no neighbour's excess spoils its result."""

import os
import sys

import pytest
from jobs import EVICTED, HELD, TERMINATED
from processes import wait_for

CPUS = f"{sys.executable} -c 'import os; print(*sorted(os.sched_getaffinity(0)))'"


def test_jobs_get_different_cpus_and_one_that_leaves_its_own_is_brought_back(bridge):
    cpus = sorted(os.sched_getaffinity(0))
    assert len(cpus) > 1, "this test needs two cores"
    bridge.start()
    first = bridge.gated(before=f"{CPUS} >own")
    first.running()
    escape = f"taskset -pc {','.join(map(str, cpus))} $$ >/dev/null\n"
    second = bridge.submit(f'own=$({CPUS}); {escape}until [ "$({CPUS})" = "$own" ]; do sleep 0.2; done; echo $own')
    second.wait()
    first.finish()
    assert {first.read("own"), second.read()} == {f"{cpus[0]}\n", f"{cpus[1]}\n"}
    assert len(bridge.submit(CPUS, RequestCpus=2).wait().read().split()) == 2


@pytest.mark.parametrize("where", ["big", "/tmp/big", "/var/tmp/big"])
def test_a_job_far_over_its_request_disk_is_held(bridge, where):
    job = bridge.start().submit(f"head -c 30M /dev/zero >{where}; sleep 600", RequestDisk=1024).wait(HELD)
    assert "gone over its disk limit of 1 megabytes" in job.hold_reason and "Raise request_disk" in job.hold_reason


def test_enforce_disk_false_lets_it_run_while_there_is_room(bridge):
    job = bridge.start(ENFORCE_DISK="false").gated(before="head -c 30M /dev/zero >/tmp/big", RequestDisk=1024)
    job.running()
    bridge.outlast(3)
    job.finish()


FILLERS = {
    "a file": "cat /dev/zero >big; sleep 0.33; rm big",
    "a removed file": "exec 3>big; rm big; cat /dev/zero >&3; sleep 0.33; exec 3>&-",
}


@pytest.mark.parametrize("filler", FILLERS)
def test_a_job_that_fills_the_scratch_space_for_a_moment_spoils_no_neighbours_output(small_disks, bridge, filler):
    small_disks.resize(bridge.folder / "scratch/cn1", "200m")
    bridge.start(ENFORCE_DISK="false")
    # It ignores a write that fails, as many programs do.
    neighbour = bridge.gated()
    script = f"echo >>{neighbour.marks}.starts; until [ -e {neighbour.marks}.gate ]; do\n"
    writer = bridge.submit(script + "head -c 5000 /dev/zero >new || echo lost >>$0.lost; rm new; done; ls *.lost; true")
    neighbour.running(), wait_for(lambda: len(neighbour.marks.with_suffix(".starts").read_text()) == 5, "the writer")
    offender = bridge.submit(f"{FILLERS[filler]}; sleep 600").wait(HELD, reruns=True)
    assert "scratch space ran short" in offender.hold_reason and "Raise request_disk" in offender.hold_reason
    neighbour.open()
    for job in (writer, neighbour):
        job.wait(reruns=True)
    assert (writer.read(), writer.count(TERMINATED), neighbour.read()) == ("", 1, "done on cn1\n")


def test_a_job_whose_writes_may_have_failed_stops_at_once_and_reruns(small_disks, bridge):
    job = bridge.start().gated()
    job.running()
    with bridge.full_disk("scratch/cn1"):
        job.wait(EVICTED)
    job.running(2)
    job.finish(starts=2)
