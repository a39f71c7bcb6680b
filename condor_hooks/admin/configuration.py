"""The configuration that an operator's command acts on: the bridge daemon's, whatever the knobs on disk say."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from condor_hooks.common.errors import Error
from condor_hooks.condor import ads, config
from condor_hooks.config import accounts, in_force, loading, pinned
from condor_hooks.config.in_force import STATE_DIR
from condor_hooks.config.settings import PREFIX, Bridge

_MAX_SLOT_LIST_AGE = 5  # A running daemon touches that file more often than this.
_OVERRIDE = f"_CONDOR_{STATE_DIR}"  # HTCondor's own way to set a knob for one command


class Configuration(NamedTuple):
    bridge: Bridge
    knobs: Mapping[str, str]  # those on disk if HTCondor can read them, and else the daemon's
    daemon_knobs: Mapping[str, str] | None  # None if no daemon has recorded any, which version 0.1.0 does not
    problem: str = ""  # what is wrong with the knobs on disk


def read(prefer_disk: bool = False) -> Configuration:
    """A site that is only on disk is included, so that it can be paused before its first reconfiguration."""
    knobs, disk, problem = None, None, ""
    try:
        knobs = config.read()
        disk = loading.load(knobs)
    except Error as error:
        problem = str(error)
    if knobs is None:
        ads.do_without_configuration()
    daemon_knobs, daemon = in_force.load_knobs(_state_dir(knobs)), None
    with contextlib.suppress(Error):  # Other code may have recorded them.
        daemon = loading.load(daemon_knobs) if daemon_knobs else None
    if daemon is None or daemon_knobs is None:
        if disk is None or knobs is None:
            hint = f"\nIf the bridge keeps its state in a folder of its own, set {_OVERRIDE} to that folder"
            raise Error(problem + (hint if knobs is None and "cannot read its configuration" in problem else ""))
        return Configuration(disk, knobs, None)
    if disk is not None and knobs is not None:
        problem = refusal(disk, daemon) if _ours(knobs) != _ours(daemon_knobs) or _has_moved(disk, daemon) else ""
        if not problem and (prefer_disk or not daemon_runs(daemon)):
            daemon = dataclasses.replace(disk, condor_ids=daemon.condor_ids)  # who owns the state
        elif not problem:
            sites = {**disk.hpc_sites, **daemon.hpc_sites}
            daemon = dataclasses.replace(daemon, hpc_sites=sites, sites=tuple(sites))
    return Configuration(daemon, knobs or daemon_knobs, daemon_knobs, problem)


def warning(problem: str) -> str:
    return f"the knobs on disk are wrong, so those that the bridge daemon last took are used: {problem}"


def warn(problem: str) -> None:
    if problem:
        print(f"condor-hooks: warning: {warning(problem)}", file=sys.stderr)


def daemon_runs(bridge: Bridge) -> bool:
    """The daemon touches its lock also when a full disk keeps it from renewing the slot list."""
    return min(age(bridge.slot_list), age(bridge.lock)) < _MAX_SLOT_LIST_AGE


def age(path: Path) -> float:
    with contextlib.suppress(OSError):
        return time.time() - path.stat().st_mtime
    return float("inf")


def _state_dir(knobs: Mapping[str, str] | None) -> str:
    override = next((value for name, value in os.environ.items() if name.upper() == _OVERRIDE), "")
    given = override or (knobs or {}).get(STATE_DIR, "")
    named = None
    with contextlib.suppress(Error):
        named = loading.load({STATE_DIR: given})
    if named is not None and (override or (knobs is not None and daemon_runs(named))):
        return named.state_dir
    return in_force.running_state_dir() or (named or loading.load({})).state_dir


def _ours(knobs: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in knobs.items() if name.startswith(PREFIX) and name != STATE_DIR}


def _has_moved(disk: Bridge, daemon: Bridge) -> bool:
    return os.path.realpath(disk.state_dir) != os.path.realpath(daemon.state_dir)


def refusal(disk: Bridge, daemon: Bridge) -> str:
    """Why the daemons would refuse knobs that are well formed."""
    if _has_moved(disk, daemon):
        return f"{STATE_DIR} changes only at condor_restart"
    try:
        pinned.expect_kept(disk)
        accounts.check(disk)
    except Error as error:
        return str(error)
    return ""
