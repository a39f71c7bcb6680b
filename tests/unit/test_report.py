"""The report, over histories that are written by hand."""

import base64
import csv
import gzip
import io
import itertools
import os
import random
import re
import subprocess
import time
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

from condor_hooks.cli import histories, main
from condor_hooks.common import inputs
from condor_hooks.common.tables import visible
from condor_hooks.condor import ads
from condor_hooks.reporting import estimates, page, sources, text

NEW_YEAR = 1735689600  # 2025-01-01, a Wednesday
DAY = 86400
NUMBERS = itertools.count(1000)


def ad(name=None, **attributes):
    """A job that succeeded, with half of its core. An attribute of None is left out."""
    schedd, number = (name or f"ap#{next(NUMBERS)}").split("#")
    usual = {"ClusterId": number, "GlobalJobId": f'"{schedd}#{number}.0#1"', "JobStatus": 4, "ExitCode": 0, "QDate": 1}
    times = {"CompletionDate": NEW_YEAR, "EnteredCurrentStatus": NEW_YEAR, "RemoteWallClockTime": 3600.0}
    merged = {**usual, **times, "RemoteUserCpu": 1800.0, **attributes}
    return "".join(f"{key} = {value}\n" for key, value in merged.items() if value is not None) + "*** Offset = 0\n"


@pytest.fixture
def report(tmp_path, capsys):
    def run(history, *options, status=0):
        (tmp_path / "history").write_bytes(history if isinstance(history, bytes) else "".join(history).encode())
        assert main(["report", "--file", str(tmp_path), *options]) == status
        run.out, run.err = capsys.readouterr()
        return list(csv.DictReader(io.StringIO(run.out))) if "--csv" in options else run.out

    return run


def jobs_by(report, history, key, *options):
    return {row[key]: int(row["jobs"]) for row in report(history, "--csv", "--by", key, *options)}


def test_only_a_known_outcome_of_a_job_that_ran_counts_for_the_rate(report):
    history = [
        *(ad(), ad(JobStatus=3, LastJobStatus=4)),
        *(ad(ExitCode=1), ad(ExitBySignal="true"), ad(JobStatus=3, LastJobStatus=5), ad(ExitCode=None)),
        *(ad(JobStatus=3, RemoteWallClockTime=0.0), ad(JobUniverse=7)),
    ]
    (row,) = report(history, "--csv")
    names = ("jobs", "succeeded", "failed", "removed", "unknown", "success_rate")
    assert [row[name] for name in names] == ["6", "2", "2", "1", "1", "0.4"]
    assert re.findall(r"(before they ran|local universe|unknown): 1\n", report.err) == [
        *("before they ran", "local universe", "unknown")
    ]


def test_success_and_the_choice_of_jobs_can_be_expressions(report):
    history = [ad(Inner=0, Owner='"a"'), ad(Inner=8021, Owner='"A"'), ad(Owner='"a"'), ad(Inner=0, Owner='"b"'), ad()]
    (row,) = report(history, "--csv", "--success", "Inner == 0", "--constraint", 'Owner == "a"')
    assert (row["jobs"], row["succeeded"], row["failed"], row["unknown"]) == ("3", "1", "1", "1")


def test_efficiency_is_that_of_all_last_runs_together(report):
    rerun = ad(CpusProvisioned=8, RequestCpus=1, RemoteWallClockTime=7200.0, LastRemoteWallClockTime=3600.0)
    busy = ad(RequestCpus="Two", Two="1 + 1", RemoteUserCpu="7.000000000000000E+03", RemoteSysCpu=200.0)
    unmeasured = [ad(RemoteUserCpu=value) for value in (None, '"x"', "-5", 'real("NaN")', "1e300", "9" * 400)]
    (row,) = report([rerun, busy, *unmeasured], "--csv")
    assert (row["cpu_efficiency"], row["core_hours"], row["rerun_core_hours"]) == ("0.25", "24.0", "8.0")


@pytest.mark.parametrize(
    ("attributes", "place"),
    [
        ({"LastRemoteHost": '"slot1_1@glidein_12345678@wn1"'}, "local"),
        ({"LastRemoteHost": '"slot1_2@cn-1-8e667b9b@bridge"'}, "HPC"),
        ({"LastRemoteHost": '"slot1_2@8e667b9b@cn3"'}, "HPC"),
        ({"LastRemoteHost": '"slot1_2@8e667b9b@wn1"', "MachineAttrCondorHooksSite0": "undefined"}, "local"),
        ({"CondorHooksReroutedFrom": '"ce"', "MachineAttrCondorHooksSite0": '"DEMO"'}, "HPC"),
        ({"CondorHooksReroutedFrom": '"ce"'}, "re-routed"),
        ({"RoutedBy": '"htcondor-ce"', "RoutedFromJobId": '"1.0"', "ChirpCondorHooksSentTo": '"peer"'}, "local"),
    ],
)
def test_where_a_job_ran(report, attributes, place):
    assert jobs_by(report, ad(**attributes), "where") == {place: 1}


