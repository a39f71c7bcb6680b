"""One node's startd: its folder and its process."""

from __future__ import annotations

import contextlib
import logging
import os
import pwd
import shlex
import signal
import subprocess
import sys
import time
from importlib import resources
from pathlib import Path

import condor_hooks
from condor_hooks.common.files import remove_tree, write_atomically
from condor_hooks.common.text import bytes_of
from condor_hooks.config.settings import Bridge
from condor_hooks.hook import hook_fifo
from condor_hooks.protocol import readiness
from condor_hooks.services.attributes import of_services
from condor_hooks.slots.configuration import Host, render
from condor_hooks.slots.records import Slot

log = logging.getLogger(__name__)
_RESTART_DELAY = 10
# Each signal, and how long the startd then has. The first must outlast a job's vacate time.
_SHUTDOWN = ((signal.SIGTERM, 1800), (signal.SIGQUIT, 60), (signal.SIGKILL, float("inf")))


class Startd:
    def __init__(self, bridge: Bridge, host: Host, slot: Slot, account: pwd.struct_passwd) -> None:
        self.slot = slot
        self.uids = range(slot.first_uid, slot.first_uid + slot.description.cpus)
        self._folder, self._logs = bridge.slots_dir / str(slot.node), host.logs / str(slot.node)
        self._host = host
        self._withdrawal: subprocess.Popen[bytes] | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._configuration = ""
        self._stage = -1  # of the shutdown
        self._due = 0.0
        self._orphaned: float | None = None
        self._lay_out(bridge, account)
        self._readiness = os.open(self._folder / "readiness", os.O_RDWR | os.O_NONBLOCK)
        self.configure(bridge, host, slot)

    @property
    def stopping(self) -> bool:
        return self._stage >= 0

    def configure(self, bridge: Bridge, host: Host, slot: Slot, force: bool = False) -> None:
        text = render(bridge, host, slot)
        if text != self._configuration or force:
            write_atomically(str(self._folder / "condor_config"), [bytes_of(text)], 0o644)
            if self._process is not None and not self.stopping:
                self._process.send_signal(signal.SIGHUP)
        self.slot, self._configuration = slot, text
        self._tell()

    def stop(self, fast: bool = False) -> None:
        if self._stage < int(fast):
            self._enter(int(fast))

    def tend(self) -> bool:
        """Keep the process running, or see it out. Returns False once all is cleaned up."""
        self._evict()
        if self._process is not None and self._process.poll() is not None:
            if not self.stopping:
                log.error(
                    "ERROR: the startd of %s has ended: see %s and %s/stderr", self.slot.node, self._logs, self._folder
                )
            if self._process.returncode:
                self._orphaned = time.monotonic()
            self._process = None
        if self._orphaned is not None:
            if self._end_orphans(patient=time.monotonic() - self._orphaned < _RESTART_DELAY):
                return True
            self._orphaned = None
        if self.stopping and self._process is None:
            return self._wind_up()
        if time.monotonic() >= self._due:
            if self.stopping:
                self._enter(self._stage + 1)
            elif self._process is None:
                self._due = time.monotonic() + _RESTART_DELAY
                self._process = self._spawn([self._host.startd, "-f"])
                self._tell()
        return True

    def _tell(self) -> None:
        readiness.tell(self._readiness, self.slot.problem, self.slot.attributes or of_services({}, []))

    def _end_orphans(self, patient: bool) -> bool:
        """A dead startd's starters and hooks would share uids with the next one's. Returns whether any are left."""
        mark, found = b"CONDOR_CONFIG=" + bytes(self._folder / "condor_config"), False
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if mark in (process / "environ").read_bytes().split(b"\0"):
                    found = True
                    if not patient:
                        os.kill(int(process.name), signal.SIGKILL)
                    elif (process / "comm").read_text() in ("condor_starter\n", "cat\n"):
                        os.kill(int(process.name), signal.SIGQUIT)
        return found

    def _wind_up(self) -> bool:
        if self._withdrawal is None:
            # A startd that was killed, or that exits with an update under way, leaves its slots in the collector.
            node = self.slot.node
            query = self._folder / "withdrawal"
            with contextlib.suppress(OSError):
                query.write_text(
                    'MyType = "Query"\nTargetType = "Machine"\n'
                    f'Requirements = CondorHooksAllocation == "{node.allocation}" && CondorHooksNode == "{node.host}"\n'
                )
            self._withdrawal = self._spawn([self._host.advertise, "INVALIDATE_STARTD_ADS", str(query)])
        if self._withdrawal.poll() is None:
            return True
        os.close(self._readiness)
        remove_tree(str(self._folder))
        with contextlib.suppress(OSError):
            os.utime(self._logs)
        return False

    def _evict(self) -> None:
        """Shut down the starters whose hooks ask for it. Being fast, that requeues a job and transfers nothing."""
        for request in os.scandir(self._folder / "evictions"):
            with contextlib.suppress(OSError, ValueError):
                pid, asker = int(request.name), request.stat(follow_symlinks=False).st_uid
                sandbox = self._folder / "execute" / f"dir_{pid}"
                owners = {folder.lstat().st_uid for folder in (sandbox, sandbox / "scratch") if folder.exists()}
                parent = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
                if asker in owners and self._process is not None and parent == self._process.pid:
                    os.kill(pid, signal.SIGQUIT)
            remove_tree(request.path)

    def _enter(self, stage: int) -> None:
        number, seconds = _SHUTDOWN[stage]
        self._stage, self._due = stage, time.monotonic() + seconds
        if self._process is not None:
            self._process.send_signal(number)

    def _spawn(self, argv: list[str]) -> subprocess.Popen[bytes]:
        # Without the master's inheritance, the startd does not take our parent for its own.
        environment = {
            name: value
            for name, value in os.environ.items()
            if name not in ("CONDOR_INHERIT", "CONDOR_PRIVATE_INHERIT", "CONDOR_PARENT_ID")
            and (not name.upper().startswith("_CONDOR_") or name.startswith("_CONDOR_ANCESTOR_"))
        }
        environment["CONDOR_CONFIG"] = str(self._folder / "condor_config")
        with open(self._folder / "stderr", "ab") as errors:
            return subprocess.Popen(
                [os.path.basename(argv[0]), *argv[1:]],
                executable=argv[0],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=errors,
                # Until the startd has its handlers, a reconfiguration would kill it.
                preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP}),
            )

    def _lay_out(self, bridge: Bridge, account: pwd.struct_passwd) -> None:
        remove_tree(str(self._folder))
        condor = account.pw_uid, account.pw_gid
        _make(self._folder, 0o755, 0, 0)
        _make(self._logs, 0o700, *condor)
        for name, mode in (("execute", 0o755), ("spool", 0o700), ("hooks", 0o711), ("evictions", 0o1733)):
            _make(self._folder / name, mode, *condor)
        os.mkfifo(self._folder / "readiness", 0o640)
        os.chown(self._folder / "readiness", 0, account.pw_gid)
        for uid in self.uids:
            folder = hook_fifo.hook_folder(bridge.slots_dir, self.slot.node, uid)
            _make(folder, 0o700, 0, 0)
            os.mkfifo(folder / "bell")
            os.chmod(folder / "bell", 0o620)
            os.chown(folder / "bell", uid, account.pw_gid)
            _make(folder, 0o710, uid, account.pw_gid)

        # Without the site module the hook starts sooner, so it is told where the packages are.
        paths = [str(Path(condor_hooks.__file__).parent.parent), *(path for path in sys.path if "-packages" in path)]
        for name, module in (("step.py", "steps"), ("plugin.py", "plugin")):
            launcher = f"import sys\n\nsys.path += {paths!r}\nfrom condor_hooks.hook.{module} import main\n"
            write_atomically(str(self._folder / name), [launcher.encode(), b"\nmain()\n"], 0o644)
        places = {"@node@": self._folder, "@python@": sys.executable, "@socket@": bridge.socket}
        for name in ("hook.sh", "prepare.sh", "plugin.sh"):
            script = (resources.files("condor_hooks.hook") / name).read_text()
            for mark, place in places.items():
                script = script.replace(mark, shlex.quote(str(place)))
            write_atomically(str(self._folder / name), [script.encode()], 0o755)


def _make(folder: Path, mode: int, uid: int, gid: int) -> None:
    folder.mkdir(exist_ok=True)
    descriptor = os.open(folder, os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        os.fchown(descriptor, uid, gid)
        os.fchmod(descriptor, mode)
    finally:
        os.close(descriptor)
