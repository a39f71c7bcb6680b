import contextlib
import csv
import dataclasses
import json
import math
import os
import random
import re
import sqlite3
from datetime import datetime
from pathlib import Path

import apel_rules
import pytest
from dirq.QueueSimple import QueueSimple
from samples import KNOBS, SITE, bridge

from condor_hooks import cli
from condor_hooks.accounting import apel, identity, job_events, settings, spool, usage
from condor_hooks.bridge import startup
from condor_hooks.bridge.ledger import FILE, Entry, Ledger
from condor_hooks.bridge.store import Store
from condor_hooks.check import FAILED, GOOD, host
from condor_hooks.common.errors import Error
from condor_hooks.condor import config, knobs
from condor_hooks.condor.tools import tool
from condor_hooks.config import loading
from condor_hooks.install.roles import DROP_INS
from condor_hooks.provision.records import Charge
from condor_hooks.workloads.registry import WORKLOADS

HOUR, APRIL = 3600, 1775001600.0  # 2026-04-01, a Wednesday
SCORED = bridge(SLOT_ATTRS="ApelSpecs = [SI2K = 2800; HEPSPEC = 2 * 7.5]")
APEL_SITE = {settings.PREFIX + "APEL_SITE": "PIC"}


def entry(number=0, began=0.0, hours=1.0, whose=None, **fields):
    """On two cores, which it half uses. `began` is in hours after APRIL."""
    start = APRIL + began * HOUR
    names = f"{number:024x}", "MN", "DEFAULT", "0123abcd", "cn1", f"ap#{number}.0#7", json.dumps(whose or {})
    return Entry(*names, 2, start, start + hours * HOUR, hours * HOUR, 1024, "exited", "exited 0")._replace(**fields)


def of_vo(name):
    return {"x509UserProxyVOName": name}


def vo(attempt):
    return identity.vo(settings.load({}).vo, attempt)


def table(entries, charges=(), period="month", by=("vo",), since=0.0, until=math.inf):
    found = usage.tabulate(entries, dict(charges), vo, usage.UsageQuery(period, by, since, until))
    return {" ".join(filter(None, key)): dataclasses.astuple(hours)[:5] for key, hours in found.items()}


@pytest.fixture
def ledger(tmp_path):
    (tmp_path / "bridge").mkdir()
    return Ledger(tmp_path / "bridge" / FILE)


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


@pytest.fixture
def run(ledger, tmp_path, monkeypatch, capsys):
    state = Store(tmp_path / "bridge/state.sqlite")
    state.table("OLD.charge", Charge)["89abcdef"] = Charge("DEFAULT", 4, APRIL, APRIL + HOUR)
    given = {**KNOBS, "CONDOR_HOOKS_STATE_DIR": str(tmp_path), "CONDOR_IDS": "0.0", "LOG": str(tmp_path)}
    given |= {
        **APEL_SITE,
        settings.PREFIX + "APEL_DIRECTORY": str(tmp_path),
        SITE + "SLOT_ATTRS": "ApelSpecs = [HEPSPEC = 9]",
    }
    monkeypatch.setattr("condor_hooks.config.accounts.become", lambda _account: None)  # It would change pytest's umask.
    monkeypatch.setattr(config, "read", lambda: given)

    def command(*words):
        return cli.main(words), "".join(capsys.readouterr())

    command.knobs = given
    return command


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


def overwrite_second_page(path):
    with open(path, "r+b") as file:
        file.seek(4096)
        file.write(b"\xff" * 4096)


DAMAGES = {
    "empty": lambda path: path.write_bytes(b""),
    "text": lambda path: path.write_text("This is no database.\n" * 50),
    "truncated": lambda path: os.truncate(path, 5000),
    "schema": lambda path: path.write_bytes(path.read_bytes().replace(b"CREATE TABLE", b"CREATE \xffABLE")),
    "overwritten": overwrite_second_page,
}
READERS = [("state.sqlite", "usage"), *((FILE, words) for words in ("usage", "apel", "apel --dry-run", "logs 0.0"))]


@pytest.fixture
def databases(run, ledger, tmp_path):
    """Both databases with all that they hold in their main files, as a daemon that has stopped leaves them."""
    ledger.write([entry()])
    for name in ("state.sqlite", FILE):
        with contextlib.closing(sqlite3.connect(tmp_path / "bridge" / name)) as connection:
            connection.execute("VACUUM INTO ?", (str(tmp_path / name),))
        with contextlib.closing(sqlite3.connect(tmp_path / name)) as copy:
            copy.execute("PRAGMA journal_mode = WAL")
        for path in (tmp_path / "bridge").glob(f"{name}*"):
            path.unlink()
        (tmp_path / name).rename(tmp_path / "bridge" / name)
    return tmp_path / "bridge"


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize(("name", "words"), READERS)
def test_a_damaged_database_gets_one_line_and_is_left_as_it_is(run, databases, name, words, damage):
    DAMAGES[damage](databases / name)
    before = (databases / name).read_bytes()
    code, output = run(*words.split())
    assert (code, output.count("\n")) == (1, 1) and f"{databases / name} is damaged" in output
    assert (databases / name).read_bytes() == before


@pytest.mark.parametrize("damage", [{"identity": "{"}, {"steps": '{"sent": 1e99}'}, {"cpus": "x"}, {"host": None}])
@pytest.mark.parametrize("words", ["usage", "apel", "logs 0.0"])
def test_a_damaged_row_of_the_ledger_gets_one_line(run, ledger, words, damage):
    ledger.write([entry(**damage)])
    code, output = run(*words.split())
    assert (code, output.count("\n")) == (1, 1) and "is damaged (the attempt '0000" in output