ROUTED = {"RoutedBy": '"htcondor-ce"', "RoutedFromJobId": '"1.0"'}
SENT = {"CondorHooksReroutedFrom": '"ce"', "SubmitterGlobalJobId": '"batch#2.0#1"'}
CHAIN = [
    ad("ce#1", Step=0, RoutedToJobId='"2.0"', ChirpCondorHooksSentTo='"peer"'),
    ad("batch#2", Step=1, CondorHooksReroutedFrom='"ce"', **ROUTED),
    ad("peer#3", Step=2, RoutedFromJobId='"1.0"', RoutedToJobId='"4.0"', **SENT),
    ad("peer-batch#4", Step=3, RoutedBy='"htcondor-ce"', RoutedFromJobId='"3.0"', **SENT),
]


@pytest.mark.parametrize("steps", ["0", "1", "2", "3", "01", "10", "32", "13", "013", "0123", "32103210"])
def test_of_a_routed_jobs_records_only_the_last_counts(report, steps):
    (row,) = report([CHAIN[int(step)] for step in steps], "--csv", "--by", "Step", "--by", "where")
    assert (row["Step"], row["where"], row["jobs"]) == (max(steps), "re-routed", "1")


def test_an_original_does_not_stand_in_for_a_copy_that_the_constraint_excludes(report):
    assert report(CHAIN[:2], "--csv", "--constraint", "Step == 0") == []


@pytest.mark.parametrize(("later", "counted"), [(60, {"local": 1}), (30 * DAY, {"local": 1, "re-routed": 1})])
def test_a_copy_that_the_router_replaced_is_no_job(report, later, counted):
    given_up = ad("batch#2", JobStatus=3, CondorHooksReroutedFrom='"ce"', **ROUTED)
    history = [given_up, ad("peer#3", JobStatus=3, **SENT), ad("batch#5", QDate=NEW_YEAR + later, **ROUTED)]
    assert jobs_by(report, history, "where") == counted


def test_any_attribute_in_any_letter_case_groups_by_its_value(report):
    values = [
        '"local"',
        'strcat("lo", Rest)',
        r'"a\"b\c"',
        "true",
        "-3",
        "2.5",
        '{ 1,"x" }',
        "Input",
        "(((",
        None,
        '""',
    ]
    history = [ad(INPUT=value, Rest='"cal"') for value in values]
    expected = {"local": 2, 'a"b\\c': 1, "true": 1, "-3": 1, "2.5": 1, "{1, x}": 1, "(undefined)": 3, "(empty)": 1}
    assert jobs_by(report, history, "input") == expected
    # Older bindings evaluate Input = Input to an error, and newer ones to undefined.
    errors = 1 if ads.value(ads.parse_ad("Input = Input\nNewer = isUndefined(Input)"), "Newer") else 2
    assert jobs_by(report, history, 'Input =?= "local"') == {"true": 2, "false": 9 - errors, "(undefined)": errors}


def test_the_smaller_groups_are_summed_and_cannot_be_taken_for_one_of_that_name(report):
    history = [ad(JobType=name) for name in ['"(all others)"'] * 3 + [None] * 2 + ['"b"', '"c"']]
    rows = report(history, "--csv", "--by", "type", "--top", "2")
    assert [(row["type"], row["jobs"]) for row in rows] == [
        *(("(undefined)", "2"), ("(all others)", "3"), ("(all others)", "2"))
    ]
    assert "2 of 4" in report.err


@pytest.fixture
def in_nepal():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "NPT-5:45")
        time.tzset()
        yield NEW_YEAR - 5 * 3600 - 45 * 60
    time.tzset()


def test_periods_and_limits_are_in_local_time(report, in_nepal):
    history = [ad(CompletionDate=in_nepal + seconds) for seconds in (-1, 0, 5 * DAY - 1, 5 * DAY)]

    def periods(name, *options):
        return {row[name]: int(row["jobs"]) for row in report(history, "--csv", "--period", name, *options)}

    assert periods("month") == {"2024-12": 1, "2025-01": 3}
    assert periods("week") == {"2024-12-30": 3, "2025-01-06": 1}
    assert periods("day", "--since", "2025-01-01", "--until", "2025-01-06") == {"2025-01-01": 1, "2025-01-05": 1}
    assert periods("year", "--since", "1d") == {} and "No job" in report.err


def test_limits_without_periods_are_in_utc_as_those_of_usage(report, in_nepal):
    history = [ad(CompletionDate=NEW_YEAR + seconds) for seconds in (-1, 0)]
    assert jobs_by(report, history, "where", "--since", "2025-01") == {"local": 1}
    assert jobs_by(report, history, "where", "--since", "2025-01 local") == {"local": 2}


