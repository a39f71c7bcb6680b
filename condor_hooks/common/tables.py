"""Rows as a text table, as CSV and as JSON. Any cell may hold a user's text, which is made harmless here."""

import csv
import json
import unicodedata
from typing import Any, Callable, Iterable, Iterator, List, Optional, Sequence, TextIO


def visible(text: str) -> str:
    """The text with escapes for characters that would steer a terminal, reverse the text, or be illegal in XML."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def table(rows: Sequence[Sequence[str]]) -> List[str]:
    """The lines of an indented table whose columns are aligned to the left."""
    return ["  " + line for line in aligned(lambda: rows)]


def aligned(rows: Callable[[], Iterable[Sequence[str]]], first_right: Optional[int] = None) -> Iterator[str]:
    """The lines of a table. Columns from number `first_right` on are aligned to the right.

    `rows` is called twice, to measure and to print, because a report's rows may not fit in memory.
    """
    widths: List[int] = []
    for row in rows():
        widths = [*map(max, widths or [0] * len(row), (_width(visible(cell)) for cell in row))]
    for row in rows():
        cells = []
        for column, (cell, width) in enumerate(zip(map(visible, row), widths)):
            gap = " " * (width - _width(cell))
            cells.append(cell + gap if first_right is None or column < first_right else gap + cell)
        yield "  ".join(cells).rstrip()


def write_csv(rows: Iterable[Sequence[object]], out: TextIO) -> None:
    # All text is quoted, because some spreadsheets split at a semicolon and would find a formula after it.
    writer = csv.writer(out, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows([_no_formula(visible(cell)) if isinstance(cell, str) else cell for cell in row] for row in rows)


def write_records(names: Sequence[str], rows: Sequence[Sequence[Any]], form: str, out: TextIO) -> None:
    """Write named columns as "json", as "csv", or else as a table with two decimals and a dash for None."""
    if form == "json":
        print(json.dumps([dict(zip(names, row)) for row in rows], indent=2), file=out)
    elif form == "csv":
        write_csv(
            [names, *([round(cell, 6) if isinstance(cell, float) else cell for cell in row] for row in rows)], out
        )
    else:
        headings = [name.upper().replace("_", " ") for name in names]
        print(*table([headings, *([*map(_cell, row)] for row in rows)]), sep="\n", file=out)


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.2f}"
    return "-" if value is None else str(value)


def _no_formula(text: str) -> str:
    first = unicodedata.normalize("NFKC", text.lstrip()[:1])  # Some spreadsheets take the full-width signs too.
    return "'" + text if first in ("=", "+", "-", "@") else text


def _width(text: str) -> int:
    """How many columns of a terminal the text takes."""
    if len(text.encode()) == len(text):
        return len(text)
    return sum(0 if unicodedata.combining(char) else 1 + (unicodedata.east_asian_width(char) in "WF") for char in text)
