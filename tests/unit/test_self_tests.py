"""What the bridge makes of its nodes' self-tests."""

import pytest
from samples import NODE, Clock, allocate, site_state

from condor_hooks.protocol.capabilities import SELF_TEST, AgentInfo
from condor_hooks.protocol.layout import NodeId
from condor_hooks.protocol.messages import TESTING, UNCONFINED, Report, SelfTestResult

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


def test_a_node_that_cannot_confine_waits_for_the_administrator_and_then_counts_as_failed(state):
    report(state, "cn1", "", description=NODE._replace(confinement=UNCONFINED, confinement_problem="no namespaces"))
    summary = later(state, 599)
    assert (summary.alive, summary.untested, summary.failure) == (1, True, None)
    summary = later(state, 2)
    assert summary.alive == 0 and "cn1 failed its self-test: it cannot confine jobs" in summary.failure