def test_rotated_and_compressed_files_are_read_and_a_job_in_two_counts_once(report, tmp_path):
    twice = ad()
    (tmp_path / "history.20250101T000000").write_text(twice + ad())
    (tmp_path / "history.20240101T000000.gz").write_bytes(gzip.compress(ad().encode()))
    (tmp_path / "history.lock").write_text(ad())
    assert jobs_by(report, twice, "where") == {"local": 3} and not report.err


@pytest.mark.parametrize(
    ("damage", "jobs"),
    [
        pytest.param(lambda one: one[:-30], 1, id="cut, and the next appended"),
        pytest.param(lambda one: one[:100] + "\0" * 50 + one[150:], 2, id="zeros"),
        pytest.param(lambda one: one[60:], 2, id="no start"),
        pytest.param(lambda one: "x" * 5000 + "\n" + one, 2, id="overlong"),
    ],
)
def test_damage_costs_only_the_records_that_it_touches(report, monkeypatch, damage, jobs):
    monkeypatch.setattr(sources, "_BLOCK", 37)
    monkeypatch.setattr(sources, "_LONGEST_RECORD", 1000)
    assert jobs_by(report, [ad(), damage(ad()), ad(), ad()[:-1]], "where") == {"local": jobs}
    assert "skipped 2 damaged" in report.err


@pytest.mark.parametrize("block", [37, 1 << 18])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("line_end", "banner"), [("\r\n", "*** Offset = 0"), ("\r\n", ""), ("\r\r\n", ""), ("\n", "")])
def test_a_history_from_windows_gives_the_same_report(report, monkeypatch, block, encoding, line_end, banner):
    monkeypatch.setattr(sources, "_BLOCK", block)
    history = [ad(Owner='"zoë"', ExitCode=number % 2).replace("*** Offset = 0", banner) for number in range(40)]
    expected = report(history, "--csv", "--by", "Owner")
    files = b"".join(one.replace("\n", line_end).encode(encoding) for one in history)  # as `cat` joins them
    for data in (files, gzip.compress(files)):
        assert report(data, "--csv", "--by", "Owner") == expected and not report.err
    assert [(row["Owner"], row["jobs"]) for row in expected] == [("zoë", "40")]


@pytest.mark.parametrize("start", ["", ad()], ids=["at once", "after a job"])
@pytest.mark.parametrize("endless", ["cat /dev/zero", "cat /dev/urandom", "yes", "yes ''", "yes 'a\n'"])
def test_an_input_without_end_is_refused_at_the_limit(capsys, monkeypatch, endless, start):
    monkeypatch.setattr(sources, "_LONGEST_RECORD", 1 << 20)
    monkeypatch.setattr(sources, "_MAX_DAMAGED_BYTES", 1 << 21)
    with subprocess.Popen(["sh", "-c", f'printf %s "$0"; {endless}', start], stdout=subprocess.PIPE) as source:
        assert main(["report", "--file", f"/dev/fd/{source.stdout.fileno()}"]) == 1
    out, err = capsys.readouterr()
    assert not out and "no whole job ad within the limit of 2 MiB or 100,000 records" in err


