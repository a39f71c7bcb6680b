"""Tables, durations and state files."""

import io
import json

import pytest

from condor_hooks.common import tables
from condor_hooks.common.durations import format_duration, parse_duration
from condor_hooks.common.state_files import load_state, save_state


def written(form, rows):
    tables.write_records(["job_name", "hours"], rows, form, out := io.StringIO())
    return out.getvalue()


def test_a_table_is_aligned_by_what_a_terminal_shows():
    rows = [["A", "B"], ["\N{CJK UNIFIED IDEOGRAPH-4E2D}", "10"], ["\n", ""]]
    assert tables.table(rows) == ["  A   B", "  \N{CJK UNIFIED IDEOGRAPH-4E2D}  10", "  \\n"]
    assert [*tables.aligned(lambda: rows, 1)][:2] == ["A    B", "\N{CJK UNIFIED IDEOGRAPH-4E2D}  10"]


def test_a_users_text_steers_no_terminal_and_is_no_formula():
    rows = [["=1+\x1b[2J", 1 / 3], [" \N{FULLWIDTH PLUS SIGN}1", None], ["a;@b", -2]]
    assert written("csv", rows).splitlines() == [
        '"job_name","hours"',
        '"\'=1+\\x1b[2J",0.333333',
        '"\' \N{FULLWIDTH PLUS SIGN}1",""',
        '"a;@b",-2',
    ]
    assert written(None, rows).splitlines()[:2] == ["  JOB NAME    HOURS", "  =1+\\x1b[2J  0.33"]
    assert json.loads(written("json", rows))[0] == {"job_name": "=1+\x1b[2J", "hours": 1 / 3}


@pytest.mark.parametrize(
    ("text", "seconds"), [("90", 90), ("1.5 H", 5400), ("1h30m", 5400), ("1 day  2 s", 86402), ("1-12:00:01", 129601)]
)
def test_a_duration_is_read(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "h", "-1", "1h30", "1 2h", "12:00", "1:60:00", "1 week", "1e3", "inf"])
def test_an_unclear_duration_is_refused(text):
    with pytest.raises(ValueError):
        parse_duration(text)


def test_a_duration_is_worded_in_seconds_minutes_or_hours():
    assert [*map(format_duration, (0, 119, 120, 7199))] == ["0 s", "119 s", "2 min", "119 min"]
    assert [*map(format_duration, (7259, 90060))] == ["2 h", "25 h 1 min"]


def test_a_state_file_has_its_format_and_is_read_back(tmp_path):
    save_state(tmp_path / "state", file="x")
    assert (tmp_path / "state").read_text() == '{"format": 1, "file": "x"}'
    assert load_state(tmp_path / "state", lambda fields: fields["file"]) == "x"


@pytest.mark.parametrize("text", [None, "", '{"format": 1, "fi', "[]", '{"format": 1}', '{"format": 2, "file": "x"}'])
def test_a_missing_damaged_or_foreign_state_file_counts_as_none(tmp_path, text):
    if text is not None:
        (tmp_path / "state").write_text(text)
    assert load_state(tmp_path / "state", lambda fields: fields["file"]) is None
