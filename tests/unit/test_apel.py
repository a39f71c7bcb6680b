"""APEL's records, and their way into its queue."""

import re
from pathlib import Path

import apel_rules
import pytest
from dirq.QueueSimple import QueueSimple
from ledgers import APEL_SITE, APRIL, HOUR, SCORED, entry, of_vo
from samples import SITE, bridge

from condor_hooks.accounting import apel, settings, spool
from condor_hooks.bridge import startup
from condor_hooks.bridge.ledger import Ledger
from condor_hooks.common.errors import Error
from condor_hooks.config import loading
from condor_hooks.workloads.registry import WORKLOADS


def formatter(site=SCORED, knobs=APEL_SITE):
    return apel.RecordFormatter(settings.load(knobs), site, lambda _site: {}, APRIL + 9 * HOUR)


def records(*entries, site=SCORED):
    texts = formatter(site).records(entries)
    assert all(text.count("%%") == 1 and text.endswith("\n%%\n") for text in texts)
    return apel_rules.parse(apel.HEADER + "".join(texts))


def test_an_apel_record():
    whose = {"Owner": "cms001", "x509userproxysubject": "/CN=a", "x509UserProxyFirstFQAN": "/cms/Role=pilot"}
    (record,) = records(entry(5, whose={**whose, **of_vo("cms")}))
    assert record == {
        "Site": "PIC",
        "SubmitHost": "bridge.example.org/MN",
        "MachineName": "MN",
        "Queue": "DEFAULT",
        "LocalJobId": f"ap#5.0#7/{5:024x}",
        "LocalUserId": "cms001",
        "GlobalUserName": "/CN=a",
        "FQAN": "/cms/Role=pilot",
        "VO": "cms",
        "WallDuration": "3600",
        "CpuDuration": "3600",
        "Processors": "2",
        "NodeCount": "1",
        "StartTime": "1775001600",
        "EndTime": "1775005200",
        "InfrastructureDescription": "condor-hooks",
        "InfrastructureType": "grid",
        "MemoryReal": "1024",
        "ServiceLevelType": "HEPSPEC",
        "ServiceLevel": "15.0",
    }


def test_a_jobs_text_cannot_add_a_field_or_a_record():
    (record,) = records(entry(whose={"Owner": "a\nSite: X\n%%%\né" + "x" * 300}))
    assert (record["Site"], record["LocalUserId"]) == ("PIC", "a?Site: X?%????".ljust(255, "x"))


def test_what_a_ce_reports_itself_gets_no_record():
    assert records(entry(whose={"RoutedBy": "htcondor-ce"})) == []


def test_a_removed_node_type_gets_no_other_types_score_unless_all_agree():
    types = {"NODE_TYPES": "A, B", "SLOT_ATTRS": "ApelSpecs = [HEPSPEC = 15]"}
    assert records(entry(), site=bridge(**types))[0]["ServiceLevel"] == "15"
    with pytest.raises(Error, match="NODE_TYPES lacks DEFAULT, whose score"):
        records(entry(), site=bridge(**types, TYPE_B_SLOT_ATTRS="ApelSpecs = [HEPSPEC = 30]"))


def queued(folder):
    messages = [Path(folder, name).read_text() for name in QueueSimple(str(folder))]
    return {record["MachineName"]: record["ServiceLevel"] for text in messages for record in apel_rules.parse(text)}


def test_a_removed_site_or_node_type_keeps_the_score_with_which_it_was_last_served(run, ledger, tmp_path):
    earlier = {name.replace("_MN_", "_OLD_"): value for name, value in run.knobs.items()} | run.knobs
    earlier |= {"CONDOR_HOOKS_SITES": "MN, OLD", SITE + "NODE_TYPES": "GONE"}
    earlier |= {SITE + "SLOT_ATTRS": "Score = 4\nApelSpecs = [HEPSPEC = 2 * Score]"}
    startup.load(loading.load(earlier), WORKLOADS)
    ledger.write([entry(node_type="GONE"), entry(1, site="OLD")])
    assert run("apel") == (0, f"Records put into {tmp_path}: 2\n") and queued(tmp_path) == {"MN": "8", "OLD": "9"}


def test_records_that_apel_would_refuse_wait_and_the_others_go_on(run, ledger, tmp_path):
    routed = entry(3, site="OLD", whose={"RoutedBy": "htcondor-ce"})
    ledger.write([entry(site="OLD"), entry(1), entry(2, began=10**6), routed])
    code, output = run("apel")
    assert code == 0 and queued(tmp_path) == {"MN": "9"}
    assert "wait: 1, because the site OLD was removed" in output and "wait: 1, because they end in the future" in output
    run.knobs[settings.PREFIX + "APEL_SPECS"] = "[HEPscore23 = 11]"
    assert "OLD" not in run("apel")[1] and queued(tmp_path) == {"MN": "9", "OLD": "11"}


def test_figures_and_names_fit_apels_columns():
    knobs = bridge(SLOT_ATTRS="ApelSpecs = [HEPscore23 = 1e9; Si2k = 5]")
    (record,) = records(entry(memory_kb=2**40, cpu_seconds=1e12, job="j" * 400), site=knobs)
    assert record["ServiceLevelType"] == "Si2k"


@pytest.mark.parametrize(("knob", "text"), [("APEL_SITE", "None"), ("APEL_SPECS", "15"), ("APEL_SPECS", "[HS06 = 9]")])
def test_a_knob_that_would_spoil_every_record_is_refused(knob, text):
    with pytest.raises(Error, match=f"{knob} = .*: expected"):
        formatter(knobs={**APEL_SITE, settings.PREFIX + knob: text})


def test_apel_needs_the_sites_name_and_a_score():
    with pytest.raises(Error, match="APEL_SITE is not set"):
        formatter(knobs={})
    with pytest.raises(Error, match=f"{SITE}SLOT_ATTRS gives the node type DEFAULT no score"):
        records(entry(), site=bridge(SLOT_ATTRS='ApelSpecs = [HEPSPEC = "high"]'))


@pytest.mark.parametrize("crash", [None, (spool, "_write"), (Ledger, "mark"), (spool, "_post")])
def test_every_record_is_queued_once_wherever_a_run_crashes(ledger, tmp_path, monkeypatch, crash):
    def export():
        return spool.export(ledger, formatter(), tmp_path, "bridge", None)

    ledger.write([*map(entry, range(3)), entry(3, outcome="")])
    monkeypatch.setattr(spool, "_RECORDS_A_MESSAGE", 2)
    if crash:
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(*crash, lambda *_: 1 / 0)
            export()
    export()
    assert export() == 0
    messages = [Path(tmp_path, name).read_text() for name in QueueSimple(str(tmp_path))]
    assert [message.startswith(apel.HEADER) for message in messages] == [True, True]
    assert sorted(re.findall(r"LocalJobId: ap#(\d)", "".join(messages))) == ["0", "1", "2"]
