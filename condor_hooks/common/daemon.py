"""The main loop of every daemon that condor_master runs.

After an upgrade, condor_reconfig makes a daemon restart in place: it executes the new code in the same process.
The master sees no exit, and so does not kill the daemon's children.
"""

import abc
import fcntl
import functools
import hashlib
import logging
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Callable, List, TypeVar

from condor_hooks.common.errors import Error, StoreError

log = logging.getLogger(__name__)
T = TypeVar("T")
PACKAGE = Path(__file__).parents[1]
NAME_PREFIX = "hooks-"
# With this variable a daemon only checks its configuration. It is an earlier version that sets it: keep the name.
_DRY_RUN = "CONDOR_HOOKS_DRY_RUN"
_COMMAND = [sys.executable, "-m", "condor_hooks"]
_SIGNALS = {signal.SIGHUP, signal.SIGTERM, signal.SIGQUIT, signal.SIGINT}
_PAUSE_AFTER_ERROR = 0.5


class Signals:
    """condor_reconfig is SIGHUP, condor_off is SIGTERM, and condor_off -fast is SIGQUIT."""

    def __init__(self) -> None:
        self.reconfigure = self.stop = self.fast = False
        for number in _SIGNALS:
            signal.signal(number, self._note)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)

    def _note(self, number: int, _frame: object) -> None:
        if number == signal.SIGHUP:
            self.reconfigure = True
        else:
            self.stop = True
            self.fast |= number != signal.SIGTERM


class Daemon(abc.ABC):
    """What `run` needs of a daemon. The constructor starts it, and raises an Error if it cannot."""

    interval = 0.1  # seconds between two steps

    def __init__(self, signals: Signals) -> None:
        self.signals = signals

    @abc.abstractmethod
    def reconfigure(self) -> bool:
        """Take the new configuration, or refuse it with an Error. Returns whether that needs a restart in place."""

    def note_refusal(self, reason: str) -> None:  # noqa: B027
        """Called with why the last reconfiguration was refused, and with nothing once that no longer holds."""

    @abc.abstractmethod
    def step(self) -> None:
        """Do what is due, without waiting."""

    def step_towards_stop(self) -> bool:
        """Takes the place of `step` after condor_off. Returns whether the daemon can end now."""
        return True

    @abc.abstractmethod
    def close(self, restarting: bool) -> None:
        """The last call, before the process ends or restarts in place."""


def run(read_configuration: Callable[[], object], start: Callable[[Signals], Daemon]) -> None:
    """Run a daemon until it is told to stop, and then end the process.

    `read_configuration` changes nothing, and raises an Error with a line for each knob that is wrong.
    """
    if _DRY_RUN in os.environ:
        read_configuration()
        return
    signals = Signals()
    name = process_name()
    Path("/proc/self/comm").write_text(name)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # each node and each tunnel takes some
    daemon = start(signals)
    while not signals.stop:
        if signals.reconfigure:
            signals.reconfigure = False
            if _survive(lambda: _reconfigure(daemon, name), False):
                daemon.close(restarting=True)
                _restart_in_place(signals)
        _survive(daemon.step, None)
        time.sleep(daemon.interval)
    while not _survive(daemon.step_towards_stop, signals.fast):
        time.sleep(daemon.interval)
    daemon.note_refusal("")
    daemon.close(restarting=False)
    log.info("Stopped")
    os._exit(0)  # a thread may be stuck in a dead mount


def code_checksum() -> str:
    """A checksum of the package as it is installed now."""
    checksum = hashlib.sha256()
    for path in sorted(PACKAGE.rglob("*.*")):
        if path.is_file() and "__pycache__" not in path.parts:
            checksum.update(path.read_bytes())
    return checksum.hexdigest()[:9]


def process_name() -> str:
    """What `ps -e` calls a daemon that runs the installed code. That is how `check` finds those that do not."""
    return NAME_PREFIX + code_checksum()


def dry_run(arguments: List[str]) -> None:
    """Raise an Error unless a daemon would start with the installed code. Only that code knows which knobs it takes."""
    environment = {**os.environ, _DRY_RUN: "1"}
    done = subprocess.run(
        _COMMAND + arguments, env=environment, cwd="/", stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    if done.returncode:
        raise Error(done.stdout.decode(errors="replace").strip())


def expect_unchanged(knob: str, value: str) -> None:
    """Refuse a new value for a knob. The first one is kept in the environment, which outlasts a restart in place."""
    if os.environ.setdefault("STARTED_WITH_" + knob, value) != value:
        raise Error("%s changes only at condor_restart" % knob)


def claim(lock: Path) -> None:
    """Be the only daemon that holds this lock, until this process ends or restarts in place."""
    try:
        fcntl.flock(os.open(str(lock), os.O_RDWR | os.O_CREAT, 0o600), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise Error("another daemon is using %s: give each bridge its own STATE_DIR" % lock.parent) from None


def start_thread(name: str, loop: Callable[[], None]) -> None:
    """Run a loop that the daemon cannot do without. If it fails, the master restarts the daemon."""

    def run_loop() -> None:
        try:
            loop()
        except Exception:
            log.exception("ERROR: %s failed", name)
            os._exit(1)

    threading.Thread(target=run_loop, name=name, daemon=True).start()


def _survive(work: Callable[[], T], otherwise: T) -> T:
    """A full disk must not end a daemon: it is the jobs that finish meanwhile which make room again."""
    try:
        return work()
    except (OSError, StoreError) as error:
        _log_once(str(error), int(time.monotonic() / 600))
        time.sleep(_PAUSE_AFTER_ERROR)
        return otherwise


@functools.lru_cache(maxsize=16)
def _log_once(problem: str, _period: int) -> None:
    """A problem that lasts gets one line in each period."""
    log.error("ERROR: %s", problem)


def _reconfigure(daemon: Daemon, name: str) -> bool:
    """Returns whether to restart in place."""
    try:
        if process_name() == name:
            restarts = daemon.reconfigure()
            daemon.note_refusal("")
            return restarts
        dry_run(sys.argv[1:])
    except Error as error:
        log.error("ERROR: the new configuration is refused, and the old one stays:\n%s", error)
        daemon.note_refusal(str(error))
        return False
    log.info("Restarting, since other code has been installed")
    return True


def _restart_in_place(signals: Signals) -> None:
    # A blocked signal waits for the new code's handlers. One that has come just now is sent again to wait too.
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    for number, came in (
        (signal.SIGHUP, signals.reconfigure),
        (signal.SIGTERM, signals.stop),
        (signal.SIGQUIT, signals.fast),
    ):
        if came:
            signal.pthread_kill(threading.get_ident(), number)
    os.chdir("/")  # Python looks for modules in its working directory first
    os.execv(sys.executable, _COMMAND + sys.argv[1:])
