"""The part of HTCondor's chirp protocol that sets job attributes, served to a job on loopback."""

import binascii
import os
import re
import socket
from typing import Callable, Dict, List, Optional, Set

from condor_hooks.protocol.chirp import MAX_ATTRIBUTES, MAX_EXPRESSION, is_allowed
from condor_hooks.protocol.messages import Chirp

_MAX_CLIENTS, _MAX_STRANGERS = 16, 256
_NOT_AUTHENTICATED, _NOT_AUTHORIZED, _DOES_NOT_EXIST, _TOO_BIG = b"-1\n", b"-2\n", b"-3\n", b"-5\n"


class ChirpServer:
    def __init__(self, patterns: List[str], stage: Callable[[socket.socket], None]) -> None:
        """`stage` takes over the connection of a client that sends "stage", which is not a request of HTCondor's."""
        self._stage = stage
        self.attributes: Dict[str, Chirp] = {}
        self._patterns = patterns
        self._cookie = binascii.hexlify(os.urandom(16)).decode()
        self._clients: Dict[socket.socket, bytes] = {}
        self._trusted: Set[socket.socket] = set()
        self._listener = socket.socket()
        self._listener.bind(("127.0.0.1", 0))
        self._listener.listen(_MAX_CLIENTS)
        self._listener.setblocking(False)

    @property
    def config(self) -> bytes:
        """The content of .chirp.config."""
        return ("127.0.0.1 %d %s\n" % (self._listener.getsockname()[1], self._cookie)).encode()

    @property
    def sockets(self) -> List[socket.socket]:
        return [*self._clients, self._listener] if len(self._trusted) < _MAX_CLIENTS else [*self._clients]

    def serve(self, ready: socket.socket) -> None:
        if ready is not self._listener and ready not in self._clients:
            return
        try:
            if ready is self._listener:
                client = ready.accept()[0]
                client.settimeout(1)
                self._clients[client] = b""
                # Anybody on the node can connect, and must not keep the job's own clients out by staying silent.
                for stranger in [known for known in self._clients if known not in self._trusted][:-_MAX_STRANGERS]:
                    del self._clients[stranger]
                    stranger.close()
                return
            data = ready.recv(4096)
            *lines, self._clients[ready] = (self._clients[ready] + data).split(b"\n")
            for line in lines:
                if line == b"stage" and ready in self._trusted:
                    ready.sendall(b"0\n")
                    self._trusted.remove(ready)
                    del self._clients[ready]
                    self._stage(ready)
                    return
                ready.sendall(self._answer(ready, line.decode("utf-8", "replace")))
            if data and len(self._clients[ready]) < 16384:
                return
        except OSError:
            pass
        if self._clients.pop(ready, None) is not None:
            self._trusted.discard(ready)
            ready.close()

    def _answer(self, client: socket.socket, line: str) -> bytes:
        words = [re.sub(r"\\(.)", r"\1", word) for word in re.findall(r"(?:\\.|[^\\\s])+", line)]
        if words == ["cookie", self._cookie]:
            self._trusted.add(client)
            return b"0\n"
        if client not in self._trusted:
            return _NOT_AUTHENTICATED
        if len(words) == 3 and words[0] in ("set_job_attr", "set_job_attr_delayed"):
            return self._set(words[1], Chirp(words[2], delayed=words[0] != "set_job_attr"))
        if len(words) == 2 and words[0] == "get_job_attr_delayed":
            found: Optional[Chirp] = self.attributes.get(words[1])
            value = found.expression.encode() if found else None
            return _DOES_NOT_EXIST if value is None else b"%d\n%s" % (len(value), value)
        return _NOT_AUTHORIZED

    def _set(self, name: str, chirp: Chirp) -> bytes:
        if not is_allowed(name, self._patterns):
            return _NOT_AUTHORIZED
        full = name not in self.attributes and len(self.attributes) >= MAX_ATTRIBUTES
        if full or len(chirp.expression) > MAX_EXPRESSION:
            return _TOO_BIG
        self.attributes[name] = chirp
        return b"0\n"
