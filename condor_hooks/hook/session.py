"""All that sshd runs on the bridge for condor_ssh_to_job. It hands the client's command to the job's node."""

import contextlib
import os
import select
import sys
import termios
import threading
import time
import tty
from collections.abc import Callable
from typing import NamedTuple, Optional

from condor_hooks.common import codec
from condor_hooks.common.files import read_end
from condor_hooks.common.text import printable, text_of
from condor_hooks.hook.calls import STATE_FILE
from condor_hooks.hook.stream import open_stream
from condor_hooks.protocol import session
from condor_hooks.protocol.stream import MAX_DATA, SFTP, SHELL, Stream, message, read_message

_SFTP_COMMAND = "condor-hooks-sftp-server"  # as in sshd.conf


class _HookState(NamedTuple):
    attempt: str


def main() -> None:
    """usage: SOCKET SESSION_FOLDER, which lies in the hook's own folder."""
    socket_path, folder = sys.argv[1:3]
    status = session.FAILED
    try:
        status = _run(socket_path, folder)
    except OSError as error:
        with contextlib.suppress(OSError):
            _write(2, f"condor_ssh_to_job: {printable(str(error))}\r\n".encode())
    os._exit(status)


def _run(socket_path: str, folder: str) -> int:
    terminal = _terminal()
    if terminal is not None:
        tty.setraw(0, termios.TCSANOW)  # The terminal on the node echoes and edits.
    command = text_of(os.environb.get(b"SSH_ORIGINAL_COMMAND", b""))
    attempt = _attempt(os.path.dirname(folder))
    stream = open_stream(socket_path, attempt, SFTP if command.strip() == _SFTP_COMMAND else SHELL)
    shell, slot = (read_end(f"{folder}/{name}", 1000) for name in ("shell", "slot"))
    request = session.Request(command, shell, slot, terminal)
    stream.write(message(session.REQUEST, codec.dumps(request)))
    _start(lambda: _send_input(stream))
    _start(_end_with_the_client)
    if terminal is not None:
        _start(lambda: _send_sizes(stream, terminal))
    return show_output(stream.read, _write)


def show_output(read: Callable[[int], bytes], write: Callable[[int, bytes], None]) -> int:
    """Returns the exit status. The job's owner may have forged all that the node sends."""
    while True:
        kind, body = read_message(read, session.MAX_MESSAGE)
        if kind == session.EXIT and len(body) == 1:
            return body[0]
        if kind not in (session.STDOUT, session.STDERR):
            raise ConnectionError("The job's node has sent what is no part of a session")
        write(1 if kind == session.STDOUT else 2, body)


def _attempt(own: str) -> str:
    """The hook writes its state once the input has been sent. Any earlier job's is gone before the starter listens."""
    while not os.path.exists(f"{own}/{STATE_FILE}"):
        if not os.path.exists(f"{own}/.job.ad") or _has_hung_up(0.1):
            raise ConnectionError("The job has ended")
    return codec.read(_HookState, f"{own}/{STATE_FILE}", []).attempt


def _terminal() -> Optional[session.Terminal]:
    if not os.isatty(0):
        return None
    columns, rows = os.get_terminal_size(0)
    return session.Terminal(os.environ.get("TERM", ""), rows, columns, ord(termios.tcgetattr(0)[6][termios.VERASE]))


def _send_input(stream: Stream) -> None:
    for data in iter(lambda: os.read(0, MAX_DATA), b""):
        stream.write(message(session.STDIN, data))
    stream.write(message(session.END_OF_STDIN))


def _send_sizes(stream: Stream, terminal: session.Terminal) -> None:
    while True:
        time.sleep(0.2)
        columns, rows = os.get_terminal_size(0)
        if (rows, columns) != (terminal.rows, terminal.columns):
            terminal = terminal._replace(rows=rows, columns=columns)
            stream.write(message(session.RESIZE, codec.dumps(terminal)))


def _end_with_the_client() -> None:
    """Without a terminal no signal says that the client is gone, and the session would keep the job from ending."""
    _has_hung_up(None)
    os._exit(session.FAILED)


def _has_hung_up(seconds: Optional[float]) -> bool:
    poll = select.poll()
    poll.register(1, 0)
    return bool(poll.poll(None if seconds is None else 1000 * seconds))


def _write(descriptor: int, data: bytes) -> None:
    while data:
        data = data[os.write(descriptor, data) :]


def _start(work: Callable[[], None]) -> None:
    def run() -> None:
        with contextlib.suppress(OSError):  # The main thread tells why.
            work()

    threading.Thread(target=run, daemon=True).start()
