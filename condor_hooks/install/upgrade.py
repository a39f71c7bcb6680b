"""Has condor_master replace the daemons of version 0.1.0, which do not take up new code at condor_reconfig.

The master runs this as root when it first reads 50-condor-hooks-upgrade.conf. That drop-in, this file,
bridge/hook/ and bridge/slots/ can all go once nobody upgrades from 0.1.0 any more.
"""

from __future__ import annotations

import logging
import os
import signal
import sys
import time
from collections.abc import Mapping
from pathlib import Path

from condor_hooks.common.daemon import NAME_PREFIX, PACKAGE, dry_run
from condor_hooks.common.errors import Error
from condor_hooks.condor import config, processes
from condor_hooks.condor.daemon_log import start_log
from condor_hooks.condor.processes import Process
from condor_hooks.condor.tools import tool
from condor_hooks.slots.startd import record_process

log = logging.getLogger(__name__)
_DAEMON_NO_RESTART = 99  # the exit status after which the master leaves a daemon off


def main() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP, signal.SIGTERM})  # so that no daemon is left stopped
    replaced = [_replace(name, process) for name, process in processes.daemons() if _must_be_replaced(name, process)]
    sys.exit(_DAEMON_NO_RESTART if all(replaced) else 0)  # after 0, the master runs this again later


def _replace(name: str, process: Process) -> bool:
    knobs = config.read()
    start_log(knobs, "UPGRADE_CONDOR_HOOKS", "CondorHooksUpgradeLog")
    try:
        dry_run(process.words("cmdline")[-3:-1])
        if name == processes.SLOTS:
            os.kill(process.pid, signal.SIGSTOP)  # so that it starts no further startd
            _detach_startds(process, knobs)
    except (Error, OSError) as error:
        os.kill(process.pid, signal.SIGCONT)
        log.error("ERROR: %s goes on with the code of 0.1.0 for now: %s", name, error)
        return False
    os.kill(process.pid, signal.SIGKILL)  # at any other signal the supervisor would stop its startds
    log.info("Ended %s of 0.1.0, which the master starts again with the new code", name)
    return True


def _must_be_replaced(name: str, process: Process) -> bool:
    """The bridge daemon of 0.1.0 restarts by itself. A new daemon may be too young to have taken its name."""
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - process.started / os.sysconf("SC_CLK_TCK")
    is_old = time.time() - age < (PACKAGE / "__init__.py").stat().st_ctime and not process.name.startswith(NAME_PREFIX)
    return is_old and process.parent == os.getppid() and name != processes.BRIDGE


def _detach_startds(supervisor: Process, knobs: Mapping[str, str]) -> None:
    """Let the startds outlive their supervisor, and note their pids where the next one looks for them."""
    startds = [
        child for child in processes.running() if (child.parent, child.name) == (supervisor.pid, "condor_startd")
    ]
    for startd in startds:
        files = [word.partition("=")[2] for word in startd.words("environ") if word.startswith("CONDOR_CONFIG=")]
        if not files:
            raise Error(f"cannot read the environment of its startd with the pid {startd.pid}")
        record_process(Path(files[0]).parent, startd)
    if startds:
        # The master kills the process family of a daemon that has ended. This makes them part of its own family.
        tool(f"{knobs['SBIN']}/procd_ctl", "-A", knobs["PROCD_ADDRESS"], "UNREGISTER_FAMILY", str(supervisor.pid))
