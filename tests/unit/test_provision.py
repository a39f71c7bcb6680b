"""The provisioner against a scripted login host, for what a real Slurm cannot be made to do."""

import contextlib
import errno
import subprocess

import pytest
import samples

from condor_hooks.backends.batch import BatchBackend
from condor_hooks.backends.slurm import Slurm
from condor_hooks.common import disk
from condor_hooks.common.errors import StoreError
from condor_hooks.protocol.messages import Resources
from condor_hooks.provision.balance import Balance
from condor_hooks.provision.budget import Budget
from condor_hooks.provision.demand import Demand, JobShape, SlotKind
from condor_hooks.provision.loop import Provisioner
from condor_hooks.provision.operator_files import OperatorFiles
from condor_hooks.provision.records import Charge, Control, NodeCapacity, NodeSummary
from condor_hooks.provision.recovery import recover
from condor_hooks.provision.tracker import ProvisionerSettings
from condor_hooks.ssh import LinkDown
from condor_hooks.testbed.bench import provision as bench

JOB = JobShape(Resources(48, 1024), 0, frozenset([SlotKind("DEFAULT", "MN")]))


class Site:
    """The login host, the nodes and the queues. Each idle job needs a whole node."""

    def __init__(self, folder, idle=0, **knobs):
        self.queue, self.cancelled, self.seen, self.evicted, self.withdrawn = {}, [], {}, [], []
        self.squeue = self.sbatch = None  # (status, text) in place of the truth
        self.unfit, self.cancels_it = "", True
        self.queues_it, self.idle, self.unseen, self.slot_samples = True, idle, [], {}
        self.clock, self.allocations, self.charges, self.operator = samples.Clock(), {}, {}, OperatorFiles(folder, "MN")
        self.knobs, self.readings = samples.site(**knobs), {}
        self.restart()

    def restart(self):
        settings = ProvisionerSettings("MN", self.knobs.limits, self.knobs.types, poll_interval=10, start_timeout=60)
        backend = BatchBackend(Slurm(), self, self, "/d")
        backend.prefix = "ours-"
        budget = Budget(self.knobs.limits.terms, self.knobs.types, self.charges, self.readings)
        self.provisioner = Provisioner(
            settings, backend, self, self, self.operator, self.allocations, budget, self.clock
        )

    def cycle(self, times=1):
        """Returns the last cycle's problem."""
        for _ in range(times):
            self.clock.now += 10
            self.seen = {name: one._replace(idle_for=one.idle_for + 10) for name, one in self.seen.items()}
            problem = self.provisioner.step()
        return problem

    def recover(self, status):
        return recover(status, status.budget_period, self.knobs.types, self.allocations, self.charges, self.readings)

    @property
    def note(self):
        return self.operator.status().notes["DEFAULT"]

    def start_all(self, busy=False):
        room = NodeCapacity(Resources(48, 96000), Resources(48 * busy))
        for name in self.allocations:
            if self.queue.get(f"ours-{name}") == "PENDING":
                self.queue[f"ours-{name}"] = "RUNNING"
                self.seen[name] = NodeSummary([room], 1, 1, True, busy, busy, 0, self.clock.now, self.clock.now + 86340)

    each, absent = staticmethod(disk.each), frozenset()

    def lstat(self, path):
        if self.absent is None:
            raise LinkDown("it does not answer")
        if path in self.absent:
            raise FileNotFoundError(errno.ENOENT, "No existe")

    def run(self, argv):
        status, text = 0, ""
        if argv[0] == "sbatch":
            if self.queues_it:
                self.queue[next(word for word in argv if word.startswith("--job-name=")).split("=")[1]] = "PENDING"
            status, text = self.sbatch or (0, f"Submitted batch job {len(self.queue)}\n")
        elif argv[0] == "squeue":
            lines = (f"allocation:{n}:{state}:{name}:end\n" for n, (name, state) in enumerate(self.queue.items(), 1))
            status, text = self.squeue or (0, "".join(lines))
        elif argv[0] == "scancel":
            self.cancelled.append(argv[1])
            if self.cancels_it:
                self.queue[[*self.queue][int(argv[1]) - 1]] = "CANCELLED"
        elif argv[0] == "tail":
            text = "python3: not found"
        return subprocess.CompletedProcess(argv, status, text, "")

    def link_problem(self):
        return ""

    def slot_problem(self, workload):
        return self.unfit

    def summaries(self):
        return self.seen

    def files(self, name, allocation):
        return {}

    def session(self):
        return contextlib.nullcontext(self)

    def write_files(self, files):
        self.withdrawn += [path.partition("/")[0] for path in files if path.endswith("/withdrawn")]
        return {}

    def release(self, name):
        self.evicted.append(name)
        self.seen.pop(name, None)
        return True

    def slots(self):
        return {"DEFAULT": Resources(48, 96000)}

    def look(self, now, held, running):
        return Demand({JOB: self.idle} if self.idle else {}, self.unseen)


