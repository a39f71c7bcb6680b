"""Finds the lines of a route or transform that the router accepts, but that do not do what they say."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterator

_SETTINGS = (
    "TargetUniverse", "GridResource", "MaxJobs", "MaxIdleJobs", "FailureRateThreshold", "JobFailureTest",
    "JobShouldBeSandboxed", "EditJobInPlace", "UseSharedX509UserProxy", "SharedX509UserProxy", "SendIDTokens",
)  # fmt: skip
_OLD_STEP = re.compile(r"(eval_set_|set_|copy_|delete_|\+|my\.)(\w+)", re.IGNORECASE)
_STRING = r'"(?:[^"\\]|\\.)*"'


def problems(text: str, macros_in_use: set[str]) -> Iterator[str]:
    """`text` is the unexpanded definition, and `macros_in_use` has what any route or transform reads, in lower case."""
    if text.lstrip().startswith(("[", "/*")):  # In the old syntax, all of these lines mean what they say.
        return
    depth, tests = 0, 0
    for line in map(str.strip, text.splitlines()):
        if assignment := re.fullmatch(r"(\+?[\w.]+)\s*[=:](.*)", line):
            if assignment[1].lower() not in macros_in_use:
                yield from _assignment_problems(assignment[1], assignment[2], text)
            continue
        keyword, _, rest = " ".join(line.split()).partition(" ")
        depth += {"if": 1, "endif": -1}.get(keyword.lower(), 0)
        if keyword.lower() == "requirements":
            tests += 1
            if depth:
                yield "has REQUIREMENTS inside an `if`, which the router applies whatever the condition is"
            elif tests == 2:
                yield "has several REQUIREMENTS, of which only the last counts: join them with &&"
            yield from _requirements_problems(rest)


def macros(texts: list[str]) -> set[str]:
    found = re.findall(r"(?:\$\w*\(|\bdefined\s+)([\w.]+)", "\n".join(texts), re.IGNORECASE)
    return {name.lower() for name in found if not name.lower().startswith("my.")}


def _assignment_problems(name: str, value: str, text: str) -> Iterator[str]:
    known = {setting.lower(): setting for setting in _SETTINGS}
    ignored = f"says `{name} = ...`, which the router ignores:"
    if name.lower() == "requirements":
        yield f"{ignored} write `REQUIREMENTS {value.strip()}`, without =, to select jobs"
    elif name.lower() == "universe":
        if not re.search(r"(?im)^\s*(TargetUniverse\s*=|universe\s+\w)", text):
            yield f"{ignored} write `UNIVERSE {value.strip()}`, without ="
    elif step := _OLD_STEP.fullmatch(name):
        verb = step[1].replace("_", "").upper() if step[1].endswith("_") else "SET"
        yield f"{ignored} write `{verb} {step[2]} ...`"
    elif name.lower() in known:
        if "#" in re.sub(_STRING, "", value):
            yield f"has a comment after {name}, which the router takes for a part of the value"
    elif close := difflib.get_close_matches(name.lower(), known, 1, 0.87):
        yield f"{ignored} did you mean {known[close[0]]}?"


def _requirements_problems(test: str) -> Iterator[str]:
    code = re.sub(_STRING, "", test)
    if re.search(r"\bTARGET\s*\.", code, re.IGNORECASE):
        yield "has TARGET. in its REQUIREMENTS, which is undefined there: leave it out"
    if "$(" in test:
        yield "has $(...) in its REQUIREMENTS, which the router does not expand"
    if "//" in code:
        yield "has a comment after its REQUIREMENTS, which makes the router exit"
