"""The redirector under condor_master.

xrootd and cmsd cannot be the master's own daemons: the SIGHUP of each condor_reconfig would kill them.
"""

from __future__ import annotations

import logging
import os
import subprocess
import threading
import time
from pathlib import Path

from condor_hooks.common.daemon import Daemon, Signals, run
from condor_hooks.common.errors import Error, os_errors_as
from condor_hooks.common.files import write_atomically
from condor_hooks.condor import config
from condor_hooks.condor.daemon_log import start_log
from condor_hooks.xrootd import host, probe, region
from condor_hooks.xrootd.settings import DAEMON, PREFIX, Settings, load

log = logging.getLogger(__name__)
_STEP = 0.1
_START_TIMEOUT = 60


def main() -> None:
    run(RedirectorDaemon.read_configuration, RedirectorDaemon)


class RedirectorDaemon(Daemon):
    def __init__(self, signals: Signals) -> None:
        super().__init__(signals)
        # The master stays root if it cannot switch to the account.
        if os.geteuid() == 0:
            raise Error(f"{DAEMON}_USERID: expected an account that exists, as the redirector does not run as root")
        start_log(config.read(), DAEMON, "CondorHooksXrootdLog")
        self._redirector = self.read_configuration()
        self._redirector.start(signals)

    @staticmethod
    def read_configuration() -> _Redirector:
        settings = load(config.read())
        problems = list(host.problems(settings))
        for finding in probe.unknown_hosts(settings):
            if finding.knob.startswith("FEDERATION"):  # xrootd does not start without its address
                problems.append(str(finding))
            else:  # one site's name server must not stop the region
                log.warning("WARNING: %s", finding)
        if problems:
            raise Error("\n".join(problems))
        return _Redirector(settings)

    def reconfigure(self) -> bool:
        """Only a change restarts the programs, as the servers then have to join again."""
        old, new = self._redirector, self.read_configuration()
        if new.text == old.text:
            log.info("Configuration read: nothing has changed")
            return False
        old.stop()
        try:
            new.start(self.signals)
        except Error:
            old.start(self.signals)
            raise
        self._redirector = new
        return False

    def step(self) -> None:
        """Half a redirector only stalls its readers. The master restarts it whole, and tells the administrator."""
        self._redirector.expect_alive()

    def close(self, restarting: bool) -> None:
        self._redirector.stop()


class _Redirector:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.text = settings, region.redirector(settings)
        self._programs: list[_Program] = []

    def start(self, signals: Signals) -> None:
        """Return with both programs up, or raise an Error with neither."""
        path = self._write()
        host.expect_free_ports(self.settings)
        deadline = time.monotonic() + _START_TIMEOUT
        self._programs = []
        try:
            for name in host.PROGRAMS:
                self._programs.append(_Program(name, path))
                while not (self._programs[-1].ready or signals.stop):
                    self.expect_alive()
                    if time.monotonic() > deadline:
                        raise Error(f"{name} has not started in {_START_TIMEOUT} s")
                    time.sleep(_STEP)
        except Error as error:
            self.stop()
            extra = self.settings.extra_config
            raise Error(f"{error}. Check {PREFIX}EXTRA_CONFIG = {extra!r}" if extra else error) from None
        log.info("Configuration read: the redirector serves %s", self.settings.redirector)

    def expect_alive(self) -> None:
        """If one program has ended, stop the other and raise an Error."""
        try:
            for program in self._programs:
                program.expect_alive()
        except Error:
            self.stop()
            raise

    def stop(self) -> None:
        for program in reversed(self._programs):
            program.stop()

    def _write(self) -> Path:
        path = Path(self.settings.state_dir, "redirector.cfg")
        expected = "a folder that the redirector's account can write"
        with os_errors_as(f"{PREFIX}STATE_DIR = {self.settings.state_dir!r}: expected {expected}"):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(str(path), [self.text.encode()])
        return path


class _Program:
    """xrootd or cmsd. What it prints goes to this daemon's log."""

    def __init__(self, name: str, configuration: Path) -> None:
        self._name = name
        self.ready = False
        with os_errors_as(f"cannot run {name}"):
            self._process = subprocess.Popen(
                [name, "-c", configuration],
                cwd=configuration.parent,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
            )
        self._reader = threading.Thread(target=self._read, name=name, daemon=True)
        self._reader.start()

    def expect_alive(self) -> None:
        code = self._process.poll()
        if code is not None:
            self._reader.join(1)  # for its last words
            raise Error(f"{self._name} ended {f'on signal {-code}' if code < 0 else f'with exit code {code}'}")

    def stop(self) -> None:
        """It has no state to save, and no handler for a gentler signal."""
        self._process.kill()
        self._process.wait()

    def _read(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as output:
            for line in output:
                log.info("%s: %s", self._name, line.rstrip())
                self.ready |= line.startswith(f"------ {self._name} ") and "initialization completed" in line
