"""The nodes and attempts of a site, as the bridge daemon follows them."""

import sqlite3
import threading

import pytest
from samples import NODE, Clock, allocate, change_allocation, site_state

from condor_hooks.bridge.attempts import Attempt, AttemptLost
from condor_hooks.bridge.store import Store
from condor_hooks.bridge.uids import UidPool
from condor_hooks.bridge.wakes import PLACES
from condor_hooks.common.errors import Error, Refused, StoreError
from condor_hooks.hook.calls import Request
from condor_hooks.protocol.capabilities import AgentInfo
from condor_hooks.protocol.layout import NodeId
from condor_hooks.protocol.messages import Blob, Order, Orders, Outcome, Progress, Report, Resources, ServiceOrders
from condor_hooks.provision.suspensions import Suspensions

CN1, CN2 = NodeId("0123abcd", "cn1"), NodeId("0123abcd", "cn2")
UID, ATTEMPT, INPUT = 1900000000, "a" * 24, Blob(1024, 7)
BEGIN = Request("begin", ATTEMPT, "ap#1.0#0", share=Resources(3, 1024))
DONE = Report(NODE, 0, {ATTEMPT: Progress(outcome=Outcome("exited", output=INPUT))})


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def start(tmp_path, clock):
    return lambda run: site_state(tmp_path, clock, run)


@pytest.fixture
def state(start):
    state = start(1)
    allocate(state, CN1.allocation, nodes=2)
    state.nodes.apply_report(CN1, Report(NODE, 0, {}))
    state.attempts.begin(str(CN1), UID, BEGIN)
    state.attempts.announce(UID, ATTEMPT, 0, INPUT)
    return state


def test_a_restart_keeps_everything_and_its_orders_are_newer(state, start):
    (before,) = state.nodes.take_orders()[0]
    again = start(2)
    ((after, orders),) = again.nodes.take_orders()[0].items()
    assert orders == Orders({ATTEMPT: Order(INPUT)})
    assert int(after.rpartition("/")[2]) > int(before.rpartition("/")[2])
    assert again.nodes.slots() == state.nodes.slots()


def test_a_result_outlives_a_restart_and_its_node(state, start):
    state.nodes.apply_report(CN1, DONE)
    change_allocation(state, CN1.allocation, ended="ended")
    state.nodes.tend(0)
    again = start(2)
    assert again.attempts.find(UID, ATTEMPT).progress.outcome.output == INPUT
    assert not again.nodes.release(CN1.allocation)


def test_a_result_from_a_node_that_was_given_up_is_discarded(state):
    state.nodes.tend(301)
    state.nodes.apply_report(CN1, DONE)
    with pytest.raises(AttemptLost, match="silent"):
        state.attempts.find(UID, ATTEMPT)
    assert [orders.leave for orders in state.nodes.take_orders()[0].values()] == [True]


def test_the_hooks_of_a_lost_node_wait_for_their_turns_and_keep_its_slot(state, clock, monkeypatch):
    woken = []
    monkeypatch.setattr(Attempt, "wake_hook", lambda attempt: woken.append(attempt.name))
    for number in range(PLACES):
        state.attempts.wakes.add(str(number), lambda: None)
    state.nodes.by_name[str(CN1)].lose("it is silent")
    clock.now += 3600
    assert woken == [] and len(state.nodes.slots()) == 1
    state.attempts.wakes.tend()
    assert woken == [ATTEMPT]


def test_a_suspended_node_takes_no_jobs_and_is_kept_until_its_lease_is_over(state, clock):
    suspensions = Suspensions(clock)
    suspensions.names = frozenset([CN1.allocation])
    clock.now += 7400
    state.nodes.tend(7400, suspensions)
    assert [slot.problem for slot in state.nodes.slots()] == ["the batch system has suspended its allocation"]
    clock.now += 200
    state.nodes.tend(200, suspensions)
    with pytest.raises(AttemptLost, match="longer than its lease"):
        state.attempts.find(UID, ATTEMPT)


def test_a_silent_node_is_given_up_only_once_the_batch_system_has_been_asked(state, clock):
    suspensions = Suspensions(clock)
    clock.now += 301
    state.nodes.tend(301, suspensions)
    assert state.nodes.alive() and suspensions.is_wanted
    with suspensions.asking():
        clock.now += 1
    state.nodes.tend(1, suspensions)
    assert not state.nodes.alive() and not suspensions.is_wanted


def test_a_result_counts_only_from_the_attempts_own_node(state):
    state.nodes.apply_report(CN2, DONE)
    assert state.attempts.find(UID, ATTEMPT).progress.outcome is None


def test_time_without_a_link_is_not_silence_until_the_lease_is_over(state, clock):
    clock.now += 7400
    state.nodes.tend(0)
    assert [slot.problem for slot in state.nodes.slots()] == [""]
    clock.now += 200
    state.nodes.tend(0)
    with pytest.raises(AttemptLost, match="longer than its lease"):
        state.attempts.find(UID, ATTEMPT)