@pytest.fixture
def make(tmp_path):
    return lambda idle=0, **knobs: Site(tmp_path, idle, **knobs)


def test_a_submission_that_reports_a_failure_but_was_queued_gives_one_allocation(make):
    site = make(idle=1)
    site.sbatch = 1, "sbatch: error: Socket timed out on send/recv operation"
    assert "Socket timed out" in site.cycle()
    assert site.cycle(5) == ""
    assert len(site.queue) == 1
    assert [allocation.batch_id for allocation in site.allocations.values()] == ["1"]


@pytest.mark.parametrize("queued", [True, False])
def test_without_an_id_the_name_is_sought_and_else_the_error_shows_the_output(make, queued):
    site = make(idle=1)
    site.sbatch, site.queues_it = (0, "Welcome to Cluster3\n"), queued
    assert site.cycle() == ("" if queued else "the submission printed no id, but 'Welcome to Cluster3\\n'")


def test_submissions_that_are_rejected_slow_down_and_say_why_but_never_stop(make):
    site = make(idle=5, MAX_FAILURES=2)
    site.sbatch, site.queues_it = (1, "sbatch: error: QOSMaxSubmitJobPerUserLimit"), False
    problems = [site.cycle() for _ in range(100)]
    assert 4 <= sum(map(bool, problems)) <= 12
    assert "QOSMaxSubmitJobPerUserLimit" in site.note and not site.charges
    site.sbatch, site.queues_it = None, True
    site.cycle(100)
    assert len(site.queue) == 5


@pytest.mark.parametrize("listing", ["", "allocation:1:RUNNING:{}:end\nallocation:2:RUNN"])
def test_an_empty_or_cut_listing_while_nodes_beat_changes_nothing(make, listing):
    site = make(idle=2)
    site.cycle()
    site.start_all(busy=True)
    site.squeue = 0, listing.format(*site.queue)
    site.cycle(5)
    assert (len(site.queue), site.cancelled, site.evicted) == (2, [], [])


def test_one_failed_or_empty_listing_of_pending_allocations_changes_nothing(make):
    site = make(idle=2)
    site.cycle()
    site.squeue = 1, "slurm_load_jobs error"
    assert "slurm_load_jobs error" in site.cycle()
    site.squeue = 0, ""
    site.cycle()
    site.squeue = None
    site.cycle(3)
    assert (len(site.queue), site.cancelled, site.evicted) == (2, [], [])


@pytest.mark.parametrize("running", [False, True])
def test_allocations_that_a_filter_hides_stay_counted_and_hold_back_new_ones(make, running):
    site = make(idle=1)
    site.cycle()
    if running:
        site.start_all(busy=True)
    site.squeue, site.idle = (0, ""), 5
    site.cycle(100)
    assert (len(site.queue), site.evicted) == (1, []) and "listing leaves out job 1" in site.note


