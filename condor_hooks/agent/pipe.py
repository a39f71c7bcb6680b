"""The agent's child processes, and the records that pass between it and them, one to a line."""

import logging
import os
import selectors
import socket
from typing import Any, Callable, Generic, List, NamedTuple, Tuple, Type, TypeVar

from condor_hooks.common import codec
from condor_hooks.protocol.messages import Order

T = TypeVar("T")
log = logging.getLogger(__name__)


class Instruction(NamedTuple):
    order: Order
    memory_kb: int  # what the agent last measured


def readable(files: List[Any], seconds: float) -> List[Any]:
    """Unlike select.select, it takes descriptors above 1023."""
    with selectors.PollSelector() as selector:
        for file in files:
            selector.register(file, selectors.EVENT_READ)
        return [key.fileobj for key, _ in selector.select(seconds)]


def fork(name: str, run: Callable[[socket.socket], None]) -> Tuple[int, socket.socket]:
    """Returns the child's pid, and the agent's end of the connection to it."""
    ours, theirs = socket.socketpair()
    pid = os.fork()
    if pid:
        theirs.close()
        ours.setblocking(False)
        return pid, ours
    try:
        # Holding the other children's connections would keep them from seeing the agent go.
        os.dup2(theirs.detach(), 3, inheritable=False)
        os.closerange(4, 1 + max(map(int, os.listdir("/proc/self/fd"))))
        run(socket.socket(socket.AF_UNIX, fileno=3))
    except BaseException:
        log.exception("%s failed", name)
    finally:
        os._exit(0)


class Pipe(Generic[T]):
    def __init__(self, connection: socket.socket, incoming: Type[T]) -> None:
        self.connection = connection
        self._incoming = incoming
        self._buffer = b""

    def fileno(self) -> int:
        return self.connection.fileno()

    def send(self, record: object) -> None:
        self.connection.sendall(codec.dumps(record) + b"\n")

    def receive(self) -> List[T]:
        """What has arrived, without waiting. Raises EOFError when the other side is gone."""
        try:
            data = self.connection.recv(1 << 20, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return []
        except ConnectionError:
            raise EOFError from None
        if not data:
            raise EOFError
        *lines, self._buffer = (self._buffer + data).split(b"\n")
        return [codec.loads(self._incoming, line) for line in lines]
