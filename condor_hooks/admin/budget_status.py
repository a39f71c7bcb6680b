"""A site's budget as its status shows it."""

from __future__ import annotations

from typing import NamedTuple

from condor_hooks.config.settings import Site
from condor_hooks.provision.balance import Balance
from condor_hooks.provision.budget import core_seconds
from condor_hooks.provision.records import CORE_HOURS, Situation
from condor_hooks.status.records import BudgetStatus


class BudgetFigures(NamedTuple):
    """The fields of a SiteStatus that have these names."""

    core_hours: float
    budget: float
    budget_period: str
    balance: BudgetStatus | None


def budget_figures(site: Site, situation: Situation) -> BudgetFigures:
    """The terms are those by which the daemon has counted, even if the knobs on disk have changed since."""
    terms = site.limits.terms if situation.tally is None else situation.tally.terms
    balance, held = Balance(terms, site.types, situation), [live.allocation for live in situation.held]
    running = [allocation.charge(allocation.started, situation.now) for allocation in held if allocation.started]
    hours = terms.hours if terms.unit == CORE_HOURS else 0
    used = balance.spent if hours else situation.spent + core_seconds(running, balance.window)
    status = None
    if terms.hours and situation.tally is not None:
        status = BudgetStatus(
            unit=terms.unit,
            amount=terms.hours,
            spent=_hours(balance.spent),
            left=_hours(balance.left),
            committed=_hours(balance.promised(held, balance.window)),
            per_day=_hours(86400 * balance.recent_rate),
            spread=terms.spread,
            start=round(balance.window[0]),
            end=round(balance.window[1]),
            runs_out=None if balance.runs_out is None else round(balance.runs_out),
            ended=situation.now >= balance.window[1],
        )
    return BudgetFigures(_hours(used), int(hours) if hours == int(hours) else hours, terms.period, status)


def _hours(seconds: float) -> float:
    return round(seconds / 3600, 2)