def test_a_hidden_allocation_ends_when_slurm_denies_it_twice_or_its_time_is_over(make):
    site = make(idle=2, LIFETIME="1h", DRAIN_PERIOD=0)
    site.cycle()
    site.queue.update(dict.fromkeys(site.queue, "RUNNING"))
    site.cycle()
    plain, site.squeue, site.idle = site.run, (0, ""), 0
    denial = subprocess.CompletedProcess([], 1, "", "slurm_load_jobs error: Invalid job id specified")
    site.run = lambda argv: denial if "--jobs=1" in argv else plain(argv)
    assert [(site.cycle(times), len(site.allocations))[1] for times in (1, 1, 350, 10)] == [2, 1, 1, 0]


def test_a_cancellation_that_does_nothing_is_repeated_and_reported_and_frees_no_room(make):
    site = make(idle=1, IDLE_TIMEOUT=30, MAX_ALLOCATIONS=1)
    site.cycle()
    site.idle, site.cancels_it = 0, False
    site.cycle(4)
    site.idle = 1
    assert "job 1, but does not end it" in site.cycle(10)
    assert (len(site.queue), site.evicted, site.cancelled) == (1, [], ["1"] * 11)
    site.cancels_it = True
    assert site.cycle(2) == "" and [*site.queue.values()] == ["CANCELLED", "PENDING"]


def test_allocations_that_an_operator_cancels_as_they_wait_are_replaced_and_cost_nothing(make):
    site = make(idle=1, MAX_FAILURES=2)
    for count in range(1, 6):
        site.squeue = None
        site.cycle()
        assert len(site.queue) == count and "tries" not in site.note
        name = [*site.queue][-1]
        site.queue[name], site.squeue = "CANCELLED", (0, f"allocation:{count}:CANCELLED:{name}:end@5@1@1@@@@@@None@end")
        site.cycle()
    assert not site.charges


def test_allocations_that_are_cancelled_at_their_start_again_and_again_are_failures(make):
    site, notes = make(idle=1), []
    for _ in range(3):
        site.cycle()
        site.queue[[*site.queue][-1]] = "CANCELLED"
        site.cycle(2)
        notes.append([throttle.reason for throttle in site.operator.status().situation.hindrances.values()])
    assert notes[:2] == [[], []] and "fail at start-up" in notes[2][0]


def test_a_waiting_allocation_whose_files_are_purged_is_replaced_and_is_no_failure(make):
    site = make(idle=2)
    site.cycle()
    site.absent = {"reports", *(f"{name}/settings" for name in site.allocations)}  # as when it is not mounted
    site.cycle(2)
    assert [*site.queue.values()] == ["PENDING", "PENDING"]
    site.absent = {f"{next(iter(site.allocations))}/settings"}
    site.cycle(2)
    assert [*site.queue.values()] == ["CANCELLED", "PENDING", "PENDING"]
    assert not (site.charges or site.operator.status().situation.hindrances)


def test_a_filesystem_that_hangs_keeps_no_allocation_from_being_cancelled(make):
    site = make(idle=1)
    site.cycle()
    site.absent, site.idle = None, 0
    site.cycle(70)
    assert [*site.queue.values()] == ["CANCELLED"]


def test_a_suspended_allocation_is_not_overdue(make):
    site = make(idle=1)
    site.cycle()
    site.queue.update(dict.fromkeys(site.queue, "SUSPENDED"))
    site.cycle(20)
    assert site.cancelled == [] and site.provisioner.suspensions.names == {*site.allocations}


def test_a_second_job_for_one_allocation_is_cancelled(make):
    site = make(idle=1)
    site.cycle()
    (name,) = site.queue
    site.queue["twin"], site.squeue = "", (0, f"allocation:1:PENDING:{name}:end\nallocation:2:PENDING:{name}:end\n")
    site.cycle()
    assert site.cancelled == ["2"] and [allocation.batch_id for allocation in site.allocations.values()] == ["1"]


