"""The provisioner against a scripted login host, for what a real Slurm cannot be made to do."""

import subprocess

import pytest
from samples import Clock

from condor_hooks import Error
from condor_hooks.batch.slurm import Slurm
from condor_hooks.provision.decide import Nodes
from condor_hooks.provision.loop import Provisioner, Shape


class Site:
    """Both the link and the tenant."""

    def __init__(self, wanted):
        self.queue, self.cancelled, self.seen, self.evicted = {}, [], {}, []
        self.squeue = self.sbatch = None  # (status, text) in place of the truth
        self.clock, self.allocations = Clock(), {}
        shape = Shape("MN", "ours-", "/d", wanted, 1, 3600, [], "python3", poll_interval=10, start_timeout=60)
        self.provisioner = Provisioner(shape, Slurm(), self, self.allocations, self, self.clock)

    def cycle(self, times=1):
        for _ in range(times):
            self.clock.now += 10
            self.provisioner.cycle()

    def start_all(self):
        for name in self.allocations:
            self.queue[f"ours-{name}"] = "RUNNING"
            self.seen[name] = Nodes(seen=1, alive=1, beating=True)

    def run(self, argv):
        status, text = 0, ""
        if argv[0] == "sbatch":
            self.queue[next(word for word in argv if word.startswith("--job-name=")).split("=")[1]] = "PENDING"
            status, text = self.sbatch or (0, f"{len(self.queue)}\n")
        elif argv[0] == "squeue":
            lines = (f"allocation|{n}|{state}|{name}|end\n" for n, (name, state) in enumerate(self.queue.items(), 1))
            status, text = self.squeue or (0, "".join(lines))
        elif argv[0] == "scancel":
            self.cancelled.append(argv[1])
            self.queue[[*self.queue][int(argv[1]) - 1]] = "CANCELLED"
        return subprocess.CompletedProcess(argv, status, text, "")

    def can_hear(self):
        return True

    def nodes(self):
        return self.seen

    def furnish(self, allocation, script):
        pass

    def drain(self, allocations):
        pass

    def evict(self, allocation, reason):
        self.evicted.append(allocation)

    def release(self, allocation):
        return True


def test_a_submission_that_reports_a_failure_but_was_queued_gives_one_allocation():
    site = Site(wanted=1)
    site.sbatch = 1, "sbatch: error: Socket timed out on send/recv operation"
    with pytest.raises(Error, match="Socket timed out"):
        site.cycle()
    site.cycle(5)
    assert len(site.queue) == 1
    assert [allocation.batch_id for allocation in site.allocations.values()] == ["1"]


def test_an_empty_listing_while_nodes_beat_changes_nothing():
    site = Site(wanted=2)
    site.cycle()
    site.start_all()
    site.squeue = 0, ""
    site.cycle(5)
    assert (len(site.queue), site.cancelled, site.evicted) == (2, [], [])


def test_one_failed_or_empty_listing_of_pending_allocations_changes_nothing():
    site = Site(wanted=2)
    site.cycle()
    site.squeue = 1, "slurm_load_jobs error"
    with pytest.raises(Error):
        site.cycle()
    site.squeue = 0, ""
    site.cycle()
    site.squeue = None
    site.cycle(3)
    assert (len(site.queue), site.cancelled, site.evicted) == (2, [], [])


def test_an_unknown_state_counts_and_a_timeout_is_replaced_but_not_cancelled():
    site = Site(wanted=2)
    site.cycle()
    site.start_all()
    first, second = site.queue
    site.queue.update({first: "NEVER_SEEN", second: "TIMEOUT"})
    site.cycle(4)
    assert (len(site.queue), site.cancelled, site.evicted) == (3, [], [second[5:]])


def test_an_allocation_whose_node_never_reports_is_cancelled():
    site = Site(wanted=1)
    site.cycle()
    site.queue.update(dict.fromkeys(site.queue, "RUNNING"))
    site.cycle(7)
    assert site.cancelled == []
    site.cycle()
    assert site.cancelled == ["1"]


def test_allocations_that_fail_at_once_are_retried_ever_more_slowly():
    site = Site(wanted=5)
    site.cycle()
    site.start_all()
    for _ in range(360):
        site.cycle()
        site.queue.update(dict.fromkeys([*site.queue][1:], "FAILED"))  # an old one runs on
    assert 10 <= len(site.queue) <= 20


def test_only_this_bridges_forgotten_allocations_are_cancelled():
    site = Site(wanted=0)
    site.queue = {"theirs-0123abcd": "RUNNING", "ours-0123abcd": "RUNNING", "ours-but-by-hand": "RUNNING"}
    site.cycle(2)
    assert site.cancelled == ["2"]