def test_orders_are_written_again_only_if_the_node_has_missed_them(state, clock):
    (name,) = state.nodes.take_orders()[0]
    clock.now += 30
    state.nodes.apply_report(CN1, Report(NODE, int(name.rpartition("/")[2]), {ATTEMPT: Progress()}))
    assert state.nodes.take_orders() == ({}, [])
    state.nodes.apply_report(CN1, Report(NODE, 0, {}))
    assert len(state.nodes.take_orders()[0]) == 1


def test_an_attempt_without_a_hook_is_dropped_with_its_files(state):
    state.attempts.check_hooks()
    orders, obsolete = state.nodes.take_orders()
    assert ([*orders.values()], obsolete) == ([Orders({})], [CN1.input(ATTEMPT), CN1.output(ATTEMPT)])


def test_blocks_of_uids_never_overlap_and_a_freed_one_rests():
    uids = UidPool(range(1000, 1010))
    assert [uids.take(4, "a"), uids.take(2, "b")] == [1000, 1004]
    uids.give_back(1000, 4)
    assert [uids.take(3, "c"), uids.take(3, "d")] == [1006, 1000]
    with pytest.raises(Error, match="JOB_UIDS has no room"):
        uids.take(2, "e")


def test_state_of_a_later_format_is_refused_and_left_alone(tmp_path):
    Store(tmp_path / "state").write("PRAGMA user_version = 2")
    for _ in range(2):
        with pytest.raises(Error, match="has format 2"):
            Store(tmp_path / "state")


def test_a_node_has_room_for_what_its_attempts_leave(state):
    (nodes,) = state.nodes.summaries().values()
    assert (nodes.rooms, nodes.busy, nodes.worked) == ([(Resources(4, 8000), Resources(3, 1024))], True, True)


def test_a_draining_node_leaves_only_once_it_is_empty(state, clock):
    state.allocations[CN1.allocation] = state.allocations[CN1.allocation]._replace(draining="surplus")
    clock.now += 10
    state.nodes.tend(0)
    assert [slot.problem for slot in state.nodes.slots()] == ["its allocation is draining"]
    assert state.nodes.summaries()[CN1.allocation].alive == 1
    state.attempts.end(UID, ATTEMPT, "")
    state.nodes.tend(0)
    assert [orders.leave for orders in state.nodes.take_orders()[0].values()] == [True]


def test_time_in_which_no_job_could_come_is_not_idleness(state, clock):
    state.attempts.end(UID, ATTEMPT, "")
    clock.now += 1000
    state.outage = "the link is down"
    state.nodes.tend(0)
    clock.now += 5
    assert state.nodes.summaries()[CN1.allocation].idle_for == 5


def test_a_connected_node_has_no_slot_on_the_bridge_and_outlives_the_lease(start, clock):
    state = start(1)
    allocate(state, CN1.allocation, connected=True)
    state.nodes.apply_report(CN1, Report(NODE, 0, {}))
    clock.now += 10**5
    state.outage = "the link is down"
    state.nodes.tend(0)
    assert (state.nodes.slots(), state.nodes.summaries()[CN1.allocation].alive) == ([], 1)


# The life of an attempt, its node and its allocation. Each step may be repeated, as its caller would after a failure.
LIFE = [
    lambda state: state.nodes.apply_report(CN1, Report(NODE, 0, {})),
    lambda state: state.attempts.begin(str(CN1), UID, BEGIN),
    lambda state: state.attempts.announce(UID, ATTEMPT, 0, INPUT),
    lambda state: state.attempts.announce(UID, ATTEMPT, 1, INPUT),
    lambda state: state.attempts.stop(UID, ATTEMPT),
    lambda state: state.nodes.apply_report(CN1, DONE),
    lambda state: state.attempts.end(UID, ATTEMPT),
    lambda state: state.nodes.by_name[str(CN1)].lose("it is silent"),
    lambda state: change_allocation(state, CN1.allocation, ended="it is over"),
    lambda state: state.nodes.release(CN1.allocation),
]


def believed(state):
    nodes = state.nodes.by_name.values()
    attempts = [attempt for node in nodes for attempt in state.attempts.on(node).values()]
    uids = sum(state.uids.owner(uid) is not None for uid in range(UID, UID + 100))
    return [node.record for node in nodes], [(attempt.record, attempt.finished.is_set()) for attempt in attempts], uids


@pytest.mark.parametrize("failing", range(len(LIFE)))
def test_a_change_that_cannot_be_stored_has_not_happened_and_succeeds_later(start, failing):
    state = start(1)
    allocate(state, CN1.allocation)
    for number, step in enumerate(LIFE):
        if number == failing:
            before = believed(state)
            state.store.write("PRAGMA query_only = true")
            with pytest.raises(StoreError, match="readonly"):
                step(state)
            assert believed(state) == before and state.store.problem
            state.store.write("PRAGMA query_only = false")
        step(state)
        assert believed(state) == believed(start(2))
    assert believed(state) == ([], [], 0)