def test_an_unknown_state_counts_against_the_cap_and_a_timeout_is_replaced_but_not_cancelled(make):
    site = make(idle=1000, MAX_ALLOCATIONS=2)
    site.cycle()
    site.start_all(busy=True)
    first, second = site.queue
    site.queue.update({first: "NEVER_SEEN", second: "TIMEOUT"})
    site.cycle(4)
    assert (len(site.queue), site.cancelled, site.evicted) == (3, [], [second[5:]])


def test_an_allocation_whose_node_never_reports_is_cancelled(make):
    site = make(idle=1)
    site.cycle()
    site.queue.update(dict.fromkeys(site.queue, "RUNNING"))
    site.cycle(7)
    assert site.cancelled == []
    site.cycle()
    assert site.cancelled == ["1"]


def test_allocations_that_fail_at_start_up_back_off_then_stop_and_say_why_until_resumed(make):
    site, submitted = make(idle=1000), []
    for _ in range(1000):
        site.cycle()
        site.queue.update(dict.fromkeys(site.queue, "FAILED"))
        submitted.append(len(site.queue))
    # Ten at first, and ten before their failure was seen to be the rule, would be twenty.
    assert submitted[-1] <= 27 and submitted[50] < submitted[-1] == submitted[500]
    assert "`condor-hooks resume MN`" in site.note and "python3: not found" in site.note
    site.operator.order(Control(resumed=site.clock.now))
    site.cycle()
    assert len(site.queue) == submitted[-1] + 10


@pytest.mark.parametrize("change", [{}, {"rooms": []}], ids=["unmatched", "unfit"])
def test_allocations_in_which_no_job_starts_come_ever_more_rarely(make, change):
    site = make(idle=3, IDLE_TIMEOUT=60)
    for _ in range(720):
        site.cycle()
        site.start_all()
        site.seen = {name: nodes._replace(**change) for name, nodes in site.seen.items()}
        for name, allocation in site.allocations.items():
            if allocation.draining:
                site.queue[f"ours-{name}"] = "COMPLETED"
    assert 5 <= len(site.queue) <= 13
    assert "no job starts in them" in site.note


def test_a_pending_allocation_is_withdrawn_before_it_is_cancelled(make):
    site = make(idle=1, IDLE_TIMEOUT=30)
    site.cycle()
    site.idle = 0
    site.cycle(3)
    assert (len(site.withdrawn), site.cancelled) == (1, [])
    site.cycle()
    assert (site.cancelled, site.charges) == (["1"], {})


def test_one_that_starts_just_before_it_would_be_cancelled_drains(make):
    site = make(idle=1, IDLE_TIMEOUT=30)
    site.cycle()
    site.idle = 0
    site.cycle(3)
    site.start_all(busy=True)
    site.cycle(20)
    assert site.cancelled == [] and [bool(one.draining) for one in site.allocations.values()] == [True]


def test_nothing_is_cancelled_while_a_queue_is_out_of_sight(make):
    site = make(idle=1, IDLE_TIMEOUT=30)
    site.cycle()
    site.idle, site.unseen = 0, ["the collector lists no schedd"]
    site.cycle(20)
    assert (site.withdrawn, site.cancelled) == ([], []) and "lists no schedd" in site.note


def test_nothing_is_submitted_while_the_bridge_could_not_serve_it(make):
    site = make(idle=1)
    site.unfit = "the bridge's disk is full"
    site.cycle()
    assert not site.queue and site.note.endswith(site.unfit)


def test_an_allocation_that_ran_while_the_daemon_was_away_is_charged(make):
    site = make(idle=1)
    site.cycle(2)
    site.clock.now += 7200
    site.queue.update(dict.fromkeys(site.queue, "COMPLETED"))
    site.restart()
    site.cycle()
    assert [charge.ended - charge.started for charge in site.charges.values()] == [7210]


