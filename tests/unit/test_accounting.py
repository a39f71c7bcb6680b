"""Whose hours they are, and how `condor-hooks usage` shares them out."""

import csv
import dataclasses
import json
import math

import pytest
from ledgers import APRIL, HOUR, entry, of_vo
from samples import SITE

from condor_hooks.accounting import identity, settings, usage
from condor_hooks.bridge.store import Store
from condor_hooks.common.errors import Error
from condor_hooks.condor import knobs
from condor_hooks.install.roles import DROP_INS
from condor_hooks.provision.records import Charge


def vo(attempt):
    return identity.vo(settings.load({}).vo, attempt)


def table(entries, charges=(), period="month", by=("vo",), since=0.0, until=math.inf):
    found = usage.tabulate(entries, dict(charges), vo, usage.UsageQuery(period, by, since, until))
    return {" ".join(filter(None, key)): dataclasses.astuple(hours)[:5] for key, hours in found.items()}


def test_the_drop_in_documents_every_knob():
    reference = knobs.reference(settings.Settings, settings.PREFIX)
    assert reference in (DROP_INS / "50-condor-hooks-accounting.conf").read_text(), f"it should say:\n{reference}"


@pytest.mark.parametrize(
    ("whose", "name"),
    [
        ({"x509UserProxyVOName": "cms", "AuthTokenGroups": "/atlas"}, "cms"),
        ({"AuthTokenGroups": "/cms/pilot,/cms"}, "cms"),
        ({"orig_AuthTokenGroups": "/dune,/dune/production"}, "dune"),
        ({"Owner": "alice"}, ""),
        (of_vo('a" + "b\n'), 'a" + "b'),
    ],
)
def test_the_vo_comes_from_the_proxy_or_else_the_token(whose, name):
    assert vo(entry(whose=whose)) == name


@pytest.mark.parametrize(("text", "name"), [('"cms"', "cms"), ("toLower(condorhookssite)", "mn"), ("Owner", "a")])
def test_the_vo_can_be_any_expression_of_what_the_ledger_has(text, name):
    assert identity.vo(settings.load({settings.PREFIX + "VO": text}).vo, entry(whose={"Owner": "a"})) == name


@pytest.mark.parametrize(("knob", "text"), [("VO", "cms"), ("APEL_CONSTRAINT", 'Owner == "a" && RequestCpus > 1')])
def test_an_attribute_that_the_ledger_lacks_is_refused(knob, text):
    with pytest.raises(Error, match=f"{knob} = .* the ledger has no attribute (cms|RequestCpus)"):
        settings.load({settings.PREFIX + knob: text})


def test_an_allocation_is_shared_out_as_it_was_claimed_and_an_unclaimed_one_is_idle():
    entries = [entry(hours=3, whose=of_vo("cms")), entry(outcome="lost")]
    charges = {("MN", name): Charge("DEFAULT", 4, APRIL, APRIL + 10 * HOUR) for name in ("0123abcd", "4567abcd")}
    assert table(entries, charges) == {
        "2026-04-01 (idle)": (40, 0, 0, 0, 0),
        "2026-04-01 (unknown)": (10, 2, 1, 2, 1),
        "2026-04-01 cms": (30, 6, 3, 0, 1),
    }
    assert table(entries, charges, by=("site", "node_type")) == {"2026-04-01 MN DEFAULT": (80, 8, 4, 2, 2)}


@pytest.mark.parametrize(("period", "before"), [("day", "03-31"), ("month", "03-01"), ("quarter", "01-01")])
def test_an_attempt_is_divided_between_the_periods_that_it_spans(period, before):
    found = table([entry(began=-1, hours=4)], period=period, by=())
    assert found == {f"2026-{before}": (0, 2, 1, 0, 1), "2026-04-01": (0, 6, 3, 0, 0)}


def test_adjoining_queries_add_up_to_the_whole():
    entries, cut = [entry(hours=4), entry(began=1, hours=0), entry(hours=0), entry(outcome="")], APRIL + HOUR
    parts = [table(entries, period="week", by=(), **limit)["2026-03-30"] for limit in ({"until": cut}, {"since": cut})]
    assert parts == [(0, 4, 2, 0, 3), (0, 6, 3, 0, 1)]


def test_usage_keeps_a_site_that_is_gone_and_a_vos_name_stays_text(run, ledger):
    ledger.write([entry(whose=of_vo('=1+1,"x"'))])
    assert [*csv.reader(run("usage", "--csv")[1].splitlines())][1:] == [
        ["2026-04-01", "MN", '\'=1+1,"x"', "0.0", "2.0", "1.0", "0.0", "1"],
        ["2026-04-01", "OLD", "(idle)", "4.0", "0.0", "0.0", "0.0", "0"],
    ]
    shown = run("usage", "old", "--by", "Site", "--since", "2026-04-01T02:30+02:00")[1]
    assert shown.splitlines()[-1].split() == ["2026-04-01", "OLD", "2.00", "0.00", "0.00", "0.00", "0"]
    said = "condor-hooks: --since must be earlier than --until\n"
    assert run("usage", "--since=2026-05", "--until=2026-04") == (1, said)
    assert run("usage", "--since", "3000w") == run("usage")


@pytest.mark.parametrize(
    ("by", "rows"),
    [
        ("owner", {"alice": (6, 2, 0), "bob": (6, 2, 2), "(idle)": (4, 0, 0)}),
        ("User,site", {"MN alice": (6, 2, 0), "MN bob": (6, 2, 2), "OLD (idle)": (4, 0, 0)}),
        ("group subject", {"physics /CN=a": (6, 2, 0), "(unknown) b": (6, 2, 2), "(idle) (idle)": (4, 0, 0)}),
        ("outcome", {"exited": (6, 2, 0), "hold": (6, 2, 2), "(idle)": (4, 0, 0)}),
        ("allocation,node", {"0123abcd cn1": (12, 4, 2), "89abcdef (idle)": (4, 0, 0)}),
    ],
)
def test_usage_is_grouped_by_whatever_the_ledger_knows(run, ledger, tmp_path, by, rows):
    alice = {"Owner": "alice", "AcctGroup": "physics", "x509userproxysubject": "/CN=a"}
    ledger.write([entry(whose=alice), entry(1, whose={"Owner": "bob", "AuthTokenSubject": "b"}, outcome="hold")])
    charges = Store(tmp_path / "bridge/state.sqlite").table("MN.charge", Charge)
    charges["0123abcd"] = Charge("DEFAULT", 12, APRIL, APRIL + HOUR)
    _, *found = csv.reader(run("usage", "--csv", "--by", by)[1].splitlines())
    assert {" ".join(row[1:-5]): tuple(float(row[column]) for column in (-5, -4, -2)) for row in found} == rows


def test_usage_can_show_what_each_owner_has_cost_the_budget(run, ledger, tmp_path):
    run.knobs.update({SITE + "BUDGET": "100 node-hours", SITE + "CHARGE_FACTOR": "3"})
    ledger.write([entry(whose={"Owner": "alice"}), entry(1, whose={"Owner": "bob"}, cpus=4)])
    charges = Store(tmp_path / "bridge/state.sqlite").table("MN.charge", Charge)
    charges["0123abcd"] = Charge("DEFAULT", 96, APRIL, APRIL + HOUR)
    rows = json.loads(run("usage", "MN", "--json", "--by", "owner", "--charged")[1])
    assert {row["owner"]: row["charged_hours"] for row in rows} == {"alice": 2, "bob": 4}