def test_a_change_that_the_lifecycle_lacks_is_refused(state):
    node = state.nodes.by_name[str(CN1)]
    node.lose("it is silent")
    change_allocation(state, CN1.allocation, draining="surplus")
    with pytest.raises(ValueError, match=r"LOST to NodeState\.USED"):
        node.update(node.record._replace(lost=""))
    with pytest.raises(ValueError, match=r"DRAINING to AllocationState\.QUEUED"):
        change_allocation(state, CN1.allocation, draining="")


def test_the_main_thread_gets_the_last_answer_while_the_state_thread_waits(state):
    answers, disk = iter(range(3)), threading.Semaphore()

    def question():
        with disk:
            return next(answers)

    assert state.peek(question) == 0
    with disk:
        assert [state.peek(question), state.peek(question)] == [0, 0]
    state.call(int)
    assert [state.peek(question), state.peek(question)] == [1, 2]


def test_an_agent_is_told_only_what_it_can_do_also_after_a_restart(state, start):
    state.nodes.apply_report(CN2, Report(NODE, 0, {}, agent=AgentInfo("9.1", [])))
    again, services = start(2), ServiceOrders("run", None, None)
    again.nodes.order_services({CN1: services, CN2: services})
    orders = {path.split("/")[1]: orders.services for path, orders in again.nodes.take_orders()[0].items()}
    assert orders == {"cn1.orders": services, "cn2.orders": None}
    assert [slot.attributes["CondorHooksAgentVersion"] for slot in again.nodes.slots()] == ['"0.1.0"', '"9.1"']


def test_what_an_agent_has_not_understood_is_logged_once(state, caplog):
    for _ in range(2):
        state.nodes.apply_report(CN1, Report(NODE, 0, {}, orders_problem="it ignored Orders.streams"))
    assert caplog.text.count("it ignored Orders.streams") == 1


@pytest.mark.parametrize("agent", [AgentInfo('1"\nSTART = true', []), AgentInfo("1", ["x"] * 10000)])
def test_a_report_with_an_impossible_agent_is_refused(state, agent):
    with pytest.raises(Refused, match="agent"):
        state.nodes.apply_report(CN2, Report(NODE, 0, {}, agent=agent))


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(b"no database" * 1000),
        lambda path: path.write_bytes(path.read_bytes()[:5000]),
        lambda path: path.write_bytes(path.read_bytes()[:4096] + b"\xff" * 8192),
        *(
            lambda path, statement=statement: sqlite3.connect(path, isolation_level=None).execute(statement)
            for statement in (
                "DROP TABLE records",
                "UPDATE records SET body = substr(body, 1, 20)",
                "UPDATE records SET body = NULL",
                "DELETE FROM records WHERE kind = 'MN.node'",
                "DELETE FROM records WHERE kind = 'MN.allocation'",
            )
        ),
    ],
)
def test_a_damaged_store_is_refused_with_what_to_do(state, tmp_path, clock, damage):
    (tmp_path / "copy").mkdir()
    state.store.write("VACUUM INTO ?", str(tmp_path / "copy/state"))
    damage(tmp_path / "copy/state")
    with pytest.raises(Error, match=r"copy/state is damaged .*restore it from a backup, or move") as raised:
        site_state(tmp_path / "copy", clock)
    assert not isinstance(raised.value, StoreError)


def test_the_main_thread_gets_an_exception_only_once(state):
    questions = iter([lambda: 1 / 0, int])

    def question():
        return next(questions)()

    with pytest.raises(ZeroDivisionError):
        state.peek(question)
    assert state.peek(question) == 0


def test_a_silent_node_that_could_not_be_given_up_is_given_up_later(state):
    state.store.write("PRAGMA query_only = true")
    state.nodes.tend(301)
    assert len(state.nodes.alive()) == 1
    state.store.write("PRAGMA query_only = false")
    state.nodes.tend(0)
    assert state.nodes.alive() == []


@pytest.mark.parametrize(
    ("seen", "expected"), [(7 << 32, [(7 << 32) + 1, (7 << 32) + 2]), (2**62, [(1 << 32) + 1, (1 << 32) + 2])]
)
def test_orders_are_numbered_above_any_that_the_node_has_seen_unless_that_is_impossible(state, seen, expected):
    state.nodes.apply_report(CN1, Report(NODE, seen, {}))
    first = [*state.nodes.take_orders()[0]]
    state.attempts.stop(UID, ATTEMPT)
    assert [int(name.rpartition("/")[2]) for name in (*first, *state.nodes.take_orders()[0])] == expected