def test_allocations_on_the_old_cluster_are_followed_after_a_change(make):
    site = make(idle=1)
    site.cycle()
    site.knobs, plain = samples.site(CLUSTERS="beta"), site.run
    site.run = lambda argv: plain(["true"] if "--clusters=beta" in argv else argv)
    site.restart()
    site.cycle(4)
    assert (site.evicted, len(site.allocations)) == ([], 1)


def test_only_this_bridges_forgotten_allocations_are_cancelled(make):
    site = make()
    site.queue = {"theirs-0123abcd": "RUNNING", "ours-0123abcd": "RUNNING", "ours-but-by-hand": "RUNNING"}
    site.cycle(2)
    assert site.cancelled == ["2"]


def test_what_was_spent_and_decided_outlives_a_restart(make):
    site = make(idle=1, BUDGET=48 * 5, LIFETIME="4h", DRAIN_PERIOD="1h")
    site.cycle()
    site.start_all(busy=True)
    site.idle = 0
    site.cycle(360)
    site.queue.update(dict.fromkeys(site.queue, "COMPLETED"))
    site.cycle(2)
    site.restart()
    site.idle = 2
    site.cycle(2)
    assert [allocation.lifetime for allocation in site.allocations.values()] == [239 * 60]
    assert [decision.action for decision in site.operator.status().decisions] == ["submit", "end", "submit"]
    assert "the BUDGET of 240 core-hours a month is committed" in site.note


@pytest.mark.parametrize("policy", ["demand", "vacuum"])
def test_a_small_replay_keeps_its_nodes_busy_and_within_the_cap_and_the_budget(policy):
    free = bench.replay("steady", 1, nodes=12, POLICY=policy)
    assert free.useful / free.allocated > 0.95 and free.most_held == 12
    assert (
        8000 < bench.replay("steady", 1, nodes=12, POLICY=policy, BUDGET=9000, BUDGET_PERIOD="day").busiest_day <= 9000
    )


def test_the_budget_holds_when_all_but_the_status_is_lost(make):
    site = make(idle=1, BUDGET=48 * 9, LIFETIME="4h", DRAIN_PERIOD="1h")
    site.clock.now += 86400
    for _ in range(2):  # one allocation ends after an hour, and the second has run for as long
        site.queue.update(dict.fromkeys(site.queue, "COMPLETED"))
        site.idle = 1
        site.cycle(2)
        site.start_all(busy=True)
        site.idle = 0
        site.cycle(360)
    status = site.operator.status()
    last = status.situation
    assert not site.recover(status)
    site.allocations, site.charges = {}, {}
    assert [site.recover(status) for _ in range(2)] == [True, False]
    site.restart()
    site.cycle()
    before, after = (Balance(last.tally.terms, {}, one).spent for one in (last, site.operator.status().situation))
    assert before / 3600 == pytest.approx(2 * 48, rel=0.01)
    assert after == pytest.approx(before + 48 * 10)
    assert [bool(allocation.draining) for allocation in site.allocations.values()] == [True]


def test_an_allocation_that_has_just_gone_uncharged_is_not_taken_for_a_lost_one(make):
    site = make(idle=1, IDLE_TIMEOUT=30)
    site.cycle()
    site.idle = 0
    site.cycle(4)
    status = site.operator.status()
    assert status.situation.held and not (site.allocations or site.charges)
    assert not site.recover(status)


def test_an_old_charge_that_cannot_be_removed_leaves_the_spent_hours_right():
    class Full(dict):
        def __delitem__(self, name):
            raise StoreError("the disk is full")

    now = 1000 * 86400
    charges = Full(old=Charge("DEFAULT", 1, 0, 1), new=Charge("DEFAULT", 2, now - 10, now))
    budget = Budget(samples.site(BUDGET_PERIOD="year").limits.terms, {}, charges, {})
    with pytest.raises(StoreError):
        budget.count(now)
    assert budget.count(now)[0] == 20
