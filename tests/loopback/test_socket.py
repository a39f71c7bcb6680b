"""The daemon's socket, which any user of the bridge can call. tests/e2e tries it with real uids too."""

import contextlib
import json

import pytest
from processes import wait_for

VERBS = ("begin", "poll", "deliver", "get", "put", "announce", "stop", "end")
ATTEMPT = "a" * 24


def call(bridge, uid, line):
    with bridge.connect(uid) as connection:
        with contextlib.suppress(ConnectionError):  # a stranger is answered before it has spoken
            connection.sendall(line + b"\n")
        return json.loads(connection.makefile().readline())


def ask(bridge, uid, verb, attempt=ATTEMPT, **fields):
    return call(bridge, uid, json.dumps({"verb": verb, "attempt": attempt, **fields}).encode())


@pytest.fixture
def uid(bridge):
    """One of a node's, which no job has."""
    return bridge.start().slots()[0]["first_uid"] + 3


def test_no_one_acts_on_the_attempt_of_another_uid(bridge):
    alices, bobs = bridge.start().gated(), bridge.gated(Owner="bob")
    alices.running(), bobs.running()
    attempt = alices.attempt()[2]
    assert "progress" in ask(bridge, alices.starter.uid, "poll", attempt)
    for uid in (bobs.starter.uid, 65534):
        for verb in VERBS:
            reply = ask(bridge, uid, verb, attempt, blob={"size": 1, "crc32": 1})
            assert "progress" not in reply and (reply["lost"] or verb == "end"), verb
    assert "has no node for this user" in ask(bridge, 65534, "begin")["lost"]
    alices.finish()
    bobs.finish()


def test_a_malformed_call_is_answered_with_a_reason_and_disturbs_no_job(bridge, uid):
    job = bridge.gated()
    job.running()
    lines = {
        b"": "not JSON",
        b"\xff{": "not JSON",
        b"[" * 100000: "not JSON",
        b"[]": "wrong type",
        b'{"verb": "poll"}': "lacks a field",
    }
    for line, reason in lines.items():
        assert reason in call(bridge, uid, line)["lost"]
    assert "out of range" in ask(bridge, uid, "put", size=-1)["lost"]
    assert "no such attempt" in ask(bridge, uid, "begin", "../" * 8)["lost"]
    assert "no such attempt" in ask(bridge, uid, "poll")["lost"]
    assert "does not know this call" in ask(bridge, uid, "dance")["lost"]
    assert "has no output" in ask(bridge, job.starter.uid, "get", job.attempt()[2])["lost"]
    job.finish()


def test_callers_that_say_nothing_keep_no_job_waiting(bridge, uid):
    silent = [bridge.connect(uid) for _ in range(50)]
    bridge.submit("true").wait()
    for connection in silent:
        connection.close()


def test_an_upload_that_is_given_up_halfway_leaves_no_file(bridge):
    job = bridge.start().gated()
    job.running()
    request = {"verb": "put", "attempt": job.attempt()[2], "serial": 1, "size": 64 << 20}
    path = job.archive("credentials.1")
    with bridge.connect(job.starter.uid) as connection:
        connection.sendall(json.dumps(request).encode() + b"\n" + bytes(32 << 20))
        wait_for(path.exists, "the first part")
    wait_for(lambda: not path.exists(), "the part to be removed")
    job.finish()


def test_a_call_that_is_repeated_begins_one_attempt_and_one_without_a_hook_is_given_up(bridge, uid):
    (node,) = wait_for(lambda: [*bridge.pool.nodes.values()], "the slot's folder")
    with (node.folder / "hooks" / str(uid) / "bell").open("r+b", buffering=0):  # as a hook keeps it open
        first, second = (ask(bridge, uid, "begin", text="ap#1.0#0") for _ in range(2))
    assert first == second and "terms" in first
    assert bridge.log().count(f"as attempt {ATTEMPT}") == 1
    wait_for(lambda: ask(bridge, uid, "poll")["lost"], "the attempt to be given up")
    assert "given up" in bridge.log()
