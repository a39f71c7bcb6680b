"""Life under condor_master: its signals, and a log beside those of HTCondor's own daemons."""

from __future__ import annotations

import fcntl
import logging
import logging.handlers
import os
import signal
import threading
from collections.abc import Callable
from pathlib import Path

from condor_hooks import Error

log = logging.getLogger(__name__)


class Signals:
    """condor_reconfig is SIGHUP, condor_off is SIGTERM, and condor_off -fast is SIGQUIT."""

    def __init__(self) -> None:
        self._reconfigure = False
        self.stop = False
        self.fast = False
        handled = {signal.SIGHUP, signal.SIGTERM, signal.SIGQUIT, signal.SIGINT}
        for number in handled:
            signal.signal(number, self._note)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, handled)

    def take_reconfigure(self) -> bool:
        asked, self._reconfigure = self._reconfigure, False
        return asked

    def _note(self, number: int, _frame: object) -> None:
        if number == signal.SIGHUP:
            self._reconfigure = True
        else:
            self.stop = True
            self.fast |= number != signal.SIGTERM


def start_log(path: str) -> None:
    handler = logging.handlers.RotatingFileHandler(
        path, maxBytes=10 << 20, backupCount=1, encoding="utf-8", errors="backslashreplace"
    )
    logging.basicConfig(
        level=logging.INFO,
        handlers=[handler],
        format="%(asctime)s.%(msecs)03d %(message)s",
        datefmt="%m/%d/%y %H:%M:%S",
    )
    logging.getLogger("paramiko").setLevel(logging.WARNING)


def claim(lock: Path) -> None:
    """Be the only daemon that holds this lock, until this process ends or starts afresh."""
    try:
        fcntl.flock(os.open(lock, os.O_RDWR | os.O_CREAT, 0o600), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise Error(f"another daemon is using {lock.parent}: give each bridge its own STATE_DIR") from None


def start_thread(name: str, loop: Callable[[], None]) -> None:
    """Run a loop that the daemon cannot do without. If it fails, the master restarts the daemon."""

    def run() -> None:
        try:
            loop()
        except Exception:
            log.exception("ERROR: %s failed", name)
            os._exit(1)

    threading.Thread(target=run, name=name, daemon=True).start()
