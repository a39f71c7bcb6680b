"""The policy request: which ads count, for how long, and what they come to."""

import pytest
from samples import site
from test_decide import NOW, pending, running

from condor_hooks.common.errors import Error
from condor_hooks.condor.ads import parse_ad
from condor_hooks.provision.decide import decide
from condor_hooks.provision.records import Request, Situation
from condor_hooks.provision.requests import LONGEST, RequestBoard

FRONTEND = "frontend@cms.org"


def request(held=0, waiting=0, most=0, excess="NO"):
    return Request("name", FRONTEND, "DEFAULT", NOW + 1, held, waiting, most, excess)


BUSY, IDLE = running("busy", used=8), running("idle", idle_for=3600)


@pytest.mark.parametrize(
    ("requests", "held", "knobs", "submitted", "drained"),
    [
        ([], [], {}, 0, []),
        ([], [BUSY, pending()], {}, 0, ["busy", "p"]),
        ([], [BUSY, pending()], {"ALLOCATIONS": 1}, 0, ["p"]),
        ([request(held=3, excess="ALL")], [IDLE], {}, 2, []),
        ([request(held=1, excess="ALL")], [running("empty"), BUSY], {}, 0, ["empty"]),
        ([request(held=2), request(held=1), request(0, 2, 9)], [], {}, 5, []),
        ([request(0, 3, 10)], [BUSY, pending()], {}, 2, []),
        ([request(0, 3, 3)], [BUSY, pending()], {}, 1, []),
        ([request(0, 0, 5)], [BUSY, IDLE], {}, 0, ["idle"]),
        ([request(0, 0, 0)], [BUSY, pending()], {}, 0, []),
        ([request(0, 0, 0, "IDLE")], [BUSY, pending()], {}, 0, ["p"]),
        ([request(0, 0, 0, "ALL")], [BUSY, pending()], {}, 0, ["busy", "p"]),
        ([request(0, 0, 0, "ALL"), request(0, 0, 0)], [BUSY, pending()], {}, 0, []),
        ([request(held=9), request(0, 9, 9)], [BUSY], {"MAX_ALLOCATIONS": 4}, 3, []),
        ([request(held=9)], [], {"BUDGET": 2 * 48 * 24}, 2, []),
    ],
)
def test_requests_are_followed_within_the_caps_and_the_budget(requests, held, knobs, submitted, drained):
    found = site(POLICY="request", REQUESTERS=FRONTEND, **knobs)
    situation = Situation(NOW, "running", held, 0, {}, {}, {"DEFAULT": found.types["DEFAULT"].slot}, requests=requests)
    decisions = decide(found.limits, found.types, situation, None).decisions
    assert sum(decision.action == "submit" for decision in decisions) == submitted
    assert sorted(decision.allocation for decision in decisions if decision.action != "submit") == drained


@pytest.mark.parametrize("requesters", ["", "*", "*@cms.org", "frontend", "unauthenticated@unmapped"])
def test_the_policy_needs_named_identities(requesters):
    with pytest.raises(Error, match="REQUESTERS"):
        site(POLICY="request", REQUESTERS=requesters)


class Collector:
    def __init__(self, **attributes):
        given = {"Name": '"a"', "ReqGlidein": '"entry"', "AuthenticatedIdentity": f'"{FRONTEND}"', "LastHeardFrom": NOW}
        given |= {"ReqIdleGlideins": 2, **attributes}
        self.ads = [parse_ad("\n".join(f"{name} = {value}" for name, value in given.items()))]

    def any_ads(self, constraint, attributes):
        if self.ads is None:
            raise Error("it is away")
        return self.ads


def board(collector, requesters=(FRONTEND,)):
    return RequestBoard(collector, {"entry": "DEFAULT"}, requesters, 900, 0)


@pytest.mark.parametrize("later", [[], None, Collector(AuthenticatedIdentity='"bob@x"', ReqIdleGlideins=0).ads])
def test_a_request_lasts_until_it_expires_whatever_becomes_of_its_ad(later):
    reader = board(collector := Collector())
    known = reader.current([], NOW)
    collector.ads = later
    assert [request.waiting for request in reader.current(known, NOW + 899)] == [2]
    assert reader.current(known, NOW + 900) == board(collector, ["other@x"]).current(known, NOW) == []


def test_no_request_lasts_for_ever():
    assert board(Collector(CondorHooksDuration=10**12)).current([], NOW)[0].expires == NOW + LONGEST


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        ({"AuthenticatedIdentity": "undefined"}, "a sender without an identity"),
        ({"AuthenticatedIdentity": '"Frontend@cms.org"'}, "does not name Frontend@cms.org"),
        *(({"ReqMaxGlideins": value}, "ReqMaxGlideins is no whole") for value in ("-1", '"3"', "1.5", "true", "{1}")),
    ],
)
def test_an_ad_that_does_not_count_is_named_with_the_cause(attributes, cause):
    reader = board(Collector(**attributes))
    assert reader.current([], NOW) == [] and cause in reader.problems[0]
