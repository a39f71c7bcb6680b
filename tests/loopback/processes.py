"""Finding and ending the processes that a test has started, and waiting for conditions."""

import contextlib
import os
import re
import signal
import subprocess
import threading
import time
from pathlib import Path

from condor_hooks.testbed.host import PATIENCE

MARK = "LOOPBACK_FOLDER"  # a variable by which a fixture knows its processes after their parents have gone


def wait_for(condition, what, timeout=PATIENCE):
    """The condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout:g} s for {what}")
        time.sleep(0.05)
    return value


def read(pid, name):
    """A file of /proc/PID, which is empty once the process has gone."""
    try:
        return Path(f"/proc/{pid}/{name}").read_bytes()
    except OSError:
        return b""


def parents():
    """The parent of each live process."""
    fields = {int(pid): read(pid, "stat").rpartition(b")")[2].split() for pid in os.listdir("/proc") if pid.isdigit()}
    return {pid: int(stat[1]) for pid, stat in fields.items() if stat and stat[0] != b"Z"}


def with_descendants(pids):
    parent_of = parents()
    found = set(pids) & set(parent_of)
    while children := {pid for pid, parent in parent_of.items() if parent in found} - found:
        found |= children
    return found


def marked(folder):
    """The processes that have this folder as their MARK, and their descendants."""
    entry = os.fsencode(f"{MARK}={folder}")
    return with_descendants(pid for pid in parents() if entry in read(pid, "environ").split(b"\0"))


def send(pids, number):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def kill_marked(folder):
    def none_left():
        pids = marked(folder)
        send(pids, signal.SIGKILL)
        return not pids

    wait_for(none_left, f"the processes of {folder} to end")


def is_alive(pid):
    return read(pid, "stat").rpartition(b")")[2].split()[:1] not in ([], [b"Z"])


@contextlib.contextmanager
def stopped(pids):
    send(pids, signal.SIGSTOP)
    try:
        yield
    finally:
        send(pids, signal.SIGCONT)


@contextlib.contextmanager
def repeatedly(action, seconds):
    over = threading.Event()

    def repeat():
        while not over.wait(seconds):
            action()

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()


def matching(pids, pattern):
    commands = {pid: read(pid, "cmdline").replace(b"\0", b" ").decode(errors="replace").strip() for pid in pids}
    return sorted(pid for pid, command in commands.items() if re.search(pattern, command))


def write_program(path, text):
    """Were this process to write it, a child that another thread forks meanwhile would keep it from being run."""
    subprocess.run(["sh", "-c", 'cat >"$0" && chmod 755 "$0"', path], input=text.encode(), check=True)
