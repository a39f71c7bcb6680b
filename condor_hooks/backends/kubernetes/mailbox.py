"""Orders and reports for pods. Each pod has a rendezvous directory of its own, which a relay there keeps in step.

The relay is agent/pod_relay.py, run through the API server as by `kubectl exec`. So the bridge opens no port, the pod
needs no account, and no job's owner appears in the cluster's logs. What comes from a pod is not trusted.
"""

from __future__ import annotations

import base64
import contextlib
import math
import queue
import threading
import time
from collections.abc import Mapping, Sequence

import websocket

from condor_hooks.backends.kubernetes import CONTAINER, Cluster, pods
from condor_hooks.backends.kubernetes.api import Api, Object
from condor_hooks.common.backoff import backoff
from condor_hooks.common.errors import Error
from condor_hooks.common.text import printable
from condor_hooks.protocol import layout
from condor_hooks.ssh import LinkDown

_STDIN, _STDOUT, _STATUS = b"\0", b"\1", b"\3"
_TICK = 0.5


class PodMailbox:
    def __init__(self, api: Api, cluster: Cluster) -> None:
        self._api, self._cluster = api, cluster
        self._channels: dict[str, _Channel] = {}  # by allocation. It is replaced, and never changed.
        self.problem: str | None = None  # of the last listing, once there has been one

    def follow(self, listing: Mapping[str, Object]) -> None:
        """Keep a channel to each of these pods that runs. The others may still have a last report here."""
        channels = {name: channel for name, channel in self._channels.items() if channel.report}
        for name, pod in listing.items():
            if pods.can_answer(pod):
                known = self._channels.get(name)
                channels[name] = known if known and known.is_wanted else _Channel(self._api, self._cluster, name, pod)
        for name, channel in self._channels.items():
            channel.is_wanted &= name in listing and pods.can_answer(listing[name])
        self._channels, self.problem = channels, ""

    def list(self, folder: str, limit: int) -> dict[str, int]:
        """If no pod can be reached, the fault is not theirs, and their silence must not count against them."""
        if self.problem is None:
            raise FileNotFoundError("the API server has not been asked yet")
        problems = [channel.problem for channel in self._channels.values() if channel.is_wanted]
        if self.problem or (problems and all(problems)):
            raise LinkDown(self.problem or problems[0])
        return {name: len(content) for name, content in self._reports().items()}

    def read_files(self, sizes: Mapping[str, int]) -> dict[str, bytes]:
        reports = {f"{layout.REPORTS}/{name}": content for name, content in self._reports().items()}
        return {path: reports[path] for path in sizes if path in reports}

    def write_files(self, files: Mapping[str, bytes]) -> dict[str, OSError]:
        """Orders that get lost are written again when the node's report shows that."""
        for path, content in files.items():
            if channel := self._channels.get(path.partition("/")[0]):
                channel.send(b"%s %s" % (path.encode(), base64.b64encode(content)))
        return {}

    def remove(self, paths: Sequence[str]) -> None:
        for path in paths:
            name = path.removeprefix(f"{layout.REPORTS}/")
            if channel := self._channels.get(name.partition(".")[0]):
                channel.acknowledge(name)

    def close(self) -> None:
        self.follow({})

    def _reports(self) -> dict[str, bytes]:
        return dict(filter(None, (channel.report for channel in self._channels.values())))


class _Channel:
    """One pod's relay, which is started again for as long as the pod runs."""

    def __init__(self, api: Api, cluster: Cluster, allocation: str, pod: Object) -> None:
        self._api, self._cluster, self._allocation, self._pod = api, cluster, allocation, pod["metadata"]["name"]
        (python,) = (part["args"][-1] for part in pod["spec"]["containers"] if part["name"] == CONTAINER)
        relay = f"{layout.POD_SECRET}/{layout.POD_RELAY}"
        self._command = [python, "-IS", relay, layout.POD_RENDEZVOUS, f"{cluster.timeout:g}"]
        self._outgoing: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._lock, self._is_open = threading.Lock(), False
        self.report: tuple[str, bytes] | None = None  # Each is a whole state, so only the newest is kept.
        self.problem, self.is_wanted = "", True
        threading.Thread(target=self._run, name=f"the channel to {self._pod}", daemon=True).start()

    def send(self, line: bytes) -> None:
        if self._is_open:
            self._outgoing.put(line)

    def acknowledge(self, name: str) -> None:
        with self._lock:
            if self.report and self.report[0] == name:
                self.report = None
        self.send(f"{layout.REPORTS}/{name}".encode())

    def _run(self) -> None:
        failures = 0
        while self.is_wanted:
            began = time.monotonic()
            try:
                connection = self._api.execute(self._pod, self._command)
            except Error as error:
                self._explain(str(error))
            else:
                self._is_open = True
                try:
                    with contextlib.suppress(OSError, ValueError, websocket.WebSocketException):
                        self._converse(connection)
                except Error as error:
                    self._explain(f"the relay in {self._pod} has failed: {error}")
                self._is_open = False
                connection.shutdown()
            failures = 1 if time.monotonic() - began > self._cluster.timeout else failures + 1
            time.sleep(backoff(failures, 1, self._cluster.timeout / 4))

    def _explain(self, problem: str) -> None:
        with contextlib.suppress(Error):
            pod = self._api.get(f"pods/{self._pod}")
            self.is_wanted &= pod is not None and pods.can_answer(pod)
        self.problem = problem

    def _converse(self, connection: websocket.WebSocket) -> None:
        """Returns when the relay is silent or has sent too much. It answers an empty line with one."""
        heard, asked = time.monotonic(), -math.inf
        pending = bytearray()
        connection.settimeout(_TICK)
        while self.is_wanted and len(pending) < 2 * self._cluster.max_report_size:
            if (now := time.monotonic()) - heard > self._cluster.timeout:
                return
            if now - asked > self._cluster.timeout / 4:
                asked = now
                self._outgoing.put(b"")
            while not self._outgoing.empty():
                connection.send_binary(_STDIN + self._outgoing.get() + b"\n")
            if data := _read(connection):
                heard, self.problem = time.monotonic(), ""
                pending += data
            if b"\n" in data:
                *lines, pending = pending.split(b"\n")
                for line in filter(None, lines):
                    self._take(line)

    def _take(self, line: bytearray) -> None:
        name, _, content = line.decode("ascii").partition(" ")
        named = layout.parse_report_name(name)
        if named is not None and named[0].allocation == self._allocation:
            with self._lock:
                self.report = name, base64.b64decode(content)


def _read(connection: websocket.WebSocket) -> bytes:
    try:
        message = connection.recv()
    except websocket.WebSocketTimeoutException:
        return b""
    if not message:
        raise ConnectionResetError
    if isinstance(message, bytes) and message.startswith(_STATUS) and b'"Failure"' in message:
        raise Error(printable(message[1:500].decode(errors="replace")))
    return message[1:] if isinstance(message, bytes) and message.startswith(_STDOUT) else b""