def test_a_pipe_that_nobody_opens_is_refused_at_the_limit(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(inputs, "PATIENCE", 0)
    os.mkfifo(tmp_path / "pipe")
    assert main(["report", "--file", str(tmp_path / "pipe")]) == 1
    assert "nothing has opened this pipe within the limit" in capsys.readouterr().err


def test_a_compressed_file_is_read_up_to_its_cut(report):
    whole = gzip.compress("".join(ad() for _ in range(200)).encode())
    assert 0 < jobs_by(report, whole[: len(whole) // 2], "where")["local"] < 200 and "cut off" in report.err


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--file", "/no/such"], "cannot read /no/such"),
        (["--by", "Owner, Cmd"], "repeat --by"),
        (["--constraint", "Owner =="], "--constraint 'Owner ==': expected"),
        (["--since", "2025"], "--since '2025': expected a date"),
        (["--since", "1d", "--until", "2d"], "earlier than --until"),
        (["--top", "-1"], "--top -1: expected"),
        (["--html", "/no/such/page.html"], "cannot write /no/such/page.html"),
    ],
)
def test_a_mistake_is_named_in_one_line(report, options, said):
    assert report(ad(), *options, status=1) == "" and said in report.err and report.err.count("\n") == 1


def test_a_file_that_is_no_history_leaves_the_last_page_as_it_was(report, tmp_path):
    (tmp_path / "page.html").write_text("last")
    report(random.Random(1).randbytes(10000), "--html", str(tmp_path / "page.html"), status=1)
    assert "holds no whole job ad" in report.err and (tmp_path / "page.html").read_text() == "last"
    assert {path.name for path in tmp_path.iterdir()} == {"history", "page.html"}


def test_progress_goes_to_standard_error_unless_it_is_quiet(report, monkeypatch):
    monkeypatch.setattr(histories, "_RECORDS_A_LINE", 10)
    monkeypatch.setattr(sources, "_BLOCK", 500)
    history = [ad() for _ in range(400)]
    assert "Read" not in report(history)
    shares = [int(share) for share in re.findall(r"Read \d+ records \((\d+) %\)\n", report.err)]
    assert len(shares) == 40 and shares == sorted(shares) and shares[0] < 25 and shares[-1] == 100
    assert report(history, "--quiet") and not report.err


HOSTILE = ["<script>alert(1)</script>", "'><img src=x>", r"$\frac{a$ &", "_hidden", "{{ 7 * 7 }}", "\x1b[2J\r\u202e"]
FORMULAS = ["=1+1", "+1", "-1+1", "@SUM(A1)", " =1", "\uff1d1"]


def test_text_is_no_formula_in_csv(report):
    history = [ad(JobType=f'"{name}"') for name in (*FORMULAS, "\t=1", "a;=1")]
    assert set(jobs_by(report, history, "type")) == {*("'" + name for name in FORMULAS), r"\t=1", "a;=1"}
    assert '\n"a;=1",' in report.out


def test_text_does_not_steer_the_terminal_or_break_the_columns(report):
    history = "".join(ad(JobType=f'"{name}"') for name in (*HOSTILE, "x" * 500, "BYTES", "日本"))
    lines = report(history.encode().replace(b"BYTES", b"\xff\x9b")).replace("日本", "wide").split("\n")[:-1]
    assert len(lines) == 10 and all(map(str.isprintable, lines)) and len({*map(len, lines)}) == 1


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.texts, self.links = set(), set(), []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.add(data)


def test_text_stays_text_in_the_page_and_its_plots_and_the_page_needs_no_other_file(report):
    history = [ad(JobType=f'"{name}"', CompletionDate=NEW_YEAR + day * DAY) for name in HOSTILE for day in (0, 1, 3)]
    shown = Page(report(history, "--by", "type", "--period", "day", "--constraint", '"<b>" != ""', "--html", "-"))
    names = {*map(visible, HOSTILE)}
    assert names <= shown.texts and not {"script", "b", "link"} & shown.tags and len(shown.links) == 2
    for link, most in zip(shown.links, (48, 24)):
        picture = ElementTree.fromstring(base64.b64decode(link.removeprefix("data:image/svg+xml;base64,")))
        assert {text.shortened(name, most) for name in names} <= {words.strip() for words in picture.itertext()}


def test_without_matplotlib_the_page_has_its_tables_and_says_what_to_install(report, monkeypatch):
    monkeypatch.setattr(page, "can_plot", lambda: False)
    shown = Page(report(ad(), "--html", "-"))
    assert not shown.links and "50.0 %" in shown.texts and "condor-hooks[plots]" in report.err


@pytest.mark.parametrize(
    ("successes", "trials", "low", "high"), [(81, 263, 0.2553, 0.3662), (0, 20, 0, 0.1611), (29, 29, 0.8830, 1)]
)
def test_the_rates_interval_is_wilsons(successes, trials, low, high):
    assert estimates.rate(successes, trials)[1:] == pytest.approx((low, high), abs=1e-4)


def efficiency(jobs):
    terms = zip(*((cpu, cpu**2, cpu * held) for cpu, held in jobs))
    powers = [sum(held**power for _, held in jobs) for power in range(1, 6)]
    return estimates.efficiency(estimates.Sums(*map(sum, terms), max(cpu / held for cpu, held in jobs), powers))


def test_for_jobs_of_one_length_the_efficiencys_interval_is_students(report):
    (row,) = report([ad(RemoteUserCpu=cpu) for cpu in (1440, 1800, 2160)], "--csv")
    half = 4.303 * 0.1 / 3**0.5
    assert [float(row[f"cpu_efficiency_{end}"]) for end in ("low", "high")] == pytest.approx(
        [0.5 - half, 0.5 + half], 1e-4
    )
    assert efficiency([(500, 1000), (1, 1), (0, 1)]).low is None


@pytest.mark.parametrize("size", [5, 50])
@pytest.mark.parametrize("spread", [0.2, 1.5])
def test_the_efficiencys_interval_holds_the_truth_about_as_often_as_it_says(size, spread):
    chance = random.Random(1)
    samples = ([chance.lognormvariate(8, spread) for _ in range(size)] for _ in range(500))
    found = [efficiency([(held * chance.uniform(0.4, 1), held) for held in sample]) for sample in samples]
    hits = [low <= 0.7 <= high for _, low, high in found if low is not None]
    assert 0.92 < sum(hits) / len(hits) < 0.99
