"""A report as one HTML file that needs no other, and has no script."""

from __future__ import annotations

import base64
import importlib.util
import itertools
import time
from collections.abc import Iterator, Sequence
from importlib import resources
from typing import TextIO

import jinja2

from condor_hooks import __version__
from condor_hooks.common.tables import visible
from condor_hooks.reporting import text
from condor_hooks.reporting.job import OUTCOMES, ReportOptions
from condor_hooks.reporting.tally import Tally

_LONGEST = 200
NO_PLOTS = "The page has no plots, as matplotlib is missing: install condor-hooks[plots]"


def can_plot() -> bool:
    return importlib.util.find_spec("matplotlib") is not None


def write(
    tally: Tally, options: ReportOptions, top: int, sources: Sequence[str], notes: Sequence[str], out: TextIO
) -> None:
    def rows(by_period: bool) -> Iterator[tuple[list[str], list[str]]]:
        for row in tally.rows(top, by_period):
            yield [text.shortened(label, _LONGEST) for label in text.labels(row, options)], text.cells(row)

    source = (resources.files("condor_hooks.reporting") / "page.html").read_text(encoding="utf-8")
    template = jinja2.Template(source, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    tables = [("Overall", False), *[(f"By {options.period}", True)] * bool(options.period)]
    pictures = _pictures(tally, options, top) if tally.groups and can_plot() else []
    parts = template.generate(
        by=text.headings(options, False),
        jobs=sum(tally.verdicts.get(outcome, 0) for outcome in OUTCOMES),
        span=[_moment(seconds) for seconds in (tally.first, tally.last) if seconds is not None],
        constraint=visible(options.constraint),
        success=visible(options.success),
        sections=[
            (title, picture, text.headings(options, by_period), rows(by_period))
            for (title, by_period), picture in itertools.zip_longest(tables, pictures)
        ],
        groups=tally.groups,
        headings=text.HEADINGS,
        notes=map(visible, notes),
        sources=[*map(visible, sources)],
        version=__version__,
        written=_moment(time.time()),
    )
    out.writelines(parts)


def _pictures(tally: Tally, options: ReportOptions, top: int) -> list[tuple[str, int]]:
    from condor_hooks.reporting import plots

    most = min(top or plots.MOST_GROUPS, plots.MOST_GROUPS)
    drawn = plots.draw([*tally.rows(most)], tally.rows(most, True) if options.period else (), options)
    return [(base64.b64encode(svg).decode(), groups) for svg, groups in drawn]


def _moment(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(seconds))
