"""Lengths of time, as people write and read them."""

import re

_NUMBER = r"\d{1,15}(?:\.\d+)?"
_SPELLINGS = {
    1: ",s,sec,secs,second,seconds",
    60: "m,min,mins,minute,minutes",
    3600: "h,hr,hrs,hour,hours",
    86400: "d,day,days",
}
_SECONDS_IN = {unit: seconds for seconds, units in _SPELLINGS.items() for unit in units.split(",")}


def parse_duration(text: str) -> float:
    """The seconds in "90", "1.5h", "1h 30m" or "1-12:00:00". Raises ValueError for anything else."""
    # Batch systems write clock times. Two fields are refused, because Slurm means minutes by them and people hours.
    clock = re.fullmatch(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)", text)
    text = "{}d {}h {}m {}s".format(*clock.groups("0")) if clock else text.lower()
    parts = re.findall(rf"({_NUMBER})\s*([a-z]*)", text)
    well_formed = re.fullmatch(rf"{_NUMBER}\s*|({_NUMBER}\s*[a-z]+\s*)*{_NUMBER}\s*[a-z]+", text)
    if not well_formed or any(unit not in _SECONDS_IN for _, unit in parts):
        raise ValueError(text)
    return sum(float(number) * _SECONDS_IN[unit] for number, unit in parts)


def format_duration(seconds: float) -> str:
    """Such as "23 s", "5 min" from two minutes on, and "7 h 50 min" from two hours on."""
    hours, minutes = divmod(int(seconds // 60), 60)
    if hours >= 2:
        return f"{hours} h {minutes} min" if minutes else f"{hours} h"
    return f"{seconds // 60:.0f} min" if seconds >= 120 else f"{seconds:.0f} s"
