"""Has the fork server run a module of the hook, and stands for that process towards the starter.

The server only saves time. Where it does not take the module, the launcher runs that itself.
Each import here delays every job: `socket` alone would take as long as the start of Python.
"""

import _socket
import os
import sys

# The server's process sends these, each with its arguments after a NUL.
STARTED, BESIDE, EXIT = b"started", b"beside", b"exit"
MAX_MESSAGE = 1 << 16
PATIENCE = 30.0  # with a server that does not answer
_SIGKILL = 9

to_launcher: "_socket.socket | None" = None  # It is set in a process of the server's.
_parent = os.getppid()


def launch(module: str, server: str) -> None:
    connection = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    connection.settimeout(PATIENCE)
    lifeline, our_end = os.pipe()
    try:
        connection.connect(server)
        descriptors = b"".join(each.to_bytes(4, sys.byteorder) for each in (1, 2, lifeline, os.open(".", os.O_RDONLY)))
        request = join(__file__, os.getcwd(), module, *sys.argv[1:])
        connection.sendmsg([request], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, descriptors)])
        has_started = connection.recv(MAX_MESSAGE) == STARTED
    except OSError:
        has_started = False
    if has_started:
        os.register_at_fork(after_in_child=lambda: os.close(our_end))
        status = _follow(connection)
    else:  # A fork that comes late must not run as well.
        connection.close()
        os.close(our_end)
        status = run(module, sys.argv[1:])
    os._exit(status)  # Tearing the interpreter down would only cost time.


def run(module: str, arguments: list[str]) -> int:
    """Run the module's `main` in this process, and return the exit status."""
    sys.argv[1:] = arguments
    try:
        sys.exit(__import__(f"condor_hooks.hook.{module}", fromlist=["main"]).main())
    except SystemExit as request:
        return int(request.code or 0)
    except Exception:
        sys.excepthook(*sys.exc_info())
        return 1


def start_beside(module: str, *arguments: str) -> None:
    """Run a module that outlasts the caller. It descends from the starter, which therefore ends it with the job."""
    if to_launcher is not None:
        to_launcher.send(join(BESIDE, module, *arguments))
    elif not os.fork():
        try:
            for descriptor in range(3):
                os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
            run(module, [*arguments])
        finally:
            os._exit(0)


def has_lost_parent() -> bool:
    """Whether the process that started the launcher has ended. A process of the server's is then killed instead."""
    return to_launcher is None and os.getppid() != _parent


def join(*words: "str | bytes") -> bytes:
    return b"\0".join(map(os.fsencode, words))


def split(message: bytes) -> list[str]:
    return os.fsdecode(message).split("\0")


def _follow(connection: _socket.socket) -> int:
    connection.settimeout(1)
    while not has_lost_parent():
        try:
            verb, _, arguments = connection.recv(MAX_MESSAGE).partition(b"\0")
        except _socket.timeout:
            continue
        if verb == EXIT:
            return int(arguments)
        if verb == BESIDE:
            try:  # noqa: SIM105
                start_beside(*split(arguments))
            except OSError:  # The daemon wakes the hook again.
                pass
        elif verb:  # It is faulthandler's.
            print("The condor-hooks starter hook has crashed", file=sys.stderr, flush=True)
            break
        else:  # The process was killed, and our parent must see that as it would for its own child.
            os.kill(os.getpid(), _SIGKILL)
    return 1
