"""The node's xrootd endpoint, with the test in the place of the client and of the bridge."""

import contextlib
import os
import socket
import struct
import threading
from types import SimpleNamespace

import pytest
from fuzzing import fuzzed

from condor_hooks.agent.jobs.queue_client import QueueClient
from condor_hooks.agent.jobs.staging_area import StagingArea
from condor_hooks.agent.xrootd import connection, wire
from condor_hooks.common import codec
from condor_hooks.protocol.messages import Progress, TransferResult

CONTENT, ROOM = b"0123456789", 20
FETCHED = TransferResult(source="input", size=len(CONTENT), adler32="0aff020e")


class Client:
    def __init__(self, folder):
        (folder / "input").write_bytes(CONTENT)
        (folder / "incoming").mkdir(exist_ok=True)
        context = SimpleNamespace(directory=str(folder), settings=SimpleNamespace(heartbeat_interval=0))
        self.queue, self.result = QueueClient(StagingArea(context, "a" * 24), "adler32", self.be_the_bridge), FETCHED
        self.shared = connection.Shared(self.queue, str(folder / "incoming"), ROOM)
        self.socket, self._theirs = socket.socketpair()
        self.socket.settimeout(60)
        served = connection.Connection(self._theirs, "se:1094", self.shared)
        self._thread = threading.Thread(target=served.serve)
        self._thread.start()
        self._reader = self.socket.makefile("rb")
        self.socket.sendall(wire.HANDSHAKE)
        self.answer()

    def progress(self):
        return codec.loads(Progress, codec.dumps(self.queue.describe(Progress())))

    def be_the_bridge(self):
        self.queue.take_results(dict.fromkeys(self.progress().stages or (), self.result) if self.result else None)

    def ask(self, verb, fields=b"", data=b""):
        self.socket.sendall(wire.REQUEST.pack(b"id", verb, fields, len(data)) + data)
        return self.answer()

    def answer(self):
        _, status, length = wire.RESPONSE.unpack(self._reader.read(wire.RESPONSE.size))
        return status, self._reader.read(length)

    def close(self):
        for part in (self._reader, self.socket):
            part.close()
        self._thread.join()
        self._theirs.close()


@pytest.fixture
def client(tmp_path):
    with contextlib.closing(Client(tmp_path)) as client:
        yield client


def test_a_client_is_told_to_wait_and_its_request_stays_the_same_one(client, monkeypatch):
    monkeypatch.setattr(connection, "_PATIENCE", 0.02)
    client.result = None
    while not client.progress().stages:
        assert (
            client.ask(wire.OPEN, struct.pack("!HH", 0o666, 0x10 | wire.OPEN_REFRESH), b"//data/f?x=y")[0] == wire.WAIT
        )
    assert client.ask(wire.OPEN, struct.pack("!HH", 0, 0x10), b"//data/f?x=y")[0] == wire.WAIT
    assert [request.url for request in client.progress().stages.values()] == ["root://se:1094//data/f"]
    client.result = FETCHED
    client.be_the_bridge()
    answers = iter(lambda: client.ask(wire.OPEN, struct.pack("!HH", 0, 0x10), b"//data/f?x=y"), None)
    status, handle = next(answer for answer in answers if answer[0] != wire.WAIT)
    assert client.ask(wire.READ, handle + struct.pack("!QI", 7, 99)) == (status, b"789")
    assert client.progress().inputs_in_use == ["input"] and client.progress().data_wait >= 0.02
    assert client.ask(wire.CLOSE, handle) == (wire.OK, b"") and client.progress().inputs_in_use is None


def test_a_copy_that_is_cut_short_is_not_served(client, tmp_path):
    (tmp_path / "input").write_bytes(CONTENT[:5])
    status, text = client.ask(wire.OPEN, data=b"/f")
    assert status == wire.ERROR and b"did not reach the node whole" in text and not (tmp_path / "input").exists()


@pytest.mark.parametrize(
    ("path", "offset", "is_stored"), [(b"/f", 10, True), (b"/f", 1 << 30, False), (b"/f?oss.asize=2", 0, False)]
)
def test_a_file_that_is_cut_short_or_mostly_a_hole_is_not_stored(client, path, offset, is_stored):
    _, handle = client.ask(wire.OPEN, struct.pack("!HH", 0, wire.OPEN_REPLACE), path)
    assert client.ask(wire.WRITE, handle + struct.pack("!Q", offset), b"x") == (wire.OK, b"")
    status, text = client.ask(wire.CLOSE, handle)
    assert (status == wire.OK, b"never written" not in text) == (is_stored, is_stored)


def test_an_open_that_the_client_has_given_up_is_closed_and_answers_no_later_request(client, monkeypatch):
    monkeypatch.setattr(connection, "_PATIENCE", 0.02)
    client.result = None
    assert client.ask(wire.OPEN, data=b"/f")[0] == wire.WAIT
    monkeypatch.setattr(connection, "_PATIENCE", 60)
    client.result = FETCHED
    assert client.ask(wire.STAT, data=b"/f") == (wire.OK, wire.status(len(CONTENT), False, 0))
    assert all(client.shared.files.acquire(timeout=60) for _ in range(ROOM)) and not client.progress().inputs_in_use


@fuzzed
def test_each_request_gets_one_answer_and_a_client_that_goes_leaves_nothing(cases, tmp_path):
    verbs = [wire.OPEN, wire.OPEN, wire.READ, wire.READ_VECTOR, wire.WRITE, wire.CLOSE, wire.STAT, wire.QUERY, 3027, 7]
    descriptors = len(os.listdir("/proc/self/fd"))
    for case in cases:
        with contextlib.closing(Client(tmp_path)) as client:
            for _ in range(12):
                verb, numbers = (
                    case.choice(verbs),
                    [case.choice([0, 1, 2, 5, 3 << 16, 7 << 16, 2**32 - 1]) for _ in "abcd"],
                )
                fields = struct.pack("!4I", numbers[0], case.choice([0, 0, numbers[1]]), *numbers[2:])
                path = case.garble(b"//data/f?cks.type=adler32") if case.sometimes(0.3) else b"/data/f"
                data = fields if verb == wire.READ_VECTOR else case.choice([path, path, b""])
                status, _ = client.ask(verb, fields, data[:5000])
                cases.reach((verb, status))
        assert client.progress()._replace(data_wait=None) == Progress() and not os.listdir(tmp_path / "incoming")
        assert all(room.acquire(blocking=False) for room in (client.shared.files, client.shared.requests) * ROOM)
        assert len(os.listdir("/proc/self/fd")) <= descriptors
    cases.expect((wire.OPEN, wire.OK), (wire.READ, wire.ERROR), (wire.STAT, wire.OK))
