"""One node's startd: its folder and its process."""

from __future__ import annotations

import logging
import os
import shlex
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

import condor_hooks
from condor_hooks.bridge import bell
from condor_hooks.bridge.records import Slot
from condor_hooks.bridge.settings import Bridge
from condor_hooks.bridge.slots.configuration import Host, render
from condor_hooks.rendezvous.files import discard, publish
from condor_hooks.rendezvous.messages import bytes_of

log = logging.getLogger(__name__)
_RESTART_DELAY = 10
# Each signal, and how long the startd then has. The first must outlast a job's vacate time.
_SHUTDOWN = ((signal.SIGTERM, 1800), (signal.SIGQUIT, 60), (signal.SIGKILL, float("inf")))


@dataclass(frozen=True)
class Owners:
    condor_uid: int
    condor_gid: int
    bridge_gid: int


class Startd:
    def __init__(self, bridge: Bridge, host: Host, slot: Slot, owners: Owners) -> None:
        self.slot = slot
        self.uids = range(slot.first_uid, slot.first_uid + slot.description.cpus)
        self._folder, self._logs = bridge.slots_dir / str(slot.node), host.logs / str(slot.node)
        self._binary = host.startd
        self._process: subprocess.Popen[bytes] | None = None
        self._configuration = ""
        self._stage = -1  # of the shutdown
        self._due = 0.0
        self._lay_out(bridge, owners)
        self.configure(bridge, host, slot)

    @property
    def stopping(self) -> bool:
        return self._stage >= 0

    def configure(self, bridge: Bridge, host: Host, slot: Slot, force: bool = False) -> None:
        self.slot = slot
        text = render(bridge, host, slot)
        if text != self._configuration or force:
            self._configuration = text
            publish(str(self._folder / "condor_config"), [bytes_of(text)], 0o644)
            if self._process is not None:
                self._process.send_signal(signal.SIGHUP)

    def stop(self, fast: bool = False) -> None:
        if self._stage < int(fast):
            self._enter(int(fast))

    def tend(self) -> bool:
        """Keep the process running, or see it out. Returns False once all is cleaned up."""
        if self._process is not None and self._process.poll() is not None:
            if not self.stopping:
                log.error(
                    "ERROR: the startd of %s ended with %d: see %s",
                    self.slot.node,
                    self._process.returncode,
                    self._logs,
                )
                self._due = time.monotonic() + _RESTART_DELAY
            self._process = None
        if self.stopping and self._process is None:
            discard(str(self._folder))
            os.utime(self._logs)
            return False
        if time.monotonic() >= self._due:
            if self.stopping:
                self._enter(self._stage + 1)
            elif self._process is None:
                self._start()
        return True

    def _enter(self, stage: int) -> None:
        number, seconds = _SHUTDOWN[stage]
        self._stage, self._due = stage, time.monotonic() + seconds
        if self._process is not None:
            self._process.send_signal(number)

    def _start(self) -> None:
        # Without the master's inheritance, the startd does not take our parent for its own.
        environment = {
            name: value
            for name, value in os.environ.items()
            if name not in ("CONDOR_INHERIT", "CONDOR_PRIVATE_INHERIT", "CONDOR_PARENT_ID")
            and (not name.upper().startswith("_CONDOR_") or name.startswith("_CONDOR_ANCESTOR_"))
        }
        environment["CONDOR_CONFIG"] = str(self._folder / "condor_config")
        # A fixed socket name keeps the address across a restart, so a shadow learns at once that its job is gone.
        name = f"split_{self.slot.first_uid}"
        with open(self._logs / "stderr", "ab") as errors:
            self._process = subprocess.Popen(
                ["condor_startd", "-f", "-sock", name],
                executable=self._binary,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=errors,
                stderr=errors,
                # Until the startd has its handlers, a reconfiguration would kill it.
                preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP}),
            )

    def _lay_out(self, bridge: Bridge, owners: Owners) -> None:
        discard(str(self._folder))
        condor = owners.condor_uid, owners.condor_gid
        _make(self._folder, 0o755, 0, 0)
        _make(self._logs, 0o700, *condor)
        for name, mode in (("execute", 0o755), ("spool", 0o700), ("hooks", 0o711)):
            _make(self._folder / name, mode, *condor)
        for uid in self.uids:
            folder = bell.hook_folder(bridge.slots_dir, self.slot.node, uid)
            _make(folder, 0o700, 0, 0)
            os.mkfifo(folder / "bell")
            os.chmod(folder / "bell", 0o620)
            os.chown(folder / "bell", uid, owners.bridge_gid)
            _make(folder, 0o710, uid, owners.bridge_gid)

        # Without the site module the hook starts sooner, so it is told where the packages are.
        paths = [str(Path(condor_hooks.__file__).parent.parent), *(path for path in sys.path if "-packages" in path)]
        launcher = f"import sys\n\nsys.path += {paths!r}\nfrom condor_hooks.bridge.hook.steps import main\n\nmain()\n"
        publish(str(self._folder / "step.py"), [launcher.encode()], 0o644)
        places = {
            "@hooks@": self._folder / "hooks",
            "@launcher@": self._folder / "step.py",
            "@python@": sys.executable,
            "@socket@": bridge.socket,
        }
        for name in ("hook.sh", "prepare.sh"):
            script = (resources.files("condor_hooks.bridge.hook") / name).read_text()
            for mark, place in places.items():
                script = script.replace(mark, shlex.quote(str(place)))
            publish(str(self._folder / name), [script.encode()], 0o755)


def _make(folder: Path, mode: int, uid: int, gid: int) -> None:
    folder.mkdir(exist_ok=True)
    descriptor = os.open(folder, os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        os.fchown(descriptor, uid, gid)
        os.fchmod(descriptor, mode)
    finally:
        os.close(descriptor)
