"""Which attempts outlast a reboot of the bridge, and the room that they take on their nodes."""

import classad2
import pytest
from samples import NODE, Clock, allocate, site_state

from condor_hooks.bridge import orphans
from condor_hooks.bridge.attempts import AttemptLost
from condor_hooks.condor.clauses import Clauses
from condor_hooks.condor.pool import JobPlace
from condor_hooks.hook.calls import Request
from condor_hooks.protocol.layout import NodeId
from condor_hooks.protocol.messages import Blob, Outcome, Progress, Report, Resources
from condor_hooks.provision.slot import HAS_ROOM, has_room

CN1, CN2 = NodeId("0123abcd", "cn1"), NodeId("0123abcd", "cn2")
UID, INPUT, HALF = 1900000000, Blob(1024, 7), Resources(2, 4000)


class Site:
    """Two nodes of 4 cores. Jobs are known by a letter."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.clock, self.boots, self.runs = folder, Clock(), 1, 0
        monkeypatch.setattr(orphans, "startd_mark", lambda _: f"boot {self.boots}")
        self.state = site_state(folder, self.clock)
        allocate(self.state, CN1.allocation, nodes=2)
        for node in (CN1, CN2):
            self.state.nodes.apply_report(node, Report(NODE, 0, {}))

    def begin(self, job, node, share=HALF, owner="alice"):
        self.runs += 1
        self.clock.now += 1
        uid, name = UID + self.runs, f"{self.runs:024x}"
        request = Request("begin", name, f"ap#{ord(job)}.0#0", share=share, identity={"Owner": owner})
        self.state.attempts.begin(str(node), uid, request)
        return uid, name

    def run(self, job, node, share=HALF):
        uid, name = self.begin(job, node, share)
        self.state.attempts.announce(uid, name, 0, INPUT)
        self.state.orphans.prepare(uid, name, job)
        return name

    def restart(self):
        self.state = site_state(self.folder, self.clock, self.boots + 1)

    def reboot(self):
        self.boots += 1
        self.restart()
        self.state.attempts.check_hooks()

    def idle(self, jobs):
        names = self.state.orphans.by_schedd()["ap"]
        self.state.orphans.follow(names, {job: JobPlace(chr(int(job[3:-4])) in jobs, "") for job in names})

    def come_back(self, job, node, share=HALF, owner="alice"):
        return self.state.orphans.take_over(str(node), *self.begin(job, node, share, owner), job)

    def node(self, node):
        return self.state.nodes.by_name[str(node)]

    def reserved(self):
        return [self.state.room.reserved(self.node(node)).cpus for node in (CN1, CN2)]

    def ordered(self, node=CN1):
        return {*self.node(node).workload.orders().attempts}


@pytest.fixture
def site(tmp_path, monkeypatch):
    return Site(tmp_path, monkeypatch)


def test_an_attempt_is_kept_only_if_its_startd_has_gone_too(site):
    site.run("a", CN1)
    site.state.attempts.check_hooks()
    assert not site.ordered()
    kept = site.run("b", CN1)
    site.reboot()
    assert site.ordered() == {kept} and site.node(CN1).workload.is_busy()


def test_an_orphan_is_nobodys_and_ends_at_the_timeout_through_any_restart(site):
    name = site.run("a", CN1)
    site.reboot()
    with pytest.raises(AttemptLost):
        site.state.attempts.find(UID + 1, name)
    assert site.come_back("a", CN2, owner="bob") is None
    site.clock.now += 4 * 3600 - 100
    site.reboot()
    assert site.ordered() == {name}
    site.clock.now += 100
    site.state.attempts.check_hooks()
    assert not site.ordered() and site.reserved() == [0, 0]


def test_a_takeover_whose_answer_was_lost_gives_the_same_attempt_and_its_hours_count_once(site):
    name = site.run("a", CN1)
    site.reboot()
    uid, new = site.begin("a", CN2)
    for _ in range(2):
        assert site.state.orphans.take_over(str(CN2), uid, new, "a").name == name
        site.restart()
    assert [*site.state.usage.running] == [name] and site.state.attempts.find(uid, name).slot_node.id == CN2


def test_two_full_nodes_have_slots_for_all_their_jobs_in_any_order(site):
    first = {site.run(job, CN1) for job in "ab"}
    second = {site.run(job, CN2) for job in "cd"}
    site.reboot()
    assert site.reserved() == [4, 4]
    site.idle("abcd")
    for job, node in (("a", CN2), ("b", CN2), ("c", CN1), ("d", CN1)):
        assert site.reserved() == [0, 0] and site.come_back(job, node)
    assert (site.reserved(), site.ordered(CN1), site.ordered(CN2)) == ([0, 0], first, second)
    ended = site.state.attempts.get(min(first))
    site.state.attempts.end(ended.record.uid, ended.name)
    assert site.reserved() == [0, 2] and [site.node(node).capacity.used.cpus for node in (CN1, CN2)] == [4, 4]


def test_a_new_job_displaces_only_the_youngest_orphan_of_an_idle_job(site):
    older, younger = site.run("a", CN1), site.run("b", CN1)
    site.reboot()
    with pytest.raises(AttemptLost, match="still fill the node"):
        site.begin("x", CN1)
    assert "restart of the bridge" in site.node(CN1).problem and site.ordered() == {older, younger}
    site.idle("ab")
    site.begin("x", CN1)
    assert site.ordered() == {older}


def test_a_job_that_stays_idle_does_not_keep_slots_open_for_which_no_node_has_room(site):
    site.run("a", CN1, Resources(4, 8000)), site.run("b", CN2)
    site.reboot()
    site.idle("ab")
    site.come_back("a", CN2, Resources(4, 8000))
    assert site.reserved() == [0, 0]
    site.clock.now += 300
    site.idle("b")
    assert site.reserved() == [4, 0]


def test_the_job_of_a_schedd_that_cannot_be_read_gets_its_cores_after_the_usual_lease(site):
    name = site.run("a", CN1)
    site.reboot()
    for seconds, reserved in ((2399, 2), (2, 0)):
        site.clock.now += seconds
        site.state.orphans.follow(site.state.orphans.by_schedd()["ap"], None)
        assert site.reserved() == [reserved, 0] and site.ordered() == {name}


def test_a_result_that_is_not_taken_over_is_lost_in_the_ledger_and_delays_no_shutdown(site):
    name = site.run("a", CN1)
    site.state.nodes.apply_report(CN1, Report(NODE, 0, {name: Progress(outcome=Outcome("exited", output=INPUT))}))
    site.state.attempts.stop(UID + 1, name)
    site.reboot()
    assert site.ordered() == {name} and not site.state.attempts.any_stopping()
    site.state.orphans.follow(site.state.orphans.by_schedd()["ap"], {})
    assert site.state.usage.find(name).outcome == "lost"


def test_a_finished_orphan_needs_no_room_but_keeps_its_allocations_files(site):
    name = site.run("a", CN1)
    site.reboot()
    site.state.nodes.apply_report(CN1, Report(NODE, 0, {name: Progress(outcome=Outcome("exited", output=INPUT))}))
    assert site.reserved() == [0, 0] and not site.node(CN1).workload.is_busy()
    site.node(CN1).lose("it has left")
    assert [slot.node for slot in site.state.nodes.slots()] == [CN2]
    assert site.come_back("a", CN2).progress.outcome.output == INPUT


def test_a_job_needs_the_node_of_its_attempt_and_only_the_slot_of_the_other(site):
    name = site.run("a", CN1)
    site.reboot()
    uid = site.come_back("a", CN2).record.uid
    assert [site.node(node).workload.is_busy() for node in (CN1, CN2)] == [True, False]
    site.node(CN2).lose("it has left")
    site.clock.now += 60
    assert site.state.attempts.find(uid, name) and len(site.state.nodes.slots()) == 2
    site.node(CN1).lose("it is silent")
    with pytest.raises(AttemptLost, match="silent"):
        site.state.attempts.find(uid, name)


def test_no_gpu_is_assigned_beside_a_job_whose_devices_the_startd_does_not_know(site):
    node, share = site.node(CN1), Resources(1, 1000, 1)
    node.update(node.record._replace(gpus=4))
    site.run("a", CN1, share)
    site.reboot()
    site.come_back("a", CN1, share)
    assert site.state.room.reserved(site.node(CN1)) == Resources(gpus=3)
    site.begin("x", CN1)
    with pytest.raises(AttemptLost):
        site.begin("y", CN1, share)


@pytest.mark.parametrize(
    ("slot", "job", "fits"),
    [
        ({}, {"RequestCpus": 2}, True),
        ({}, {"RequestCpus": 3}, False),
        ({}, {"RequestCpus": 1, "RequestMemory": 4001}, False),
        ({}, {"RequestCpus": 1, "RequestGPUs": 1}, False),
        ({"GPUs": 1}, {"RequestCpus": 1}, True),
        ({"DynamicSlot": True, "Cpus": 2}, {"RequestCpus": 2}, True),
    ],
)
def test_a_slot_leaves_the_reserve_unclaimed(slot, job, fits):
    room = classad2.ExprTree(has_room(Resources(2, 4000, 4)))
    ad = classad2.ClassAd({"Cpus": 4, "Memory": 8000, "GPUs": 4, HAS_ROOM: room, **slot})
    assert Clauses(ad, classad2.ClassAd(job)).holds(f"MY.{HAS_ROOM} =!= false") is fits
