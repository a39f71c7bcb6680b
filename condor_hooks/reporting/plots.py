"""A report's pictures, as SVG."""

from __future__ import annotations

import io
import warnings
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any, NamedTuple

import matplotlib
from matplotlib import dates, ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure

from condor_hooks.reporting import text
from condor_hooks.reporting.estimates import Estimate
from condor_hooks.reporting.job import PERIODS, PLACES, ReportOptions
from condor_hooks.reporting.tally import Row

MOST_GROUPS = 30
_MOST_PANELS = 10
_MOST_BARS = 40  # over more periods than this, intervals are bands where they can be
# Okabe and Ito's colours, which the colour-blind can tell apart.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#555555")
_MARKERS = "osD^vPX"
# A value with no interval gets a hollow marker, as it would otherwise look the most exact.
_HOLLOW: dict[str, Any] = {"markerfacecolor": "white", "zorder": 3}
_MEASURES = {"success": "Success rate", "efficiency": "CPU efficiency"}
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",  # the browser has fonts for more scripts
    "font.size": 9,
    "figure.constrained_layout.h_pad": 0.09,
    "figure.constrained_layout.w_pad": 0.09,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": "#e4e4e4",
}
_Panels = dict[str, dict[str, list[Row]]]  # each line's rows, in the order of time


class Picture(NamedTuple):
    svg: bytes
    groups: int  # that it shows


def draw(totals: Sequence[Row], periods: Iterable[Row], options: ReportOptions) -> list[Picture]:
    """A plot of the totals, and one over time. The last key gives a group its colour, and those before it its panel."""
    groups = [row for row in totals if row.keys is not None]
    names = {row.keys: text.labels(row, options) for row in groups}
    series = [*dict.fromkeys(names[row.keys][-1] for row in sorted(groups, key=lambda row: -row.jobs))]
    series = [*PLACES] if set(series) <= set(PLACES) else series
    panels: _Panels = {}
    for row in periods:
        if row.keys is not None:
            *panel, line = names[row.keys]
            panels.setdefault(", ".join(panel), {}).setdefault(line, []).append(row)
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()  # the user's might hand the labels to LaTeX
        matplotlib.rcParams.update(_STYLE)
        warnings.filterwarnings("ignore", "Glyph .* missing")
        pictures = [Picture(_svg(_groups(groups, [*names.values()], series)), len(groups))]
        if panels := _largest(panels, series[: len(_COLOURS)]):
            figure = _history(panels, series[: len(_COLOURS)], options.period)
            pictures.append(Picture(_svg(figure), sum(map(len, panels.values()))))
        return pictures


def _largest(panels: _Panels, series: Sequence[str]) -> _Panels:
    kept = {name: {line: panel[line] for line in series if line in panel} for name, panel in panels.items()}
    jobs = {name: sum(row.jobs for rows in panel.values() for row in rows) for name, panel in kept.items() if panel}
    return {name: kept[name] for name in sorted(sorted(jobs, key=jobs.__getitem__)[-_MOST_PANELS:], key=str.lower)}


def _groups(rows: Sequence[Row], names: Sequence[Sequence[str]], series: Sequence[str]) -> Figure:
    figure = Figure(figsize=(11, 1 + 0.27 * len(rows)), constrained_layout=True)
    pair = figure.subplots(1, 2, sharey=True)
    for axes, (measure, title) in zip(pair, _MEASURES.items()):
        for y, (row, name) in enumerate(zip(rows, names)):
            estimate = getattr(row, measure)
            if estimate.value is not None:
                style = _style(series.index(name[-1]) if len(series) <= len(_COLOURS) else 0)
                style.update(_HOLLOW if estimate.low is None else {})
                axes.errorbar([estimate.value], [y], xerr=_error_bars([estimate]), capsize=3, clip_on=False, **style)
            if y and name[:-1] != names[y - 1][:-1]:
                axes.axhline(y - 0.5, color="#cccccc", linewidth=0.6)
        axes.set_title(title)
        axes.set_xlim(_percent_limits(axes.get_xlim()))
        _in_percent(axes.xaxis)
        axes.grid(axis="x")
        axes.tick_params(axis="y", length=0)
    pair[0].set_yticks(range(len(rows)), [_literal(", ".join(name), 48) for name in names])
    pair[0].set_ylim(len(rows) - 0.5, -0.5)
    return figure


