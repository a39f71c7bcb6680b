"""Finding and following one job, as `logs` and `trace` do."""

import json
import os
from datetime import datetime

import pytest
from ledgers import APRIL, entry

from condor_hooks.accounting import job_events
from condor_hooks.common.errors import Error
from condor_hooks.condor.tools import tool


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
