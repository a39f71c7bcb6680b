"""SHRINK, with a scripted Slurm whose answers are those of version 24.11."""

import subprocess

import pytest
import samples
from scripted_site import Site
from test_accounting import APRIL, entry

from condor_hooks.accounting import usage
from condor_hooks.common.errors import Error
from condor_hooks.provision.budget import part_name
from condor_hooks.provision.records import Charge
from condor_hooks.testbed.bench import provision as bench

HOUR = 3600
KNOBS = {"NODES": 3, "SHRINK": "true", "BUDGET": 100000}


class Slurm(Site):
    """One allocation has run for an hour on cn08 to cn10. Its batch script is on cn09."""

    def __init__(self, folder, **knobs):
        self.hosts, self.updates, self.refusal, self.obeys = ["cn08", "cn09", "cn10"], [], "", True
        self.shown_state = "RUNNING"
        super().__init__(folder, 1, **{**KNOBS, **knobs})
        self.cycle()
        self.start_all(busy=True)
        (self.name,), self.idle = self.allocations, 0
        self.report(seen=3, alive=3, cores=144)
        self.clock.now = self.allocation.started + HOUR - 10

    @property
    def allocation(self):
        return self.allocations[self.name]

    def report(self, **changes):
        self.seen[self.name] = self.seen[self.name]._replace(**changes)
        assert self.cycle() == ""

    def run(self, argv):
        argv = [*argv]
        if argv[0] == "scontrol" and "job" in argv:
            hosts = "cn[08-10]" if len(self.hosts) == 3 else ",".join(self.hosts)
            text = f"Welcome\nJobId=1 JobState={self.shown_state} ReqNodeList=(null) NodeList={hosts} BatchHost=cn09"
            return subprocess.CompletedProcess(argv, 0, f"{text} NumCPUs={48 * len(self.hosts)}\n", "")
        if argv[:2] == ["scontrol", "update"]:
            self.updates.append(argv[2:])
            if self.obeys and not self.refusal:
                self.hosts = argv[3].removeprefix("NodeList=").split(",")
            return subprocess.CompletedProcess(argv, int(bool(self.refusal)), "", self.refusal)
        return super().run(argv)


def test_an_idle_node_is_closed_first_and_given_back_once_it_has_left(tmp_path):
    slurm = Slurm(tmp_path)
    slurm.report(idle_hosts={"cn08": 600, "cn10": 599})
    assert (slurm.allocation.closed_hosts, slurm.updates) == (["cn08"], [])
    slurm.report(idle_hosts=None, gone_hosts=["cn08"], alive=2)
    slurm.cycle(3)
    assert slurm.updates == [["JobId=1", "NodeList=cn09,cn10"]]
    last = slurm.operator.status().decisions[-1]
    assert (last.action, last.reason) == ("shrink", "it gives back 1 of its 3 nodes, and keeps 96 cores")


def test_neither_the_batch_host_nor_a_host_that_slurm_does_not_list_is_touched(tmp_path):
    slurm = Slurm(tmp_path)
    slurm.report(idle_hosts={"cn09": 600, "other": 600})
    slurm.report(gone_hosts=["cn09", "other"])
    assert (slurm.allocation.closed_hosts, slurm.updates) == (None, [])


@pytest.mark.parametrize("knobs", [{"SHRINK": "false"}, {"ALLOCATIONS": 1}, {"POLICY": "fixed", "ALLOCATIONS": 1}])
def test_idle_nodes_stay_open_without_the_knob_and_where_empty_allocations_are_held(tmp_path, knobs):
    slurm = Slurm(tmp_path, **knobs)
    slurm.report(idle_hosts={"cn08": 600})
    assert not slurm.allocation.closed_hosts


def test_each_node_is_charged_until_it_is_given_back_also_across_a_restart(tmp_path):
    slurm = Slurm(tmp_path)
    slurm.report(gone_hosts=["cn08"], alive=2)
    slurm.restart()
    slurm.clock.now += HOUR - 10
    slurm.report(gone_hosts=["cn08", "cn10"], alive=1)
    assert (slurm.allocation.cores, slurm.allocation.price.rate) == (48, 48)
    slurm.clock.now += HOUR - 10
    slurm.queue = dict.fromkeys(slurm.queue, "COMPLETED")
    slurm.cycle(2)
    situation = slurm.operator.status().situation
    assert situation.spent == situation.tally.before + situation.tally.after == 48 * (1 + 2 + 3) * HOUR
    assert [size.cores for size in situation.sizes.values()] == [144]


def test_a_node_that_went_just_before_a_crash_is_charged_once(tmp_path):
    slurm = Slurm(tmp_path)
    before = slurm.allocation
    slurm.report(gone_hosts=["cn08"], alive=2)
    slurm.allocations[slurm.name] = before
    slurm.restart()
    slurm.cycle(2)
    assert [charge.cores for charge in slurm.charges.values()] == [48]
    assert (slurm.allocation.cores, len(slurm.updates)) == (96, 1)


def test_the_falling_counts_of_a_job_that_completes_are_not_believed(tmp_path):
    slurm = Slurm(tmp_path)
    slurm.shown_state, slurm.hosts = "COMPLETING", ["cn09", "cn10"]
    slurm.report(gone_hosts=["cn10"])
    assert (slurm.allocation.cores, slurm.charges, slurm.updates) == (144, {}, [])


@pytest.mark.parametrize(("refusal", "words"), [("Access/permission denied", "denied"), ("", "but keeps cn08")])
def test_where_slurm_keeps_a_node_it_is_still_charged_and_no_other_is_closed_for_an_hour(tmp_path, refusal, words):
    slurm = Slurm(tmp_path)
    slurm.refusal, slurm.obeys = refusal, False
    slurm.report(gone_hosts=["cn08"], alive=2)
    slurm.report(idle_hosts={"cn10": 600})
    assert (slurm.allocation.cores, slurm.allocation.closed_hosts, len(slurm.updates)) == (144, None, 1)
    assert "it cannot SHRINK: " in slurm.note and words in slurm.note
    slurm.refusal, slurm.obeys = "", True
    slurm.clock.now += HOUR
    slurm.cycle()
    assert slurm.allocation.cores == 96 and "SHRINK" not in slurm.note


@pytest.mark.parametrize("knobs", [{"BATCH_SYSTEM": "pbs"}, {"LAUNCHER": "mpiexec"}])
def test_the_knob_needs_slurm_and_its_own_launcher(knobs):
    with pytest.raises(Error, match="SHRINK = 'true': expected false"):
        samples.site(**KNOBS, **knobs)


def test_the_hours_of_nodes_that_were_given_back_go_to_the_users_of_their_allocation():
    charges = {
        ("MN", name): Charge("DEFAULT", 8, APRIL, APRIL + HOUR) for name in ("0123abcd", part_name("0123abcd", 2))
    }
    query = usage.UsageQuery("month", ["vo"], APRIL, APRIL + 24 * HOUR)
    (hours,) = usage.tabulate([entry()], charges, lambda _: "cms", query).values()
    assert hours.allocated == 16


def test_allocations_that_shrink_waste_fewer_hours_and_finish_as_many_jobs():
    whole, shrunk = (bench.replay("bursty", 1, 12, NODES=6, MAX_CORES=576, SHRINK=knob) for knob in (False, True))
    assert shrunk.allocated < 0.95 * whole.allocated and shrunk.finished == whole.finished and not shrunk.evicted
