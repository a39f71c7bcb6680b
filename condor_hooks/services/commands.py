"""Runs what a replica or a mirror needs: programs on the bridge, rsync, and plain commands on the login host."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import shlex
import signal
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Sequence

from condor_hooks.common.errors import Error
from condor_hooks.ssh.link import FAST_CIPHER, Link, LocalShell
from condor_hooks.ssh.login import Login
from condor_hooks.ssh.site_shell import streaming_command

# What rsync says when the account's profile prints, or the login host has no rsync on its plain PATH.
_NEEDS_SHELL = re.compile(r"protocol incompatibility|is your shell clean|[Cc]ommand not found")
_LONGEST_COMMAND = 1800  # removing a large tree
_LONGEST_GLANCE = "20"  # seconds


class CopyCommands:
    """For one thread. `control` is None where the daemon runs on the login host.

    On a link from `condor-hooks login`, all copies of a site share `turn`. They then run one command at a time,
    which leaves a session for the batch system's commands.
    """

    def __init__(self, name: str, login: Login, control: Link | None, turn: threading.Lock) -> None:
        self._name, self._login, self._control, self._turn = name, login, control, turn
        self._link: Link | None = None
        self._running: subprocess.Popen[bytes] | None = None
        self._closed = False
        self._needs_shell = False  # Plain rsync comes first, since a key may be allowed nothing else.

    def exists(self, path: str) -> bool:
        """This is asked at each interval, so it uses the control link and costs no login."""
        done = (self._control or LocalShell()).run(["test", "-e", path])
        if done.returncode not in (0, 1):
            raise Error(f"test exited {done.returncode} on the login host: {_tail(done.stderr)}")
        return not done.returncode

    def folder_digest(self, path: str, *tests: str) -> str:
        """What changes when a file is removed from one of these folders. This too costs no login.

        It is empty if the tree is too large for a quick look, or if the site's key may not run find.
        """
        argv = ["timeout", _LONGEST_GLANCE, "find", path, *tests, "-type", "d", "-printf", r"folder %T@ %p\n"]
        done = (self._control or LocalShell()).run(argv)
        folders = sorted(re.findall(r"folder [\d.]+ /.*", done.stdout))
        return "" if done.returncode else hashlib.sha256(ascii(folders).encode()).hexdigest()

    def on_login_host(self, *argv: str) -> str:
        with self._own_link() as link:
            done = (link or LocalShell()).run(argv, _LONGEST_COMMAND)
        if done.returncode:
            raise Error(f"{argv[0]} failed on the login host, check SOFTWARE_DIRECTORY: {_tail(done.stderr)}")
        return done.stdout

    def rsync(self, options: Sequence[str], source: str, target: str, stdin: bytes = b"") -> str:
        argv = ["rsync", "--protect-args", "--timeout=600", *options]
        with self._own_link() as link:
            if link is None:
                return self.on_bridge([*argv, source, target], stdin)
            with link.command() as ssh:
                paths = [source, f"{link.name}:{target}"]
                if not self._needs_shell:
                    try:
                        return self.on_bridge([*argv, f"--rsh={shlex.join(ssh)}", *paths], stdin)
                    except Error as error:
                        if not _NEEDS_SHELL.search(str(error)):
                            raise
                prefix, skipper = streaming_command(self._login.access.setup)
                rsh = f"--rsh={shlex.join([*skipper, *ssh])}"
                output = self.on_bridge([*argv, rsh, f"--rsync-path={prefix} rsync", *paths], stdin)
                self._needs_shell = True
                return output

    def on_bridge(self, argv: Sequence[str], stdin: bytes = b"", holding: Sequence[int] = ()) -> str:
        """Run a program for however long it takes. It inherits the descriptors in `holding`."""
        with tempfile.TemporaryFile() as output:
            try:
                process = self._running = subprocess.Popen(
                    argv, stdin=subprocess.PIPE, stdout=output, stderr=output, pass_fds=holding, start_new_session=True
                )
            except OSError as error:
                raise Error(f"cannot run {argv[0]}: {error.strerror}") from None
            if self._closed:
                self.close()
            process.communicate(stdin)
            output.seek(max(0, output.tell() - (1 << 16)))
            text = output.read().decode(errors="replace")
        if process.returncode:
            raise Error(f"{os.path.basename(argv[0])} exited {process.returncode}: {_tail(text)}")
        return text

    def disconnect(self) -> None:
        if (link := self._link) is not None:
            self._link = None
            link.close()

    def close(self) -> None:
        self._closed = True
        if self._running is not None and self._running.returncode is None:
            with contextlib.suppress(OSError):
                os.killpg(self._running.pid, signal.SIGTERM)
        self.disconnect()

    @contextlib.contextmanager
    def _own_link(self) -> Iterator[Link | None]:
        """A login host kills a busy link, so copies get their own, unless only a person can open one."""
        if self._control is None:
            yield None
        elif self._login.is_shared:
            with self._turn:
                yield self._control
        elif self._closed:
            raise Error("the daemon is stopping")
        else:
            link = self._link = self._link or Link(self._name, self._login, [FAST_CIPHER])
            yield link


def _tail(text: str) -> str:
    return " ".join(text.split())[-300:]
