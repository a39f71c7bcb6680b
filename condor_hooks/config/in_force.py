"""The knobs that the bridge daemon runs with, and the reconfigurations that the daemons have refused.

The daemons keep both in files, because the knobs on disk can be anything by the time that an operator needs a command.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Mapping
from pathlib import Path

from condor_hooks.common.state_files import load_state, save_state
from condor_hooks.condor import processes
from condor_hooks.config.settings import PREFIX, Bridge

STATE_DIR = f"{PREFIX}STATE_DIR"
BRIDGE, SLOTS, MONITOR = "the bridge daemon", "the slot supervisor", "the monitor"
# Root writes the second, and so keeps it out of the folder of HTCondor's user.
_REFUSALS = {BRIDGE: "bridge/refused", SLOTS: "slots.refused", MONITOR: "bridge/monitor.refused"}
_KNOBS = "bridge/knobs.json"
_USUAL_CONFIG = "/etc/condor/condor_config"


def save_knobs(bridge: Bridge, knobs: Mapping[str, str]) -> None:
    save_state(Path(bridge.state_dir, _KNOBS), knobs=knobs)


def load_knobs(state_dir: str) -> dict[str, str] | None:
    """Those of the daemon that last used this folder. That daemon is not root, so it does not say whom root acts as."""
    path = Path(state_dir, _KNOBS)
    knobs = load_state(path, lambda stored: {name: str(stored["knobs"][name]) for name in stored["knobs"]})
    if knobs is None:
        return None
    owner = path.parent.stat()
    return {**knobs, STATE_DIR: state_dir, "CONDOR_IDS": f"{owner.st_uid}.{owner.st_gid}"}


def running_state_dir() -> str:
    """The STATE_DIR of the daemons that were started from the same configuration file as this process, or nothing.

    It is found by the locks that they hold, so HTCondor need not be able to read that file.
    """
    own, found = _config_file(os.environ), set()
    for process in processes.running() if own else ():
        if re.search(r"condor[-_]hooks daemon (bridge|slots) $", " ".join(process.words("cmdline"))):
            variables = dict(word.partition("=")[::2] for word in process.words("environ"))
            with contextlib.suppress(OSError):
                is_here = os.path.samefile(f"/proc/{process.pid}/ns/mnt", "/proc/self/ns/mnt")  # not in a container
                if is_here and _config_file(variables) == own:
                    found |= _locked_folders(process.pid)
    return found.pop() if len(found) == 1 else ""


def _config_file(variables: Mapping[str, str]) -> str:
    path = variables.get("CONDOR_CONFIG") or _USUAL_CONFIG
    return os.path.realpath(path) if os.path.isfile(path) else ""


def _locked_folders(pid: int) -> set[str]:
    folders = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            if lock := re.fullmatch(r"(/.*)/(bridge/lock|slots\.lock)", os.readlink(descriptor)):
                folders.add(lock[1])
    return folders


def note_refusal(bridge: Bridge, daemon: str, reason: str) -> None:
    """Record why a daemon has refused the last reconfiguration. An empty reason says that it has taken it."""
    path = Path(bridge.state_dir, _REFUSALS[daemon])
    with contextlib.suppress(OSError):  # The log has it too.
        if reason:
            save_state(path, reason=reason)
            os.chown(path, bridge.daemon_dir.stat().st_uid, -1, follow_symlinks=False)  # for the monitor
        else:
            path.unlink(missing_ok=True)


def refusals(bridge: Bridge) -> dict[str, str]:
    """By daemon."""
    found = {
        daemon: load_state(Path(bridge.state_dir, name), lambda stored: str(stored["reason"]))
        for daemon, name in _REFUSALS.items()
    }
    return {daemon: reason for daemon, reason in found.items() if reason}
