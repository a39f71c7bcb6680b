"""A report's labels, figures and notes as text, and the report as a table or as CSV."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TextIO

from condor_hooks.common import tables
from condor_hooks.common.tables import visible
from condor_hooks.reporting.estimates import Estimate
from condor_hooks.reporting.job import NEVER_RAN, ON_ACCESS_POINT, OUTCOMES, UNKNOWN, Key, ReportOptions
from condor_hooks.reporting.tally import DUPLICATE, Row, Tally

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
    """Cut the middle out of a long text, since names of jobs and files often differ only at their ends."""
    return text if len(text) <= most else f"{text[: (most - 3) // 2]}...{text[-((most - 2) // 2) :]}"


def headings(options: ReportOptions, by_period: bool) -> list[str]:
    return [*[options.period] * by_period, *map(visible, options.by)]


def labels(row: Row, options: ReportOptions) -> list[str]:
    keys = [_OTHERS] * len(options.by) if row.keys is None else map(_label, row.keys)
    return [*[row.period] * bool(row.period), *keys]


def cells(row: Row) -> list[str]:
    rerun = row.rerun_core_hours / row.core_hours if row.core_hours else None
    counts = (f"{count:,}" for count in (row.jobs, row.failed, row.removed))
    hours = f"{row.core_hours:,.{0 if row.core_hours >= 100 else 2}f}"
    return [*counts, *_estimate(row.success), *_estimate(row.efficiency), hours, _percent(rerun)]


def notes(tally: Tally, top: int) -> list[str]:
    """Sentences that say which jobs the rows leave out."""
    sentences = {
        NEVER_RAN: "Left out, as they were removed before they ran: {:,}",
        ON_ACCESS_POINT: "Left out, as they ran in the scheduler or local universe: {:,}",
        DUPLICATE: "Left out, as another record of the same routed job is counted: {:,}",
        UNKNOWN: "Left out of the success rate, as their outcome is unknown: {:,}",
    }
    lines = [sentence.format(tally.verdicts[name]) for name, sentence in sentences.items() if name in tally.verdicts]
    if 0 < top < tally.groups:
        lines.append(f"Groups that are summed as {_OTHERS}: {tally.groups - top:,} of {tally.groups:,}; see --top")
    return lines if tally.groups else ["No job that ran was found", *lines]


def write_table(rows: Callable[[], Iterable[Row]], options: ReportOptions, out: TextIO) -> None:
    left = [shortened(heading, _WIDEST) for heading in headings(options, bool(options.period))]

    def lines() -> Iterator[Sequence[str]]:
        yield [heading.upper() for heading in (*left, *HEADINGS)]
        for row in rows():
            yield [*(shortened(label, _WIDEST) for label in labels(row, options)), *cells(row)]

    out.writelines(line + "\n" for line in tables.aligned(lines, len(left)))


def write_csv(rows: Iterable[Row], options: ReportOptions, out: TextIO) -> None:
    def fields(row: Row) -> list[Key]:
        names: list[Key] = [*labels(row, options)]
        for column, key in enumerate(row.keys or (), bool(row.period)):
            if isinstance(key, (int, float)):
                names[column] = key
        figures = (*row.success, *row.efficiency, row.core_hours, row.rerun_core_hours)
        counts = (row.jobs, row.succeeded, row.failed, row.removed, row.unknown)
        return [*names, *counts, *(figure and round(figure, 6) for figure in figures)]

    tables.write_csv([[*headings(options, bool(options.period)), *_FIELDS]], out)
    tables.write_csv(map(fields, rows), out)


def _label(key: Key) -> str:
    return "(undefined)" if key is None else visible(str(key)) or "(empty)"


def _percent(share: float | None) -> str:
    if share is None:
        return "-"
    # Rounding must not turn a few failures into 100 %, or a few successes into 0 %.
    return f"{100 * (min(max(share, 0.001), 0.999) if 0 < share < 1 else share):.1f} %"


def _estimate(estimate: Estimate) -> tuple[str, str]:
    value, low, high = estimate
    return _percent(value), "-" if low is None or high is None else f"{100 * low:.1f} to {100 * high:.1f}"
