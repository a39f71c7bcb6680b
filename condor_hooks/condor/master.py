"""Asks condor_master how it is stopping its daemons.

It sends SIGTERM for a graceful and a peaceful shutdown alike, and tells only a startd and a schedd which one it is.
"""

from __future__ import annotations

import contextlib
import enum
import logging
import os
import re
import time
from collections.abc import Mapping
from pathlib import Path

from condor_hooks.common.errors import Error
from condor_hooks.common.text import text_of
from condor_hooks.condor import config, tools

log = logging.getLogger(__name__)
_PATIENCE = 4  # seconds for an answer. After five, the bridge daemon would pass for dead.
_ASK_AGAIN = 10.0
_START_OR_STOP = re.compile(rb"\(CONDOR_MASTER\) STARTING UP|Got SIGTERM\. +Performing (\w+) shutdown")


class Stop(enum.Enum):
    NONE = "none"  # the master is not stopping that daemon
    FAST = "fast"
    GRACEFUL = "graceful"
    PEACEFUL = "peaceful"
    UNKNOWN = "unknown"  # the master has not answered yet

    @property
    def spares_jobs(self) -> bool:
        """Jobs can still be evicted once the answer is known, but an eviction cannot be taken back."""
        return self in (Stop.PEACEFUL, Stop.UNKNOWN)


# The master's words. It also says "Drain" for a peaceful stop of a daemon that it has not restarted before.
_STOPS = {
    "Shutdown,Peaceful": Stop.PEACEFUL,
    "Shutdown,Drain": Stop.PEACEFUL,
    "Shutdown,Graceful": Stop.GRACEFUL,
    "Shutdown,Fast": Stop.FAST,
}


class Shutdown:
    """For a daemon that is told to stop. The master's first answer stays: if it changes its mind, it sends SIGQUIT."""

    def __init__(self) -> None:
        self._states: Mapping[str, str] | None = None
        self._exits_peacefully = False
        self._next_question, self._problem = 0.0, ""

    def of(self, daemon: str) -> Stop:
        """`daemon` is a name in DAEMON_LIST."""
        if self._states is None and time.monotonic() >= self._next_question:
            self._ask()
        if self._states is None:
            return Stop.UNKNOWN
        stop = _STOPS.get(self._states.get(daemon, ""), Stop.NONE)
        return Stop.PEACEFUL if stop is Stop.GRACEFUL and self._exits_peacefully else stop

    def pid(self, daemon: str) -> int:
        return int((self._states or {}).get(f"{daemon}_PID", 0))

    def _ask(self) -> None:
        try:
            states = _daemon_states() if _runs_under_master() else {}
            self._exits_peacefully = states.get("INSHUTDOWNMODE") == "Exit" and _log_says_peaceful()
            self._states = states
        except Error as error:
            if str(error) != self._problem:
                log.warning("Cannot tell if this shutdown is peaceful, so jobs go on until condor_off -fast: %s", error)
            self._next_question, self._problem = time.monotonic() + _ASK_AGAIN, str(error)


def _runs_under_master() -> bool:
    """The master begins this variable with its pid."""
    return os.environ.get("CONDOR_INHERIT", "").split()[:1] == [str(os.getppid())]


def _daemon_states() -> dict[str, str]:
    done = tools.run(["condor_who", "-quick"], {}, timeout=_PATIENCE)
    states = {name: value.strip('"') for name, value in config.parse(text_of(done.stdout)).items()}
    if states.get("MASTER_PID") != str(os.getppid()):
        said = " ".join(text_of(done.stderr or done.stdout).split())[:200]
        raise Error(
            f"`condor_who -quick` has no answer from condor_master: {said or 'does ALLOW_READ admit this host?'}"
        )
    return states


def _log_says_peaceful() -> bool:
    """At `condor_off -peaceful -master` the master stops its daemons gracefully. Only its log has the difference."""
    path, events = config.read().get("MASTER_LOG", ""), []
    for file in (Path(f"{path}.old"), Path(path)):
        with contextlib.suppress(OSError):
            events += _START_OR_STOP.findall(file.read_bytes()) if file.is_file() else []
    if not events:
        raise Error(f"MASTER_LOG = {path!r} does not say how condor_master was stopped")
    return bool(events[-1] == b"peaceful")
