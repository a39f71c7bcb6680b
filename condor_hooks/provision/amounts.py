"""The knob types of a budget: amounts of hours as people type them, charge factors and dates."""

from __future__ import annotations

import re
from decimal import Decimal
from typing import NamedTuple

from condor_hooks.common.times import parse_date
from condor_hooks.condor.knobs import KnobType, Mistake
from condor_hooks.provision.records import CORE_HOURS, GPU_HOURS, NODE_HOURS

_LARGEST = 10**12
_MULTIPLES = {"": 1, "k": 10**3, "thousand": 10**3, "m": 10**6, "mio": 10**6, "million": 10**6, "g": 10**9}
_UNITS = {"core": CORE_HOURS, "cpu": CORE_HOURS, "node": NODE_HOURS, "gpu": GPU_HOURS}
_AMOUNT = re.compile(
    r"\+?(?P<number>[\d.,_'\s]*\d\.?(?:e\+?\d\d?)?)\s*(?P<multiple>|k|thousand|m|mio|million|g)\s*"
    r"(?:(?:(?P<unit>core|cpu|node|gpu)s?[-_*.\s]*)?(?:h|hrs?|hours?))?"
)


class Amount(NamedTuple):
    hours: float
    unit: str  # empty if none was written


def _number(text: str) -> Decimal:
    """Thousands may be set apart. What reads differently in English and in German is refused."""
    grouped = re.fullmatch(r"[1-9]\d{0,2}([,'\s])\d{3}(\1\d{3})*(\.\d+)?|[1-9]\d{0,2}(\.\d{3}){2,}", text)
    if grouped:
        return Decimal(text.replace(grouped[1] or ".", ""))
    if not re.fullmatch(r"(\d+(_\d+)*\.?\d*|\.\d+)(e\+?\d+)?", text):
        raise Mistake("write a fraction with a point, and set thousands apart in groups of three")
    return Decimal(text)


def _amount(text: str) -> Amount:
    if not (found := _AMOUNT.fullmatch(text.lower())):
        raise ValueError(text)
    if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", found["number"]) and not found["multiple"]:
        raise Mistake(f"{found['number']} may mean thousands, so leave out the point, or else add a 0")
    hours = _number(found["number"]) * _MULTIPLES[found["multiple"]]
    if hours > _LARGEST:
        raise Mistake(f"it is above {_LARGEST}")
    return Amount(float(hours), _UNITS.get(found["unit"], ""))


def _factor(text: str) -> float:
    found = re.fullmatch(r"(\d{1,6}(?:\.\d*)?|\.\d+)\s*(?:/\s*([1-9]\d{0,5})|x)?", text.lower())
    if not found:
        raise ValueError(text)
    return float(found[1]) / int(found[2] or 1)


def date(end: bool = False) -> KnobType[float]:
    """An empty one is 0. With `end`, a day includes itself."""
    expected = "a date such as 2027-03-31 or 2027-03-31 12:00, in UTC unless it has an offset"
    return KnobType(expected, lambda text: parse_date(text, end=end) if text else 0.0)


AMOUNT = KnobType("hours such as 1,500,000 or 1.5M, with core-hours, node-hours or GPU-hours if need be", _amount)
FACTOR = KnobType("a number such as 2, 0.5 or 1/3", _factor)
