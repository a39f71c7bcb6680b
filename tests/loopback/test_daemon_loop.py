"""The loop of all daemons, in a real process. It runs a small daemon in a package of its own, which tests upgrade."""

import shutil
import signal
import subprocess
import sys

import pytest
from processes import read, wait_for

from condor_hooks.common.daemon import PACKAGE

MAIN = """
import logging, os, pathlib, sys, time
from condor_hooks.common import daemon
from condor_hooks.common.errors import Error, StoreError

VERSION = {version}
FOLDER = pathlib.Path(sys.argv[1])
daemon._PAUSE_AFTER_ERROR = 0.01
logging.basicConfig(filename=FOLDER / "log", level=logging.INFO, format="%(message)s")


class Small(daemon.Daemon):
    interval = 0.01

    def __init__(self, signals):
        super().__init__(signals)
        logging.info("version %d starts with %s", VERSION, self.read_configuration())

    @staticmethod
    def read_configuration():
        knob = (FOLDER / "knob").read_text()
        daemon.expect_unchanged("PLACE", (FOLDER / "place").read_text())
        if knob == "wrong" or (knob == "new" and VERSION == 1):
            raise Error(f"version {{VERSION}} does not know {{knob}}")
        return knob

    def reconfigure(self):
        knob = self.read_configuration()
        logging.info("takes %s", knob)
        return knob == "restart"

    def step(self):
        if (FOLDER / "failure").exists():
            logging.info("fails")
            raise eval((FOLDER / "failure").read_text())("the disk is full")

    def step_towards_stop(self):
        logging.info("stopping")
        return self.signals.fast or not (FOLDER / "busy").exists()

    def close(self, restarting):
        logging.info("closes to restart" if restarting else "closes to end")
        while (FOLDER / "slow").exists():
            time.sleep(0.01)


daemon.run(Small.read_configuration, Small)
"""


class Installation:
    def __init__(self, folder):
        self.folder, self.package = folder, folder / "condor_hooks"
        shutil.copytree(PACKAGE / "common", self.package / "common", ignore=shutil.ignore_patterns("__pycache__"))
        self.install(1)
        self.write(knob="usual", place="here", log="")
        environment = {"PYTHONPATH": str(folder), "PYTHONDONTWRITEBYTECODE": "1"}
        self.process = subprocess.Popen([sys.executable, "-m", "condor_hooks", folder], env=environment, cwd="/")

    def install(self, version):
        (self.package / "__init__.py").touch()
        (self.package / "__main__.py").write_text(MAIN.format(version=version))

    def write(self, **files):
        for name, text in files.items():
            (self.folder / "next").write_text(text)
            (self.folder / "next").rename(self.folder / name)

    def log(self):
        return (self.folder / "log").read_text()

    def logs(self, text, times=1):
        wait_for(lambda: self.log().count(text) >= times, f"{text!r} in the log")

    def reconfigure(self, until, **files):
        self.write(**files)
        self.process.send_signal(signal.SIGHUP)
        self.logs(until)


@pytest.fixture
def daemon(tmp_path):
    installation = Installation(tmp_path)
    try:
        installation.logs("version 1 starts with usual")
        yield installation
    finally:
        installation.process.kill()
        installation.process.wait()


def test_a_wrong_configuration_is_refused_and_a_right_one_is_taken_without_a_restart(daemon):
    daemon.reconfigure("refused, and the old one stays:\nversion 1 does not know wrong", knob="wrong")
    daemon.reconfigure("takes other", knob="other")
    assert daemon.log().count("starts with") == 1


def test_a_daemon_can_ask_to_restart_in_place(daemon):
    daemon.reconfigure("closes to restart\nversion 1 starts with restart", knob="restart")
    assert daemon.process.poll() is None


def test_new_code_takes_over_the_process_with_knobs_that_only_it_knows(daemon):
    name = read(daemon.process.pid, "comm")
    daemon.install(2)
    daemon.reconfigure("version 2 starts with new", knob="new")
    assert daemon.process.poll() is None and read(daemon.process.pid, "comm") != name


@pytest.mark.parametrize(
    ("version", "files", "reason"),
    [
        (2, {"knob": "wrong"}, "version 2 does not know wrong"),
        (2, {"place": "there"}, "PLACE changes only at condor_restart"),
        ("half written", {}, "SyntaxError"),
    ],
)
def test_the_old_code_goes_on_if_the_new_could_not_start(daemon, version, files, reason):
    daemon.install(version)
    daemon.reconfigure(reason, **files)
    assert daemon.process.poll() is None and "closes" not in daemon.log()


def test_a_stop_that_comes_during_a_restart_is_obeyed(daemon):
    daemon.reconfigure("closes to restart", knob="restart", slow="")
    daemon.process.terminate()
    (daemon.folder / "slow").unlink()
    assert daemon.process.wait(60) == 0


@pytest.mark.parametrize("kind", ["OSError", "StoreError"])
def test_a_full_disk_neither_ends_a_daemon_nor_floods_its_log(daemon, kind):
    daemon.write(failure=kind)
    daemon.logs("fails", times=10)
    assert daemon.process.poll() is None
    assert daemon.log().count("ERROR: the disk is full") in (1, 2)  # a new period of ten minutes may have begun


def test_any_other_failure_is_left_to_the_master(daemon):
    daemon.write(failure="Error")
    assert daemon.process.wait(60) == 1


def test_a_graceful_stop_waits_for_the_daemon_and_a_fast_one_does_not(daemon):
    daemon.write(busy="")
    daemon.process.terminate()
    daemon.logs("stopping", times=3)
    daemon.process.send_signal(signal.SIGQUIT)
    assert daemon.process.wait(60) == 0 and daemon.log().endswith("stopping\ncloses to end\nStopped\n")
