"""Moments, as people write and read them. One without a time zone is in UTC."""

import re
import time
from datetime import datetime, timedelta, timezone
from typing import Optional

from condor_hooks.common.durations import parse_duration

PAST = "a date such as 2026-03, 2026-03-01 or '2026-03-01 12:00', or a time ago such as 12h or 30d"
FUTURE = "a time such as '2027-01-05 08:00' or 08:00, or a time from now such as +2h"

_DAY = r"(?P<year>\d{4})(?:[-/](?P<month>\d\d?)(?:[-/](?P<day>\d\d?))?|(?P<month2>\d\d)(?P<day2>\d\d))"
_CLOCK = r"(?P<hour>\d\d?)(?::?(?P<minute>\d\d)(?::?(?P<second>\d\d(?:[.,]\d+)?))?)?"
_ZONE = r"\s*(?P<zone>[a-z]+|(?:utc|gmt)?[+-]\d\d?(?::?\d\d)?)?"
_DATE = re.compile(rf"{_DAY}(?:(?:[t_]|\s+){_CLOCK})?{_ZONE}")
_NEAR = re.compile(rf"(?P<word>yesterday|today|tomorrow)?\s*(?P<clock>\d\d?:\d\d(?::\d\d)?)?{_ZONE}")
_RELATIVE = re.compile(r"(?:now\s*(?=[+-]))?(?P<sign>[+-]|in\s)?\s*(?P<length>.+?)(?P<ago>\s+ago)?")
_DAYS_AWAY = {"yesterday": -1, "today": 0, "tomorrow": 1}


def parse_date(text: str, local: bool = False, end: bool = False) -> float:
    """A moment that does not depend on the present, such as "2026-03" or "2026-03-01 12:00 +01:00".

    With `local`, one without a zone is in this host's. With `end`, a day or a month stands for its end.
    Raises ValueError.
    """
    text = text.strip().lower()
    if re.fullmatch(r"@\d{1,10}(\.\d+)?|\d{10}", text):  # a Unix time, as job ads have them
        return float(text.lstrip("@"))
    found = _DATE.fullmatch(text)
    if not found:
        raise ValueError(text)
    day = found["day"] or found["day2"]
    hour, minute = int(found["hour"] or 0), int(found["minute"] or 0)
    second = float((found["second"] or "0").replace(",", "."))
    out_of_range = minute > 59 or second >= 60 or (hour, minute, second) > (24, 0, 0)
    # Without these checks, "2026-03-011" could pass for March in another zone.
    stray = (not day and found["hour"]) or (not found["hour"] and (found["zone"] or "").startswith(("+", "-")))
    if out_of_range or stray or not 1970 <= int(found["year"]) < 9999:
        raise ValueError(text)
    moment = datetime(int(found["year"]), int(found["month"] or found["month2"]), int(day or 1))
    if end and not found["hour"]:
        moment = moment + timedelta(1) if day else (moment + timedelta(31)).replace(day=1)
    moment += timedelta(hours=hour, minutes=minute, seconds=second)
    return moment.replace(tzinfo=_zone(found["zone"], local)).timestamp()


def parse_time(text: str, now: float, future: bool = False, local: bool = False) -> float:
    """What `parse_date` takes, and "now", "tomorrow 08:00", "+2h" or "30d ago". Raises ValueError.

    "30d" and "08:00" lie in the past, or with `future` they lie ahead.
    """
    text = text.strip().lower()
    if text == "now":
        return now
    if re.match(r"@|\d{4}[-/]|\d{8}", text):
        return parse_date(text, local)
    near = _NEAR.fullmatch(text)
    # To a batch system, 12:00:00 is a length of time.
    if near and (near["word"] or (near["clock"] or "").count(":") == 1 or (near["clock"] and near["zone"])):
        today = datetime.fromtimestamp(now, _zone(near["zone"], local)).date()

        def on(days: int, clock: str = near["clock"] or "00:00", zone: str = near["zone"] or "") -> float:
            return parse_date(f"{today + timedelta(days)} {clock} {zone}", local)

        if near["word"]:
            return on(_DAYS_AWAY[near["word"]])
        return on(on(0) < now) if future else on(-(on(0) > now))
    found = _RELATIVE.fullmatch(text)
    if not found or (found["sign"] and found["ago"]):
        raise ValueError(text)
    # A bare number might be a year or a number of seconds, and a bare 08:00:00 might be tomorrow morning.
    if not found["sign"] and (text.isdigit() or (future and near)):
        raise ValueError(text)
    ahead = found["sign"] != "-" if found["sign"] else future and not found["ago"]
    length = re.sub(r"^(\d+)\s*w(?:eeks?)?\b", lambda weeks: f"{7 * int(weeks[1])}d", found["length"])
    moment = now + parse_duration(length) * (1 if ahead else -1)
    if moment > parse_date("9998-01"):
        raise ValueError(text)
    return max(0.0, moment)


def format_time(moment: float) -> str:
    """Such as "2027-01-05 08:00 UTC", which `parse_date` reads."""
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(moment))


def _zone(name: Optional[str], local: bool) -> Optional[timezone]:
    """None stands for this host's zone, whose offset depends on the date."""
    if name == "local" or (not name and local):
        return None
    if not name or name in ("z", "utc", "gmt"):
        return timezone.utc
    own = dict(zip(map(str.lower, reversed(time.tzname)), (time.altzone, time.timezone)))
    if name in own:  # Other abbreviations are refused, because many have several meanings.
        return timezone(timedelta(seconds=-own[name]))
    offset = re.fullmatch(r"(?:utc|gmt)?([+-])(\d\d?):?([0-5]\d)?", name)
    if not offset:
        raise ValueError(name)
    return timezone(timedelta(hours=int(offset[2]), minutes=int(offset[3] or 0)) * (-1 if offset[1] == "-" else 1))
