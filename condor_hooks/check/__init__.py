"""Tries all that a host's roles need. Each failure says what to change."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

GOOD, DOUBTFUL, FAILED = "ok", "warn", "FAIL"
WAITING = "wait"  # in place of a verdict, for a line that only tells of progress


class Finding(NamedTuple):
    verdict: str
    subject: str
    text: str
    change: str = ""  # lines for the site file that would put it right
    is_guess: bool = False  # the login host stands in for a node, whose self-test would tell


class NodeCheck(NamedTuple):
    """What `check --node` is asked for."""

    node_type: str  # empty for all
    timeout: float  # for each allocation, with its wait in the queue
    lifetime: float


def verdicts(subject: str, problems: Iterable[str], otherwise: str) -> Iterator[Finding]:
    """A failure for each line of the problems. If there are none, one good finding with the text `otherwise`."""
    lines = [*dict.fromkeys(line for problem in problems for line in problem.splitlines())]
    yield from [Finding(FAILED, subject, line) for line in lines] or [Finding(GOOD, subject, otherwise)]


def sentences(*parts: str) -> str:
    return ". ".join(part.rstrip(".") for part in parts if part).replace("?. ", "? ")
