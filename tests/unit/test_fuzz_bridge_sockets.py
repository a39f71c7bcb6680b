"""The bridge daemon's two sockets: that of the hooks, which run under a job's uid, and a tunnel's relay."""

import contextlib
import os
import socket
import socketserver
import threading
from pathlib import Path

import pytest
from fuzzing import encoded, fuzzed, survey
from samples import NODE, Clock, allocate, bridge

from condor_hooks.bridge import ledger, server
from condor_hooks.bridge.site import SiteRuntime
from condor_hooks.bridge.state import SiteState
from condor_hooks.bridge.store import Store
from condor_hooks.bridge.uids import UidPool
from condor_hooks.common import codec
from condor_hooks.hook.calls import Reply, Request
from condor_hooks.protocol import tunnel
from condor_hooks.protocol.capabilities import STREAMS, AgentInfo
from condor_hooks.protocol.layout import NodeId
from condor_hooks.protocol.messages import Blob, OutputFile, Report, Resources, TransferRequest, TunnelEnd
from condor_hooks.services.relay import Relay, RelayClient
from condor_hooks.services.settings import Target
from condor_hooks.workloads.registry import WORKLOADS

CN1, NEIGHBOUR, URL = NodeId("0123abcd", "cn1"), "b" * 24, "scp://storage/data"
OUTPUT = TransferRequest("", "adler32", [OutputFile("out", f"{URL}/out", 1, "00010001")])
CALLS = {
    "begin": {"text": "ap#1.0#0", "share": Resources(1, 100), "identity": {"Owner": "alice"}, "starter": 7},
    "fetch": {"stages": {"0": TransferRequest(f"{URL}/in", "", [])}},
    "put": {"size": 10},
    "announce": {"blob": Blob(10, 7)},
    "poll": {},
    "checkpoints": {"serial": 1},
    "suspend": {},
    "stream": {"text": f"shell {NEIGHBOUR}"},
    "stop": {},
    "get": {},
    "deliver": {"stages": {"0": OUTPUT}},
    "end": {},
    "held": {"text": "for a reason"},
}


@pytest.fixture
def serve(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # a socket's path must be short
    with contextlib.ExitStack() as running:

        def serve(listener):
            running.enter_context(listener)
            threading.Thread(target=listener.serve_forever, args=(0.01,), daemon=True).start()
            running.callback(listener.shutdown)
            return listener

        yield serve


def exchange(data):
    """All that the server answers, until it hangs up."""
    answer = b""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(60)
        connection.connect("socket")
        with contextlib.suppress(ConnectionError):
            connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)
        with contextlib.suppress(ConnectionError):
            while more := connection.recv(1 << 16):
                answer += more
    return answer


@fuzzed
def test_no_call_of_a_hook_harms_the_daemon_or_reaches_another_uids_attempt(cases, serve, tmp_path, monkeypatch):
    cases.words += [*CALLS, NEIGHBOUR, URL, "Owner"]
    monkeypatch.setattr(server, "_LONGEST_POLL", 0)
    local = {"LOGIN_HOSTS": "none", "DIRECTORY": str(tmp_path / "shared"), "STORAGE": URL, "TRANSFER_HOSTS": "h"}
    knobs, clock = bridge({"CONDOR_HOOKS_STATE_DIR": str(tmp_path)}, **local), Clock()
    uid, site = os.geteuid(), knobs.hpc_sites["MN"]
    uids = UidPool(range(uid, uid + 100))

    def load():
        return SiteState(knobs, site, Store(tmp_path / "state"), uids, WORKLOADS, 1, clock, clock)

    state, data = load(), Path(knobs.rendezvous(site, site.directory), CN1.data)
    data.mkdir(parents=True)
    allocate(state, CN1.allocation)
    state.nodes.apply_report(CN1, Report(NODE, 0, {}, agent=AgentInfo("1", [STREAMS])))
    state.attempts.begin(str(CN1), uid + 1, Request("begin", NEIGHBOUR, **CALLS["begin"]))
    (data / f"{NEIGHBOUR}.in").write_text("the neighbour's input")
    neighbour, files = state.attempts.find(uid + 1, NEIGHBOUR).record, survey(tmp_path / "shared")
    serve(server.Server(Path("socket"), {"MN": SiteRuntime(state)}, uids))
    for case in cases:
        attempt = case.randbytes(12).hex()
        for verb in ["begin", *(verb if case.random() < 0.7 else case.choice([*CALLS]) for verb in CALLS)]:
            request = Request(verb, NEIGHBOUR if case.random() < 0.1 else attempt, **CALLS[verb])
            if answer := exchange(case.json(request) + b"\n" + bytes(10)):
                reply = codec.loads(Reply, answer)
                cases.reach("lost" if reply.lost else verb)
            clock.now += 1
            state.call(state.nodes.summaries)
            for orders in state.call(state.nodes.take_orders)[0].values():
                codec.loads(type(orders), codec.dumps(orders))
        assert state.attempts.find(uid + 1, NEIGHBOUR).record == neighbour
        for path in data.iterdir():
            if not path.name.startswith(NEIGHBOUR):
                path.unlink()
        assert survey(tmp_path / "shared") == files
    assert NEIGHBOUR in load().attempts and [*ledger.Ledger(tmp_path / ledger.FILE).between(0, 2**33)]
    cases.expect("lost", *CALLS.keys() - {"get"})


@fuzzed
def test_only_a_nodes_password_opens_a_tunnel_and_only_to_a_service(cases, serve):
    class Echo(socketserver.StreamRequestHandler):
        def handle(self):
            with contextlib.suppress(ConnectionError):
                self.wfile.write(self.rfile.read())

    end = TunnelEnd("login", 2000, "salt")
    client, echo = RelayClient(lambda _: end), serve(socketserver.TCPServer((tunnel.LOOPBACK, 0), Echo))
    relay = serve(Relay(Path("socket"), "primary", {"echo": [Target(*echo.server_address)]}, {client.name: client}, 30))
    passwords = tunnel.passwords(client.key, end.salt)
    cases.words += [client.name, tunnel.passwords(client.key, "old").node, "echo", tunnel.PULSE, "127.0.0.1:1"]
    for case in cases:
        password, service = case.choice([passwords.node, client.key]), case.choice(["echo", tunnel.PULSE])
        line = encoded(f"{case.near(password)} {case.near(service)}\n")
        frames = b"".join(tunnel.frame(case.randbytes(size)) for size in (case.choice([1, 300]), 0))
        sent, carried = case.garble(line + frames) if case.sometimes() else line + frames, relay.carried
        answer, _, rest = exchange(sent).partition(b"\n")
        if answer.startswith(tunnel.OK.encode()):
            cases.reach(service)
            said = sent.partition(b"\n")[0].decode().split()
            assert said[0] in (passwords.node, client.key) and said[1:] in (["echo"], [tunnel.PULSE])
            assert len(rest) <= len(sent)
        else:
            cases.reach("refused")
            assert (rest, relay.carried) == (b"", carried) and len(answer) < 100
    cases.expect("echo", tunnel.PULSE, "refused")
