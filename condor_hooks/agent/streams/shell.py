"""One session of condor_ssh_to_job on the node. It does what sshd would: a terminal, the streams, the exit status.

It runs inside the job's confinement. Its stdin is a socket, with a Launch from the runner and then the stream.
"""

import contextlib
import fcntl
import json
import os
import select
import signal
import socket
import struct
import subprocess
import sys
import termios
import threading
from typing import Any, Dict, List, NamedTuple, Optional

from condor_hooks.common import codec
from condor_hooks.common.text import native
from condor_hooks.protocol import session
from condor_hooks.protocol.stream import MAX_DATA, SFTP, message, read_message

_MAX_LAUNCH = 64 << 20
_IUTF8 = 0o40000  # termios lacks the name.
_LAST_READS = 64  # More than a terminal holds. What the shell has left running may write for ever.
# This runs in the job's container, if it has one, and so finds the shells that are there.
_SCRIPT = """
command=$1 shell=$2
export _CONDOR_SLOT_NAME="$3" _CONDOR_JOB_PIDS="$4" HOME="${HOME:-$PWD}"
[ -z "$5" ] || export TERM="$5"
[ -x /bin/bash ] && usual=/bin/bash || usual=/bin/sh
[ -x "$shell" ] || shell=$usual
export SHELL="${SHELL:-$shell}"
[ -z "$command" ] || exec "$usual" -c "$command"
echo "Welcome to $3!"
[ -z "$4" ] || echo "Your condor job is running with pid(s) $4."
[ -z "$TMOUT" ] || echo "You will be logged out after $TMOUT seconds of inactivity."
exec "$shell" -l
"""


class Launch(NamedTuple):
    argv: List[str]  # What comes before the shell's command line.
    environment: Dict[str, str]
    folder: str
    job_pid: str = ""
    is_whole: bool = False  # No shell follows `argv`.

    def encode(self) -> bytes:
        """Names keep their bytes, whichever locale either Python has."""
        return message(0, os.fsencode(json.dumps(self, ensure_ascii=False)))


def main() -> None:
    if sys.argv[1:] == [SFTP]:
        from condor_hooks.agent.streams.sftp import SftpServer

        SftpServer(sys.stdin.buffer, sys.stdout.buffer).serve()
        return
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    runner = socket.socket(socket.AF_UNIX, fileno=0)
    threading.Thread(target=_end_with_the_stream, daemon=True).start()
    launch = Launch(*json.loads(os.fsdecode(read_message(runner.recv, _MAX_LAUNCH)[1])))
    request = codec.loads(session.Request, read_message(runner.recv, session.MAX_MESSAGE)[1])
    try:
        status = _Shell(runner, launch, request).run()
    except (OSError, ValueError) as error:
        status = session.FAILED
        runner.sendall(message(session.STDERR, os.fsencode("Cannot start a shell: %s\r\n" % error)))
    runner.sendall(message(session.EXIT, bytes([status])))
    os._exit(0)


def _end_with_the_stream() -> None:
    """That closes the terminal, and so hangs up on the shell."""
    poll = select.poll()
    poll.register(0, 0)
    poll.poll()
    os._exit(0)


class _Shell:
    def __init__(self, runner: socket.socket, launch: Launch, request: session.Request) -> None:
        self._runner, terminal = runner, request.terminal
        words = [request.command, request.shell, request.slot, launch.job_pid, terminal.name if terminal else ""]
        argv = launch.argv if launch.is_whole else [*launch.argv, "/bin/sh", "-c", _SCRIPT, "sh", *map(native, words)]
        options: Dict[str, Any] = {"env": launch.environment, "cwd": launch.folder, "start_new_session": True}
        self._has_terminal = terminal is not None
        if terminal is None:
            (stdin, self._input), (output, stdout), (errors, stderr) = os.pipe(), os.pipe(), os.pipe()
            self._outputs = {output: session.STDOUT, errors: session.STDERR}
        else:
            self._input, stdin = os.openpty()
            stdout = stderr = stdin
            self._outputs = {self._input: session.STDOUT}
            self._set_up(terminal)
            options["preexec_fn"] = lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        self._process = subprocess.Popen(argv, stdin=stdin, stdout=stdout, stderr=stderr, **options)
        for descriptor in {stdin, stdout, stderr}:
            os.close(descriptor)

    def run(self) -> int:
        """As under sshd, a session with a terminal ends with its shell, and any other with the last of its output."""
        threading.Thread(target=self._pass_input, daemon=True).start()
        last_reads = _LAST_READS
        while self._outputs and last_reads:
            has_ended = self._has_terminal and self._process.poll() is not None
            ready = select.select([*self._outputs], [], [], 0 if has_ended else 1)[0]
            for descriptor in ready:
                self._pass_output(descriptor)
            if has_ended:
                last_reads = last_reads - 1 if ready else 0
        status = self._process.wait()
        return status if status >= 0 else 128 - status

    def _pass_output(self, descriptor: int) -> None:
        try:
            data = os.read(descriptor, MAX_DATA)
        except OSError:  # That is how a terminal ends.
            data = b""
        if data:
            self._runner.sendall(message(self._outputs[descriptor], data))
        else:
            del self._outputs[descriptor]

    def _pass_input(self) -> None:
        target: Optional[int] = self._input
        with contextlib.suppress(ConnectionError):
            while True:
                kind, body = read_message(self._runner.recv, session.MAX_MESSAGE)
                with contextlib.suppress(OSError):  # The command has closed its input.
                    if kind == session.RESIZE:
                        self._resize(codec.loads(session.Terminal, body))
                    while kind == session.STDIN and target is not None and body:
                        body = body[os.write(target, body) :]
                if kind == session.END_OF_STDIN and target is not None and not self._has_terminal:
                    os.close(target)
                    target = None

    def _set_up(self, terminal: session.Terminal) -> None:
        modes = termios.tcgetattr(self._input)
        modes[0] |= _IUTF8
        modes[6][termios.VERASE] = terminal.erase
        termios.tcsetattr(self._input, termios.TCSANOW, modes)
        self._resize(terminal)

    def _resize(self, terminal: session.Terminal) -> None:
        fcntl.ioctl(self._input, termios.TIOCSWINSZ, struct.pack("4H", terminal.rows, terminal.columns, 0, 0))
