import pytest
from samples import NODE, Clock, bridge

from condor_hooks.bridge.attempt import Lost
from condor_hooks.bridge.roster import Roster
from condor_hooks.bridge.store import Store
from condor_hooks.bridge.uids import Uids
from condor_hooks.common.errors import Error
from condor_hooks.protocol.layout import NodeId
from condor_hooks.protocol.messages import Blob, Order, Orders, Outcome, Progress, Report, Resources
from condor_hooks.provision.records import Allocation

CN1, CN2 = NodeId("0123abcd", "cn1"), NodeId("0123abcd", "cn2")
UID, ATTEMPT, INPUT = 1900000000, "a" * 24, Blob(1024, 7)
DONE = Report(NODE, 0, {ATTEMPT: Progress(outcome=Outcome("exited", output=INPUT))})


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def start(tmp_path, clock):
    def start(run):
        settings = bridge({"CONDOR_HOOKS_STATE_DIR": "/nonexistent"})
        state = Store(tmp_path / "state")
        return Roster(settings, settings.hpc_sites["MN"], state, Uids(settings.job_uids), run, clock)

    return start


@pytest.fixture
def roster(start):
    roster = start(1)
    roster.allocations[CN1.allocation] = Allocation("DEFAULT", "MN", False, 2, 96, 86400, 7200, 0.0, "1")
    roster.hear(CN1, Report(NODE, 0, {}))
    roster.begin(str(CN1), UID, ATTEMPT, "ap#1.0#0", Resources(3, 1024))
    roster.announce(UID, ATTEMPT, 0, INPUT)
    return roster


def test_a_restart_keeps_everything_and_its_orders_are_newer(roster, start):
    (before,) = roster.take_orders()[0]
    again = start(2)
    ((after, orders),) = again.take_orders()[0].items()
    assert orders == Orders({ATTEMPT: Order(INPUT)})
    assert int(after.rpartition("/")[2]) > int(before.rpartition("/")[2])
    assert again.slots() == roster.slots()


def test_a_result_outlives_a_restart_and_its_node(roster, start):
    roster.hear(CN1, DONE)
    roster.evict(CN1.allocation, "ended")
    again = start(2)
    assert again.find(UID, ATTEMPT)[1].progress.outcome.output == INPUT
    assert not again.release(CN1.allocation)


def test_a_result_from_a_node_that_was_given_up_is_discarded(roster):
    roster.age(301, "")
    roster.hear(CN1, DONE)
    with pytest.raises(Lost, match="silent"):
        roster.find(UID, ATTEMPT)
    assert [orders.leave for orders in roster.take_orders()[0].values()] == [True]


def test_a_result_counts_only_from_the_attempts_own_node(roster):
    roster.hear(CN2, DONE)
    assert roster.find(UID, ATTEMPT)[1].progress.outcome is None


def test_time_without_a_link_is_not_silence_until_the_lease_is_over(roster, clock):
    clock.now += 7400
    roster.age(0, "")
    assert [slot.problem for slot in roster.slots()] == [""]
    clock.now += 200
    roster.age(0, "")
    with pytest.raises(Lost, match="longer than its lease"):
        roster.find(UID, ATTEMPT)


def test_orders_are_written_again_only_if_the_node_has_missed_them(roster, clock):
    (name,) = roster.take_orders()[0]
    clock.now += 30
    roster.hear(CN1, Report(NODE, int(name.rpartition("/")[2]), {ATTEMPT: Progress()}))
    assert roster.take_orders() == ({}, [])
    roster.hear(CN1, Report(NODE, 0, {}))
    assert len(roster.take_orders()[0]) == 1


def test_an_attempt_without_a_hook_is_dropped_with_its_files(roster):
    roster.call_hooks()
    orders, litter = roster.take_orders()
    assert ([*orders.values()], litter) == ([Orders({})], [CN1.input(ATTEMPT), CN1.output(ATTEMPT)])


def test_blocks_of_uids_never_overlap_and_a_freed_one_rests():
    uids = Uids(range(1000, 1010))
    assert [uids.take(4, "a"), uids.take(2, "b")] == [1000, 1004]
    uids.give_back(1000, 4)
    assert [uids.take(3, "c"), uids.take(3, "d")] == [1006, 1000]
    with pytest.raises(Error, match="JOB_UIDS has no room"):
        uids.take(2, "e")


def test_state_of_a_later_format_is_refused_and_left_alone(tmp_path):
    Store(tmp_path / "state").execute("PRAGMA user_version = 2")
    for _ in range(2):
        with pytest.raises(Error, match="has format 2"):
            Store(tmp_path / "state")


def test_a_node_has_room_for_what_its_attempts_leave(roster):
    (nodes,) = roster.nodes().values()
    assert (nodes.rooms, nodes.busy, nodes.worked) == ([(Resources(4, 8000), Resources(3, 1024))], True, True)


def test_a_draining_node_leaves_only_once_it_is_empty(roster, clock):
    roster.allocations[CN1.allocation] = roster.allocations[CN1.allocation]._replace(draining="surplus")
    clock.now += 10
    roster.age(0, "")
    assert [slot.problem for slot in roster.slots()] == ["its allocation is draining"]
    assert roster.nodes()[CN1.allocation].alive == 1
    roster.end(UID, ATTEMPT, "")
    roster.age(0, "")
    assert [orders.leave for orders in roster.take_orders()[0].values()] == [True]


def test_time_in_which_no_job_could_come_is_not_idleness(roster, clock):
    roster.end(UID, ATTEMPT, "")
    clock.now += 1000
    roster.age(0, "the link is down")
    clock.now += 5
    assert roster.nodes()[CN1.allocation].idle_for == 5


def test_a_connected_node_has_no_slot_on_the_bridge_and_outlives_the_lease(start, clock):
    roster = start(1)
    roster.allocations[CN1.allocation] = Allocation("DEFAULT", "MN", True, 1, 48, 86400, 7200, 0.0)
    roster.hear(CN1, Report(NODE, 0, {}))
    clock.now += 10**5
    roster.age(0, "the link is down")
    assert (roster.slots(), roster.nodes()[CN1.allocation].alive) == ([], 1)
