"""The provisioner against a batch system that fails, lies or is slow."""

import subprocess

import pytest
import samples
from scripted_site import Site

from condor_hooks.provision.records import Control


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
