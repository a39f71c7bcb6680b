"""What nodes try in their self-tests, and what the bridge makes of the results."""

import os

import pytest
from samples import NODE, Clock, allocate, site, site_state

from condor_hooks.agent import processes
from condor_hooks.agent.errors import NodeError
from condor_hooks.agent.self_test import SelfTester
from condor_hooks.bridge.self_tests import feasible_test
from condor_hooks.protocol.capabilities import SELF_TEST, AgentInfo
from condor_hooks.protocol.layout import NodeId
from condor_hooks.protocol.messages import TESTING, UNCONFINED, Cvmfs, JobServices, Report, SelfTestResult

NAME = "0123abcd"


@pytest.fixture
def state(tmp_path):
    state = site_state(tmp_path, Clock())
    allocate(state, NAME, nodes=2)
    return state


def report(state, host, problem=None, key=None, description=NODE, capabilities=(SELF_TEST,)):
    """With no `problem`, not even an empty one, the test is still running."""
    first = Report(description, 0, {}, left=3600.0, agent=AgentInfo("1", [*capabilities]))
    state.nodes.apply_report(NodeId(NAME, host), first)
    node = state.nodes.by_name[f"{host}-{NAME}"]
    if problem is not None:
        state.nodes.apply_report(
            node.id, first._replace(self_test=SelfTestResult(key or node.self_test.wanted.key, problem))
        )
    return node


def later(state, seconds):
    state.clock.now += seconds
    state.nodes.tend(0)
    return state.nodes.summaries()[NAME]


def test_only_a_pass_with_the_present_knobs_opens_a_slot_and_an_agent_without_a_self_test_needs_none(state):
    assert report(state, "cn1").problem == report(state, "cn1", "", key="earlier").problem == TESTING
    assert report(state, "cn1", "").problem == report(state, "cn2", capabilities=()).problem == ""


def test_one_node_that_fails_is_given_up_alone_and_is_not_held_against_its_type(state):
    bad, good = report(state, "cn1", "no GPFS"), report(state, "cn2", "")
    later(state, 59)
    assert not bad.record.lost
    summary = later(state, 2)
    assert (bad.record.lost, good.problem) == ("the node failed its self-test: no GPFS", "")
    assert (summary.alive, summary.untested, summary.failure) == (1, None, None)


def test_a_node_that_is_still_testing_itself_counts_as_room_once_its_fellow_has_worked(state):
    quick, _ = report(state, "cn1", ""), report(state, "cn2")
    quick.update(quick.record._replace(worked=True))
    assert len(later(state, 1).rooms) == 2
    report(state, "cn2", "no GPFS")
    assert len(later(state, 1).rooms) == 1


def test_a_node_that_cannot_confine_waits_for_the_administrator_and_then_counts_as_failed(state):
    report(state, "cn1", "", description=NODE._replace(confinement=UNCONFINED, confinement_problem="no namespaces"))
    summary = later(state, 599)
    assert (summary.alive, summary.untested, summary.failure) == (1, True, None)
    summary = later(state, 2)
    assert summary.alive == 0 and "cn1 failed its self-test: it cannot confine jobs" in summary.failure


@pytest.mark.parametrize(
    ("working", "images"), [(None, ["/el8"]), (["a.org"], ["/cvmfs/a.org/1", "/cvmfs/typo/3", "/el8"])]
)
def test_an_image_in_a_repository_that_does_not_work_yet_is_left_for_later(working, images):
    knobs = {"CVMFS_REPOSITORIES": "http://s/cvmfs/a.org, http://s/cvmfs/b.org", "CVMFS_CACHE": "/c", "CVMFSEXEC": "/x"}
    knobs = site(**knobs, IMAGES="/cvmfs/a.org/1, /cvmfs/b.org/2, /cvmfs/typo/3, el8 = /el8, el9 = default")
    supplies = JobServices([], {}, {}, 0, "", working and Cvmfs("/x", "/r", working, "", False))
    assert feasible_test(knobs, knobs.node_type(""), supplies).images == images


@pytest.mark.parametrize(("mirrors", "images"), [({}, ["/el8"]), ({"el9": "/x"}, ["/el8", "/software/files/el9"])])
def test_an_image_in_a_mirror_that_is_not_whole_is_left_for_later(mirrors, images):
    knobs = site(MIRRORS="el9=/srv/el9", IMAGES="el9 = /software/files/el9, el8 = /el8")
    assert feasible_test(knobs, knobs.node_type(""), JobServices([], {}, mirrors, 0, "", None)).images == images


def test_each_image_is_tried_and_only_the_one_that_has_failed_is_tried_again(tmp_path):
    def trial(test):
        with (tmp_path / "tried").open("a") as tried:
            tried.write(f"{test.policy.default_image}:{test.script} ")
        if test.policy.default_image == "/b" and not (tmp_path / "b").exists():
            raise NodeError("It is missing")

    def result():
        tester.wait(60)
        return tester.result.problem

    knobs, tester = site(DEFAULT_IMAGE="/a", IMAGES="/a, /b, /c", SELF_TEST="own"), SelfTester(trial, 0)
    tester.order(feasible_test(knobs, knobs.node_type("")))
    assert result() == "IMAGES names /b. It is missing"
    (tmp_path / "b").touch()
    assert result() == "" and (tmp_path / "tried").read_text() == "/a:own /b: /b: /c: "


def test_an_object_of_the_parents_closes_no_file_of_a_child(tmp_path):
    def work():
        files = [(tmp_path / "written").open("a") for _ in range(inherited.fileno())]
        inherited.close()
        for file in files:
            print(end="x", file=file, flush=True)

    with open(os.devnull) as inherited:
        os.waitpid(processes.fork(work), 0)
        assert len((tmp_path / "written").read_text()) == inherited.fileno()
