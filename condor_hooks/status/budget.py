"""A site's budget in words."""

from __future__ import annotations

from collections.abc import Iterator

from condor_hooks.common.text import amount
from condor_hooks.common.times import format_time
from condor_hooks.status.records import BudgetStatus, SiteStatus


def headline(status: SiteStatus) -> str:
    return f"{_share(status)} this {status.budget_period}"


def lines(balance: BudgetStatus | None) -> Iterator[str]:
    if balance is None:
        return
    left, end = f"{amount(balance.left)} {balance.unit}", format_time(balance.end)
    if balance.ended:
        yield f"  Budget: it has ended on {end}, with {left} left"
        return
    parts = [f"{left} left from {format_time(balance.start)} to {end}" + ", spread evenly" * balance.spread]
    if balance.committed:
        parts.append(f"allocations may take {amount(balance.committed)} of them")
    if not balance.left:
        parts.append("it has run out")
    elif balance.runs_out is None or balance.runs_out >= balance.end:
        parts.append(f"at {amount(balance.per_day)} a day it lasts to its end")
    else:
        parts.append(f"at {amount(balance.per_day)} a day it runs out on {format_time(balance.runs_out)}")
    yield f"  Budget: {'; '.join(parts)}"


def alarm(status: SiteStatus, share: float) -> str:
    balance = status.balance
    if balance is not None and balance.ended:
        return f"the grant has ended on {format_time(balance.end)}"
    spent, limit, _ = _figures(status)
    return f"{_share(status)} of this {status.budget_period} are spent" if limit and spent >= share * limit else ""


def _figures(status: SiteStatus) -> tuple[float, float, str]:
    if balance := status.balance:
        return balance.spent, balance.amount, balance.unit
    return status.core_hours, status.budget, "core-hours"


def _share(status: SiteStatus) -> str:
    spent, limit, unit = _figures(status)
    return f"{spent:.0f}{f' of {amount(limit)}' if limit else ''} {unit}"