def _history(panels: _Panels, series: Sequence[str], period: str) -> Figure:
    times = sorted({row.period for panel in panels.values() for rows in panel.values() for row in rows})
    step = {"hour": 1 / 24, "day": 1, "week": 7, "month": 30.5, "year": 365}[period]
    days = {time: float(dates.date2num(datetime.strptime(time, PERIODS[period]))) for time in times}  # type: ignore[no-untyped-call]
    first, last = days[times[0]], days[times[-1]]
    margin = max(step / 2, (last - first) / 50)
    figure = Figure(figsize=(11, 0.7 + 2.2 * len(panels)), constrained_layout=True)
    grid, legend = figure.subplots(len(panels), 2, squeeze=False, sharey="col"), {}
    for name, pair in zip(panels, grid):
        for axes, (measure, title) in zip(pair, _MEASURES.items()):
            for number, line in enumerate(series):
                aside = 0.08 * step * (number - (len(series) - 1) / 2)  # or the bars would hide each other
                points = [(days[row.period] + aside, getattr(row, measure)) for row in panels[name].get(line, ())]
                if points := [point for point in points if point[1].value is not None]:
                    legend[number] = _line(axes, points, step, len(times) > _MOST_BARS, _style(number))
            axes.set_title(f"{title}: {_literal(name, 44)}" if name else title, loc="left")
            axes.set_xlim(first - margin, last + margin)
            ticked = times[:: -(-len(times) // (3 if period == "hour" else 5))]
            if last - first > 2 * step * len(times):  # they are far from even
                ticked = [times[0], times[-1]]
            axes.set_xticks([days[time] for time in ticked], ticked)
            axes.grid(axis="y")
    for axes in grid[0]:
        axes.set_ylim(_percent_limits(axes.get_ylim()))
        _in_percent(axes.yaxis)
    if legend:
        numbers = sorted(legend)
        # A legend drops a label that starts with an underscore.
        words = [" " + _literal(series[number], 24) for number in numbers]
        handles = [legend[number] for number in numbers]
        figure.legend(handles, words, loc="lower center", bbox_to_anchor=(0.5, 1), ncol=4, frameon=False)
    return figure


def _line(axes: Axes, points: Sequence[tuple[float, Estimate]], step: float, dense: bool, style: dict[str, Any]) -> Any:
    """Draw one series, with a gap wherever a period had no jobs."""
    runs: list[list[tuple[float, Estimate]]] = []
    for point in points:
        if not runs or point[0] - runs[-1][-1][0] > 1.5 * step:
            runs.append([])
        runs[-1].append(point)
    gap = (float("nan"), Estimate(float("nan")))
    days, estimates = zip(*(point for run in runs for point in (*run, gap)))
    values, reach = [estimate.value for estimate in estimates], _error_bars(estimates)
    if dense and min(map(len, runs)) > 1:  # a band needs two points
        lows, highs = ([value + sign * far for value, far in zip(values, side)] for sign, side in zip((-1, 1), reach))
        axes.fill_between(days, lows, highs, color=style["color"], alpha=0.2, linewidth=0)
    else:
        axes.errorbar(days, values, yerr=reach, fmt="none", ecolor=style["color"], elinewidth=1)
    hollow = [(day, estimate.value) for day, estimate in points if estimate.low is None]
    axes.plot([day for day, _ in hollow], [value or 0 for _, value in hollow], linestyle="", **style, **_HOLLOW)
    return axes.plot(days, values, linewidth=1, **{**style, "markersize": 1.5 if dense else 4})[0]


def _error_bars(estimates: Sequence[Estimate]) -> list[list[float]]:
    """How far the intervals go down, and how far up."""
    ends = [(estimate.value or 0, estimate.low, estimate.high) for estimate in estimates]
    return [
        [0 if low is None else max(value - low, 0) for value, low, _ in ends],
        [0 if high is None else max(high - value, 0) for value, _, high in ends],
    ]


def _percent_limits(limits: tuple[float, float]) -> tuple[float, float]:
    """Axis limits that reach 100 %, so that a small difference does not look like a large one."""
    return max(min(limits[0], 0.8), -0.02), limits[1] if limits[1] > 1.1 else max(limits[1], 1.01)


def _in_percent(axis: Axis) -> None:
    axis.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 5, 10]))
    axis.set_major_formatter(ticker.PercentFormatter(1, decimals=0, symbol=" %"))


def _style(number: int) -> dict[str, Any]:
    return {"color": _COLOURS[number], "marker": _MARKERS[number], "markersize": 5}


def _literal(label: str, most: int) -> str:
    return text.shortened(label, most).replace("$", r"\$")  # or it would be read as TeX


def _svg(figure: Figure) -> bytes:
    out = io.BytesIO()
    figure.savefig(out, format="svg", bbox_inches="tight", metadata={"Date": None, "Creator": None})
    return out.getvalue()
