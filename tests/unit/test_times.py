"""The one grammar of moments."""

import time

import pytest

from condor_hooks.common.times import format_time, parse_date, parse_time

MARCH = 1772323200  # 2026-03-01 in UTC
HOUR, DAY = 3600, 86400
NOW = MARCH + 10 * HOUR


@pytest.fixture(autouse=True)
def in_madrid():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("texts", "seconds"),
    [
        ("2026-03|2026-3|2026-03-01| 2026/3/1 |20260301|2026-03-01Z|2026-03-01 UTC|2026-02-28 24:00|today", 0),
        ("2026-03-01T12:00|2026-03-01 12:00:00|2026-03-01t12|20260301T120000Z|2026-03-01_12:00 gmt", 12 * HOUR),
        ("2026-03-01T13:00+01:00|2026-03-01 13:00 +0100|2026-03-01T06:30-05:30|2026-03-01 13:00 UTC+1", 12 * HOUR),
        ("2026-03-01 13:00 local|2026-03-01 13:00 CET|2026-03-01 14:00 CEST|today 13:00 local", 12 * HOUR),
        ("2026-03-01T00:00:01.500000+00:00|@1772323201.5", 1.5),
        ("2026-04-01 local", 31 * DAY - 2 * HOUR),
        ("1772323200|@1772323200|10h ago|now-10hours|now - 10h|-10h|-10:00:00", 0),
        ("now|NOW|+0", 10 * HOUR),
        ("+2h|in 2 hours|now+2hours|+1h 60m|+7200|+2:00:00", 12 * HOUR),
        ("tomorrow 08:00|tomorrow 8:00:00|Tomorrow 09:00+01:00", DAY + 8 * HOUR),
        ("yesterday", -DAY),
    ],
)
@pytest.mark.parametrize("future", [False, True])
def test_these_mean_the_same_to_every_option(texts, seconds, future):
    assert {text: parse_time(text, NOW, future) - MARCH for text in texts.split("|")} == dict.fromkeys(
        texts.split("|"), seconds
    )


@pytest.mark.parametrize(
    ("text", "past", "ahead"),
    [
        ("2w", -14 * DAY, 14 * DAY),
        ("1d 12h", -36 * HOUR, 36 * HOUR),
        ("08:00", -2 * HOUR, 22 * HOUR),
        ("14:00", -20 * HOUR, 4 * HOUR),
        ("14:00 local", -21 * HOUR, 3 * HOUR),
    ],
)
def test_a_bare_length_or_time_of_day_lies_where_the_option_looks(text, past, ahead):
    assert (parse_time(text, NOW) - NOW, parse_time(text, NOW, future=True) - NOW) == (past, ahead)


@pytest.mark.parametrize(
    "text",
    [
        *("", "2025", "soon", "local", "2026-13", "2026-02-30", "2026-03-011", "2026-03 12:00", "01/03/2026"),
        *("2026-03-01 25:00", "2026-03-01 12:60", "2026-03-01 12:00 IST", "2026-03-01T12:00+25:00", "0001-01-01"),
        *("+2h ago", "+999999999999999d", "3 months", "08:00:00", "@", "nan", "2026-03-01 8pm"),
    ],
)
def test_what_is_wrong_or_has_two_meanings_is_refused(text):
    with pytest.raises(ValueError):
        parse_time(text, NOW, future=True)


def test_a_day_or_a_month_can_stand_for_its_end():
    ends = [parse_date(text, end=True) for text in ("2026-02", "2026-02-28", "2026-03-01 00:00", format_time(MARCH))]
    assert ends == [MARCH] * 4