@pytest.mark.parametrize("kind", ["folder", "pipe", "device"])
@pytest.mark.parametrize(("name", "words"), READERS)
def test_a_database_that_is_no_file_gets_one_line(run, databases, name, words, kind):
    (databases / name).unlink()
    {"folder": os.mkdir, "pipe": os.mkfifo, "device": lambda path: path.symlink_to("/dev/zero")}[kind](databases / name)
    code, output = run(*words.split())
    assert (code, output.count("\n")) == (1, 1) and f"{databases / name} is damaged (it is no file)" in output


@pytest.mark.parametrize(
    "change", ["kind = NULL", "kind = X'ff'", "key = NULL", "body = 7", "body = replace(body, '.0}', 'e8}')"]
)
def test_a_damaged_row_of_the_store_gets_one_line(run, databases, tmp_path, change):
    with contextlib.closing(sqlite3.connect(databases / "state.sqlite")) as connection, connection:
        connection.execute(f"UPDATE records SET {change}")
    code, output = run("usage")
    assert (code, output.count("\n")) == (1, 1) and "state.sqlite is damaged" in output


@pytest.mark.parametrize("name", ["state.sqlite", FILE])
def test_no_changed_byte_of_a_database_gives_a_traceback(run, databases, name):
    whole, chance = (databases / name).read_bytes(), random.Random(1)
    for place in chance.sample([place for place, byte in enumerate(whole) if byte], 40):
        for path in databases.glob(f"{name}*"):
            path.unlink()
        (databases / name).write_bytes(whole[:place] + bytes([chance.randrange(256)]) + whole[place + 1 :])
        for words in (words for file, words in READERS if file == name and words != "apel"):
            code, output = run(*words.split())
            assert code == 0 or output.count("\n") == 1, (place, words, output)


@pytest.mark.parametrize(("name", "words"), [*READERS, (FILE, "trace MN --token /dev/null")])
def test_a_missing_database_gets_one_line_and_is_not_made(run, databases, name, words):
    (databases / name).unlink()
    code, output = run(*words.split())
    assert (code, output.count("\n")) == (1, 1) and f"there is no {databases / name}" in output
    assert not [*databases.glob(f"{name}*")]


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("name", ["state.sqlite", FILE])
def test_check_finds_a_damaged_database(databases, tmp_path, name, damage):
    def findings():
        return [*host.databases(bridge({"CONDOR_HOOKS_STATE_DIR": str(tmp_path)}))]

    assert [finding.verdict for finding in findings()] == [GOOD]
    DAMAGES[damage](databases / name)
    (finding,) = findings()
    assert finding.verdict == FAILED and f"{databases / name} is damaged" in finding.text


def test_check_makes_no_database(tmp_path):
    (tmp_path / "bridge").mkdir()
    (finding,) = host.databases(bridge({"CONDOR_HOOKS_STATE_DIR": str(tmp_path)}))
    assert finding.verdict == GOOD and not [*(tmp_path / "bridge").iterdir()]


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


@pytest.mark.parametrize(
    ("job", "found"),
    [("1.1", [0, 3]), ("1", [0, 1, 3]), ("ap#1.1", [0]), ("ap#1.1#7", [0]), ("grap#1", [3]), ("11.1", [2])],
)
def test_a_job_is_found_by_any_of_its_names_and_no_other(ledger, job, found):
    names = ["ap#1.1#7", "ap#1.10#7", "ap#11.1#1", "grap#1.1#7"]
    ledger.write(entry(number, began=number, job=name) for number, name in enumerate(names))
    assert [attempt.job for attempt in job_events.find_attempts(ledger, job)] == [names[number] for number in found]


@pytest.mark.parametrize(
    ("job", "problem"),
    [
        ("1.x", "is no job"),
        ("", "is no job"),
        ("%", "is no job"),
        ("\udcff#1.0", "is no job"),
        ("2", "no attempt"),
        ("ap#1.0#7", "no attempt"),
    ],
)
def test_a_job_that_is_not_there(ledger, job, problem):
    ledger.write([entry(job="ap#1.0#77")])
    with pytest.raises(Error, match=problem):
        job_events.find_attempts(ledger, job)


def test_a_jobs_events_have_the_lines_of_rotated_logs_that_bear_on_it(tmp_path):
    def log(name, lines):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        stamped = (f"{datetime.fromtimestamp(APRIL + at):%m/%d/%y %H:%M:%S} {text}\n" for at, text in lines.items())
        (tmp_path / name).write_text("".join(stamped) + "Traceback\n99/99/99 00:00:00 MN.bulk: garbled\n")

    log("CondorHooksBridgeLog.1", {-5: "MN.bulk: too early", 10: "MN.bulk: connected", 11: "MN2.bulk: connected"})
    log("CondorHooksBridgeLog", {30: "MN: node cn2-0123abcd is gone", 31: "MN: node cn1-0123abcd is gone"})
    log("condor-hooks/cn1-0123abcd/StarterLog.slot1_1", {20: "(pid:77) ours", 21: "(pid:777) another's"})
    (tmp_path / "CondorHooksBridgeLog.saved").mkdir()
    (events,) = job_events.events_by_job(
        [entry(starter=77, steps=json.dumps({"started": APRIL + 15}))], {"LOG": str(tmp_path)}, True
    ).values()
    assert [(event.source, event.text) for event in events[1:-1]] == [
        ("bridge", "MN.bulk: connected"),
        ("node", "the input is unpacked, and the job starts"),
        ("starter", "ours"),
        ("bridge", "MN: node cn1-0123abcd is gone"),
    ]


def test_a_submit_command_that_is_not_utf_8_reaches_the_tool_as_it_was_typed():
    assert tool("cat", stdin=os.fsdecode(b"+Name = caf\xe9")) == "+Name = caf\xe9"
