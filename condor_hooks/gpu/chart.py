"""The inventory as a picture."""

from __future__ import annotations

from collections.abc import Sequence

from condor_hooks.common.errors import Error
from condor_hooks.gpu.inventory import Row


def draw(rows: Sequence[Row], path: str) -> None:
    """One bar for each row, in the format that the file's ending names."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise Error("a chart needs matplotlib: install condor-hooks[plots]") from None
    figure = Figure(figsize=(10, 1.5 + 0.3 * len(rows)), constrained_layout=True)
    axes = figure.subplots()
    places, left = range(len(rows)), [0] * len(rows)
    parts = {
        ("in use", "tab:blue"): [row.total - row.free - row.offline for row in rows],
        ("free", "lightsteelblue"): [row.free for row in rows],
        ("offline", "tab:red"): [row.offline for row in rows],
    }
    for (label, colour), widths in parts.items():
        axes.barh(places, widths, left=left, label=label, color=colour)
        left = [start + width for start, width in zip(left, widths)]
    labels = [f"{row.site}: {row.model} ({row.capability}, driver {row.driver})" for row in rows]
    axes.set_yticks(places, [label[:100].replace("$", r"\$") for label in labels])  # or it would be read as TeX
    axes.invert_yaxis()
    axes.set_xlim(0, 1.05 * max([1, *left]))
    axes.locator_params(axis="x", integer=True)
    axes.set(xlabel="GPUs", title=f"{sum(left)} GPUs, {sum(row.free for row in rows)} free")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    try:
        figure.savefig(path)
    except (OSError, ValueError) as error:
        raise Error(f"cannot write the chart {path}: {error}") from None
