"""How a job and its scripts have ended, as lines for .job.ad.out."""

from __future__ import annotations

from condor_hooks.protocol.life_cycle import MAIN, PROGRAMS, Exit
from condor_hooks.protocol.messages import EXITED, HOLD, SIGNALLED, Outcome

_POSSIBLE = {EXITED: range(256), SIGNALLED: range(1, 127)}


def is_possible(ended: Exit) -> bool:
    return ended.code in _POSSIBLE.get(ended.kind, ())


def attributes(outcome: Outcome) -> str:
    """A job that is held has only its scripts' endings. Any other has none unless it has ended itself."""
    exits = dict(outcome.exits or {})
    if outcome.kind in _POSSIBLE:
        exits[MAIN] = Exit(outcome.kind, outcome.code)
    exits = {name: ended for name, ended in exits.items() if name in PROGRAMS and is_possible(ended)}
    if outcome.kind == HOLD:
        exits.pop(MAIN, None)
    elif MAIN not in exits:
        return ""
    lines = [
        f"{name}ExitBySignal = {kind == SIGNALLED}\n{name}Exit{'Signal' if kind == SIGNALLED else 'Code'} = {code}\n"
        for name, (kind, code) in exits.items()
    ]
    return "".join(lines) + ("JobCoreDumped = true\n" if outcome.core_dumped else "")


def or_killed(lines: str) -> str:
    """Of a job without an ending, the shadow would take the hook's exit code, which is 0."""
    return lines if "\nExitBySignal" in f"\n{lines}" else lines + "ExitBySignal = true\nExitSignal = 9\n"
