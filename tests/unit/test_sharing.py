"""Several sites of one bridge, and jobs that match more than one of them."""

import pytest
import samples
from test_decide import HOUR, NOW, pending

from condor_hooks.condor.ads import parse_ad
from condor_hooks.condor.clauses import Clauses
from condor_hooks.condor.pool import Pool
from condor_hooks.config import access, loading
from condor_hooks.config.earlier_sites import EarlierSites
from condor_hooks.provision import sharing
from condor_hooks.provision.decide import decide
from condor_hooks.provision.operator_files import OperatorFiles
from condor_hooks.provision.records import ProvisionerStatus, Situation, Throttle

JOBS = 'JobCount = {}\nDESIRED_Sites = "{}"\nRequestCpus = 48\nRequestMemory = 1\nRequirements = true\n\n'


class Sites:
    """Each job needs a whole node."""

    idle_for = 100

    def __init__(self, folder, monkeypatch):
        self._folder, self.queue, self.notes = folder, {"A, B, C": 5}, {}
        monkeypatch.setattr(Pool, "schedds", lambda _: ["ap"])
        monkeypatch.setattr(Pool, "_read", self._condor_q)

    def _condor_q(self, *argv):
        job = parse_ad(
            f'GlobalJobId = "a"\nJobStatus = 1\nJobUniverse = 5\nEnteredCurrentStatus = time() - {self.idle_for}'
        )
        counts = Clauses(job, job).holds(argv[-1])
        return "".join(JOBS.format(jobs, sites) for sites, jobs in self.queue.items() if counts)

    def cycle(self, order="ABC", first=None, now=NOW, began=0, **knobs):
        """The submissions of each site. `first` is what is special about the situation of A."""
        common = {name.removeprefix(samples.SITE): text for name, text in samples.KNOBS.items() if samples.SITE in name}
        config = {f"{site}_{name}": text for site in "ABC" for name, text in common.items()} | knobs
        config = {f"CONDOR_HOOKS_SITE_{name}": str(text) for name, text in config.items()}
        config |= {f"CONDOR_HOOKS_SITE_{site}_DIRECTORY": f"/gpfs/{site}" for site in "ABC"}
        bridge = loading.load({"CONDOR_HOOKS_SITES": "A B C", "CONDOR_HOOKS_STATE_DIR": str(self._folder), **config})
        bridge.daemon_dir.mkdir(parents=True, exist_ok=True)
        submitted = []
        for site in map(bridge.hpc_sites.get, order):
            queues = access.queues(site, dict, EarlierSites(bridge, site, began))
            situation = Situation(now, "running", [], 0, {}, {}, queues.slots())
            situation = situation._replace(**(first if first and site.id == "A" else {}))
            demand = queues.look(now, set(), {})
            plan = decide(site.limits, site.types, situation, demand)
            offer = demand and sharing.offer(situation, demand, plan, 0)
            status = ProvisionerStatus(now, "", situation, {}, [], {}, offer=offer)
            OperatorFiles(bridge.daemon_dir, site.id).publish(status)
            submitted.append(sum(decision.action == "submit" for decision in plan.decisions))
            self.notes[site.id] = plan.notes["DEFAULT"]
        return submitted


@pytest.fixture
def sites(tmp_path, monkeypatch):
    return Sites(tmp_path, monkeypatch)


def test_each_job_brings_one_allocation_at_the_first_site_that_it_matches(sites):
    sites.queue |= {"C, B": 2, "C": 1}
    assert sites.cycle() == [5, 2, 1]
    assert sites.notes["B"].endswith("; 5 more are left to the earlier site A")


def test_what_a_site_has_no_room_for_goes_to_the_next(sites):
    assert sites.cycle(A_MAX_ALLOCATIONS=1, B_MAX_ALLOCATIONS=3) == [1, 3, 1]


def test_a_site_that_only_spreads_its_submissions_keeps_its_jobs(sites):
    assert sites.cycle(A_MAX_SUBMISSIONS=1) == [1, 0, 0]


@pytest.mark.parametrize(
    "first",
    [
        {"order": "paused"},
        {"hindrances": {"DEFAULT": Throttle(1, "they fail")}},
        {"held": [pending(submitted=NOW - 2 * HOUR)]},
    ],
)
def test_nothing_is_left_to_a_site_that_may_not_run_it_soon(sites, first):
    assert sites.cycle(first=first, A_NODE_TYPES="DEFAULT" + ", OTHER" * ("held" in first))[1:] == [5, 0]


@pytest.mark.parametrize("knobs", [{"A_POLICY": "fixed"}, {"A_NODE_CPUS": 8}, {"A_DEMAND_CONSTRAINT": "Paying"}])
def test_nothing_is_left_to_a_site_that_would_not_count_it(sites, knobs):
    assert sites.cycle(**knobs)[1:] == [5, 0]


def test_a_job_that_has_waited_for_long_counts_wherever_it_need_not_wait_longer(sites):
    sites.idle_for = 2 * HOUR
    assert sites.cycle(B_MAX_JOB_WAIT="3h") == [5, 0, 5]


def test_a_job_without_gpus_is_not_left_to_gpu_nodes(sites):
    assert sites.cycle(A_NODE_GPUS=1, A_NODE_CPUS=96)[1:] == [5, 0]


def test_a_site_is_waited_for_at_the_start_but_not_once_it_has_fallen_silent(sites):
    assert sites.cycle("B", began=NOW - 1) == [0]
    assert sites.cycle("B", began=NOW - HOUR) == [5]
    assert sites.cycle("AB") == [5, 0]
    assert sites.cycle("B", now=NOW + HOUR) == [5]
