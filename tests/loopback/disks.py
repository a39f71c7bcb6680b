"""Filesystems that a test can fill, in a mount namespace that needs no root."""

import contextlib
import os
import subprocess
from pathlib import Path

import processes

_ROOM = "8g"  # a tmpfs takes memory only for what it holds


class SmallDisks:
    """Programs see the filesystems when `prefix` is put before their command. A test sees them through `view`."""

    def __init__(self):
        as_user = os.geteuid() != 0
        argv = ["unshare", "--mount", *(["--map-current-user", "--keep-caps"] if as_user else [])]
        # What is mounted later is mounted by this shell, which keeps the namespace's capabilities.
        self._shell = subprocess.Popen([*argv, "sh"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self._run("true")
        self.prefix = ["nsenter", f"--target={self._shell.pid}", "--mount"]
        self.prefix += ["--user", "--preserve-credentials"] if as_user else []

    def mount(self, path):
        self._run(f"mount -t tmpfs -o size={_ROOM},mode=755 small {path}")

    def resize(self, path, size):
        self._run(f"mount -o remount,size={size} --options-source disable small {path}")

    def view(self, path):
        return Path(f"/proc/{self._shell.pid}/root{path}")

    @contextlib.contextmanager
    def full(self, path):
        """What is freed meanwhile is taken at once, as by other users."""
        ballast = self.view(path) / "ballast"
        status = os.statvfs(self.view(path))
        used = (status.f_blocks - status.f_bfree) * status.f_frsize
        self.resize(path, used + (4 << 20))

        def fill():
            with contextlib.suppress(OSError), ballast.open("ab", buffering=0) as file:
                while file.write(bytes(1 << 20)):
                    pass

        fill()
        try:
            with processes.repeatedly(fill, 0.005):
                yield
        finally:
            ballast.unlink()
            self.resize(path, _ROOM)

    def close(self):
        self._shell.communicate()

    def _run(self, command):
        print(f"{command}; echo $?", file=self._shell.stdin, flush=True)
        assert self._shell.stdout.readline() == "0\n", f"failed in a user namespace: {command}"
