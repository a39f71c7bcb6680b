"""What a running job sends to its runner: chirp, and the requests of condor-hooks-stage."""

import contextlib
import os
import socket
from types import SimpleNamespace

from fuzzing import encoded, fuzzed, survey

from condor_hooks.agent.isolation.view import Mount, View
from condor_hooks.agent.jobs.chirp import ChirpServer
from condor_hooks.agent.jobs.queue_client import QueueClient
from condor_hooks.agent.jobs.sandbox import Sandbox
from condor_hooks.agent.jobs.stage_server import StageServer
from condor_hooks.agent.jobs.staging_area import StagingArea
from condor_hooks.agent.pipe import readable
from condor_hooks.common import codec, disk
from condor_hooks.common.files import remove_tree
from condor_hooks.protocol.chirp import MAX_ATTRIBUTES, MAX_EXPRESSION
from condor_hooks.protocol.messages import Progress, TransferResult

VERBS = ["set_job_attr", "set_job_attr_delayed", "get_job_attr_delayed"]
URL = "scp://storage/data/file"


def converse(server, data):
    """All that the server answers."""
    host, port, _ = server.config.decode().split()
    answer = b""
    with socket.create_connection((host, int(port)), 60) as client, contextlib.suppress(ConnectionError):
        client.sendall(data)
        client.shutdown(socket.SHUT_WR)
        while ready := readable([client, *server.sockets], 60):
            for served in (item for item in ready if item is not client):
                server.serve(served)
            if client in ready:
                answer += (more := client.recv(1 << 16))
                if not more:
                    return answer
        raise TimeoutError
    return answer


@fuzzed
def test_chirp_keeps_only_allowed_attributes_within_their_limits_and_only_after_the_cookie(cases):
    cases.words += [*VERBS, "cookie", "stage", "ChirpA", "Owner", "\\ ", "x" * MAX_EXPRESSION]
    for case in cases:
        server = ChirpServer(["Chirp*"], socket.socket.close)
        cookie = server.config.decode().split()[2]
        lines = [f"cookie {case.near(cookie)}"] if case.random() < 0.9 else []
        for number in range(case.choice([3, 10, 4 * MAX_ATTRIBUTES])):
            words = [case.choice(VERBS), f"Chirp{case.choice([0, number])}", '"a\\ b"']
            words = words[:2] if words[0].startswith("get") else words
            lines.append(" ".join(map(case.near, words) if number < 10 else words))
        data = encoded("\n".join([*lines, ""]))
        data = case.garble(data) if case.sometimes() else data
        answer, kept = converse(server, data), server.attributes
        cases.reach(len(kept))
        assert cookie.encode() in data.replace(b"\\", b"") or not (kept or answer.replace(b"-1\n", b""))
        assert len(kept) <= MAX_ATTRIBUTES and len(answer) <= data.count(b"\n") * (4 * MAX_EXPRESSION + 5)
        for name, chirp in kept.items():
            assert name.lower().startswith("chirp") and name.isascii() and name.isidentifier()
            assert len(chirp.expression) <= MAX_EXPRESSION
        assert codec.unseal(Progress, codec.seal(Progress(chirps=kept))).chirps == kept
        (listener,) = server.sockets
        listener.close()
    cases.expect(0, MAX_ATTRIBUTES)


@fuzzed
def test_a_stage_request_gets_one_line_and_touches_nothing_beyond_the_jobs_view(cases, tmp_path):
    sandbox, shared, account = Sandbox(str(tmp_path / "job")), tmp_path / "shared", tmp_path / "account"
    links = {
        "key": account / "key",
        "home": account,
        "up": "..",
        "loop": "loop",
        "software": "/software",
        "own": "file",
        "deep": "d/" * 800 + "../" * 800 + "deep",
    }
    names = [*links, "file", "folder", "pipe", "new", "new/new", "home/key", "home/new", "software/key", "software/new"]
    cases.words += ["in", "out", URL, sandbox.scratch, str(account), *(f"/{name}" for name in names), "/d" * 1500]
    for path in (account / "key", tmp_path / "software/key", shared / "input"):
        path.parent.mkdir()
        path.write_text(path.parent.name)
    sandbox.view = View({sandbox.scratch: Mount(sandbox.scratch, True), "/software": Mount(f"{tmp_path}/software")}, {})
    checksum = disk.fingerprint([disk.fingerprint([disk.digest("adler32", [b"shared"])])])
    context = SimpleNamespace(directory=str(shared), settings=SimpleNamespace(heartbeat_interval=0))
    (shared / "stage").mkdir()
    outside, sent = survey(tmp_path), set()

    def be_the_bridge():
        asked = codec.loads(Progress, codec.dumps(queue.describe(Progress()))).stages or {}
        sent.update(content for _, content in survey(shared / "stage").values())
        queue.take_results(dict.fromkeys(asked, TransferResult("", False, "input", 6, 0, False, "adler32", checksum)))

    queue = QueueClient(StagingArea(context, "a" * 24), "adler32", be_the_bridge)
    stages = StageServer(queue, sandbox)
    for case in cases:
        remove_tree(sandbox.home)
        os.makedirs(sandbox.path("folder"))
        os.mkdir(sandbox.incoming)
        os.mkfifo(sandbox.path("pipe"))
        (tmp_path / "job/scratch/file").write_text("job")
        for name, target in links.items():
            os.symlink(target, sandbox.path(name))
        direction, path = case.choice(["in", "out"]), sandbox.path(case.choice(names)) + case.near("")
        data = encoded("".join(case.near(word) + "\0" for word in (direction, path, URL)))
        data = case.garble(data) if case.sometimes(0.5) else data
        job, runner = socket.socketpair()
        with job, job.makefile("rb") as answers:
            job.settimeout(60)
            job.sendall(data)
            if data.count(b"\0") < 3:
                job.shutdown(socket.SHUT_WR)
            stages.serve(runner)
            answer = answers.readline()
            with contextlib.suppress(ConnectionResetError):
                assert not answers.read()
        assert answer.endswith(b"\n") and len(answer) < 11000
        cases.reach(direction if answer == b"\n" else "refused")
        assert sent <= {b"", b"job", b"software"} and survey(tmp_path, without=sandbox.home) == outside
        assert ({*os.listdir(sandbox.home)}, os.listdir(sandbox.incoming)) == ({"scratch", "incoming"}, [])
    cases.expect("in", "out", "refused")
