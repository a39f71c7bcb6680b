"""HTCondor's chirp protocol, served to a job on loopback. Attributes are set here, and the rest is passed on."""

import binascii
import os
import socket
import threading
from typing import Callable, Dict, List, Optional, Set

from condor_hooks.agent.streams.access_point import AccessPoint
from condor_hooks.agent.streams.chirp_client import ChirpClient, needs_access_point
from condor_hooks.protocol.chirp import (
    DOES_NOT_EXIST,
    MAX_ATTRIBUTES,
    MAX_EXPRESSION,
    NOT_AUTHENTICATED,
    NOT_AUTHORIZED,
    TOO_BIG,
    is_allowed,
    split,
)
from condor_hooks.protocol.messages import Chirp

_MAX_CLIENTS, _MAX_STRANGERS = 16, 256
_MAX_THREADS = 200


class ChirpServer:
    def __init__(
        self, patterns: List[str], stage: Callable[[socket.socket], None], access_point: Optional[AccessPoint] = None
    ) -> None:
        """`stage` takes over the connection of a client that sends "stage", which is not a request of HTCondor's."""
        self._stage, self._access_point = stage, access_point
        self._sent: Dict[str, Chirp] = {}  # Those that were set ahead of a report.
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
            for number, line in enumerate(lines):
                words = split(line.decode("utf-8", "replace"))
                if line == b"stage" and ready in self._trusted:
                    ready.sendall(b"0\n")
                    self._trusted.remove(ready)
                    del self._clients[ready]
                    self._stage(ready)
                    return
                if ready in self._trusted and self._access_point and needs_access_point(words):
                    self._pass_on(ready, b"\n".join([*lines[number:], self._clients[ready]]), self._access_point)
                    return
                ready.sendall(self._admit(ready, words) or self._answer(words))
            if data and len(self._clients[ready]) < 16384:
                return
        except OSError:
            pass
        if self._clients.pop(ready, None) is not None:
            self._trusted.discard(ready)
            ready.close()

    def _pass_on(self, client: socket.socket, received: bytes, access_point: AccessPoint) -> None:
        if threading.active_count() > _MAX_THREADS:
            raise ConnectionError("too many requests wait")
        self._trusted.remove(client)
        del self._clients[client]
        served = ChirpClient(client, received, access_point, self._answer, self._unsent)
        threading.Thread(target=served.serve, daemon=True).start()

    def _unsent(self, name: str) -> List[str]:
        """A job that has set an attribute must read that value, though the next report has yet to take it."""
        for known, chirp in [*self.attributes.items()]:
            if known.lower() == name.lower() and not chirp.delayed and self._sent.get(known) != chirp:
                self._sent[known] = chirp
                return ["set_job_attr", known, chirp.expression]
        return []

    def _admit(self, client: socket.socket, words: List[str]) -> bytes:
        if words == ["cookie", self._cookie]:
            self._trusted.add(client)
            return b"0\n"
        return b"" if client in self._trusted else NOT_AUTHENTICATED

    def _answer(self, words: List[str]) -> bytes:
        if len(words) == 3 and words[0] in ("set_job_attr", "set_job_attr_delayed"):
            return self._set(words[1], Chirp(words[2], delayed=words[0] != "set_job_attr"))
        if len(words) == 2 and words[0] == "get_job_attr_delayed":
            found: Optional[Chirp] = self.attributes.get(words[1])
            value = found.expression.encode() if found else None
            return DOES_NOT_EXIST if value is None else b"%d\n%s" % (len(value), value)
        return NOT_AUTHORIZED

    def _set(self, name: str, chirp: Chirp) -> bytes:
        if not is_allowed(name, self._patterns):
            return NOT_AUTHORIZED
        full = name not in self.attributes and len(self.attributes) >= MAX_ATTRIBUTES
        if full or len(chirp.expression) > MAX_EXPRESSION:
            return TOO_BIG
        self.attributes[name] = chirp
        return b"0\n"
