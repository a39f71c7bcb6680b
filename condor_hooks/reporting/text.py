"""A report in words, as a table and as CSV. What comes from a job's ad is made harmless here for all of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TextIO

from condor_hooks.common import tables
from condor_hooks.common.tables import visible
from condor_hooks.reporting.estimates import Estimate
from condor_hooks.reporting.job import NEVER_RAN, ON_ACCESS_POINT, OUTCOMES, UNKNOWN, Key, Question
from condor_hooks.reporting.tally import DOUBLE, Row, Tally

HEADINGS = (
    "Jobs",
    "Failed",
    "Removed",
    "Success",
    "95 % interval",
    "CPU efficiency",
    "95 % interval",
    "Core-hours",
    "Rerun",
)
_FIELDS = (
    *("jobs", *OUTCOMES, "success_rate", "success_rate_low", "success_rate_high"),
    *("cpu_efficiency", "cpu_efficiency_low", "cpu_efficiency_high", "core_hours", "rerun_core_hours"),
)
_OTHERS = "(all others)"
_WIDEST = 60


def shortened(text: str, most: int) -> str:
    """Names of jobs and files differ at their ends as often as at their starts."""
    return text if len(text) <= most else f"{text[: (most - 3) // 2]}...{text[-((most - 2) // 2) :]}"


def headings(question: Question, by_period: bool) -> list[str]:
    return [*[question.period] * by_period, *map(visible, question.by)]


def labels(row: Row, question: Question) -> list[str]:
    keys = [_OTHERS] * len(question.by) if row.keys is None else map(_label, row.keys)
    return [*[row.period] * bool(row.period), *keys]


def cells(row: Row) -> list[str]:
    rerun = row.rerun_core_hours / row.core_hours if row.core_hours else None
    counts = (f"{count:,}" for count in (row.jobs, row.failed, row.removed))
    hours = f"{row.core_hours:,.{0 if row.core_hours >= 100 else 2}f}"
    return [*counts, *_estimate(row.success), *_estimate(row.efficiency), hours, _percent(rerun)]


def notes(tally: Tally, top: int) -> list[str]:
    """What the rows leave out."""
    sentences = {
        NEVER_RAN: "Left out, as they were removed before they ran: {:,}",
        ON_ACCESS_POINT: "Left out, as they ran in the scheduler or local universe: {:,}",
        DOUBLE: "Left out, as another record of the same routed job is counted: {:,}",
        UNKNOWN: "Left out of the success rate, as their outcome is unknown: {:,}",
    }
    said = [sentence.format(tally.verdicts[name]) for name, sentence in sentences.items() if name in tally.verdicts]
    if 0 < top < tally.groups:
        said.append(f"Groups that are summed as {_OTHERS}: {tally.groups - top:,} of {tally.groups:,}; see --top")
    return said if tally.groups else ["No job that ran was found", *said]


def write_table(rows: Callable[[], Iterable[Row]], question: Question, out: TextIO) -> None:
    left = [shortened(heading, _WIDEST) for heading in headings(question, bool(question.period))]

    def lines() -> Iterator[Sequence[str]]:
        yield [heading.upper() for heading in (*left, *HEADINGS)]
        for row in rows():
            yield [*(shortened(label, _WIDEST) for label in labels(row, question)), *cells(row)]

    out.writelines(line + "\n" for line in tables.aligned(lines, len(left)))


def write_csv(rows: Iterable[Row], question: Question, out: TextIO) -> None:
    def fields(row: Row) -> list[Key]:
        names: list[Key] = [*labels(row, question)]
        for column, key in enumerate(row.keys or (), bool(row.period)):
            if isinstance(key, (int, float)):
                names[column] = key
        figures = (*row.success, *row.efficiency, row.core_hours, row.rerun_core_hours)
        counts = (row.jobs, row.succeeded, row.failed, row.removed, row.unknown)
        return [*names, *counts, *(figure and round(figure, 6) for figure in figures)]

    tables.write_csv([[*headings(question, bool(question.period)), *_FIELDS]], out)
    tables.write_csv(map(fields, rows), out)


def _label(key: Key) -> str:
    return "(undefined)" if key is None else visible(str(key)) or "(empty)"


def _percent(share: float | None) -> str:
    if share is None:
        return "-"
    # Nearly all is not all, and nearly none is not none.
    return f"{100 * (min(max(share, 0.001), 0.999) if 0 < share < 1 else share):.1f} %"


def _estimate(estimate: Estimate) -> tuple[str, str]:
    value, low, high = estimate
    return _percent(value), "-" if low is None or high is None else f"{100 * low:.1f} to {100 * high:.1f}"
