"""Records between the agent and a shepherd, one to a line."""

import selectors
import socket
from typing import Any, Generic, List, NamedTuple, Type, TypeVar

from condor_hooks.rendezvous import codec
from condor_hooks.rendezvous.messages import Order

T = TypeVar("T")


class Instruction(NamedTuple):
    order: Order
    memory_kb: int  # what the agent last measured


def readable(files: List[Any], seconds: float) -> List[Any]:
    """Unlike select.select, it takes descriptors above 1023."""
    with selectors.PollSelector() as selector:
        for file in files:
            selector.register(file, selectors.EVENT_READ)
        return [key.fileobj for key, _ in selector.select(seconds)]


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
