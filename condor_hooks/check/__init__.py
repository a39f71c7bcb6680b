"""Tries all that a host's roles need. Each failure says what to change."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

GOOD, DOUBTFUL, FAILED = "ok", "warn", "FAIL"


class Finding(NamedTuple):
    verdict: str
    subject: str
    text: str


def verdicts(subject: str, problems: Iterable[str], otherwise: str) -> Iterator[Finding]:
    """A failure for each line of the problems. If there are none, one good finding with the text `otherwise`."""
    lines = [*dict.fromkeys(line for problem in problems for line in problem.splitlines())]
    yield from [Finding(FAILED, subject, line) for line in lines] or [Finding(GOOD, subject, otherwise)]
