"""The connection between the agent and one of its child processes. Records pass over it, one to a line."""

import selectors
import socket
from typing import Any, Callable, Generic, List, Tuple, Type, TypeVar

from condor_hooks.agent import processes
from condor_hooks.common import codec

T = TypeVar("T")


def readable(files: List[Any], seconds: float) -> List[Any]:
    """Unlike select.select, it takes descriptors above 1023."""
    with selectors.PollSelector() as selector:
        for file in files:
            selector.register(file, selectors.EVENT_READ)
        return [key.fileobj for key, _ in selector.select(seconds)]


class Pipe(Generic[T]):
    def __init__(self, connection: socket.socket, incoming: Type[T]) -> None:
        self._connection, self._incoming = connection, incoming
        self.fileno, self.close = connection.fileno, connection.close
        self._buffer = b""

    def send(self, record: object) -> None:
        self._connection.sendall(codec.dumps(record) + b"\n")

    def receive(self) -> List[T]:
        """What has arrived, without waiting. Raises EOFError when the other side is gone."""
        try:
            data = self._connection.recv(1 << 20, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return []
        except ConnectionError:
            data = b""
        if not data:
            raise EOFError
        *lines, self._buffer = (self._buffer + data).split(b"\n")
        return [codec.loads(self._incoming, line) for line in lines]


def start_child(run: Callable[[socket.socket], None], incoming: Type[T]) -> Tuple[int, Pipe[T]]:
    """Call `run` in a child, with its end of the connection. Returns the child's pid and the agent's end."""
    ours, theirs = socket.socketpair()
    with theirs:
        pid = processes.fork(lambda: run(theirs), keep=theirs.fileno())
    ours.setblocking(False)
    return pid, Pipe(ours, incoming)
