"""The agent's bundle on its own. The test plays the bridge, by writing and reading the rendezvous directory."""

import base64
import contextlib
import io
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import zlib

import processes
import pytest
from processes import wait_for

import condor_hooks
from condor_hooks.common import codec
from condor_hooks.common.files import write_atomically
from condor_hooks.protocol import archive, capabilities, layout
from condor_hooks.protocol.archive import Archive, Member
from condor_hooks.protocol.messages import SCRATCH, AgentSettings, Changes, Job, Order, Orders, Policy, Report
from condor_hooks.workloads import bundle

NODE = layout.NodeId("0123abcd", "cn1")
CHIRP = "condor_chirp set_job_attr ChirpA 1"
POLICY = Policy("", "", [], "", True, 1 << 20, 100, 1000, ["Chirp*"])
JOB = Job(f"{SCRATCH}/job.sh", [], {}, "", "out", "err", False, None, False, [], "SIGTERM", 0, 500, 1024, "", POLICY)


def fields(record):
    return json.loads(codec.dumps(record))


def sealed(value, version=1):
    body = json.dumps(value).encode()
    return b"condor-hooks %d %d %08x\n" % (version, len(body), zlib.crc32(body)) + body


class Node:
    def __init__(self, folder):
        self.folder, self.allocation, self.scratch = folder, folder / NODE.allocation, folder / "scratch"
        self.gates = folder / "gates"  # Tests steer their jobs through files there.
        for path in (self.allocation, self.scratch, self.gates, folder / layout.REPORTS):
            path.mkdir()
        (self.allocation / layout.AGENT).write_bytes(bundle.AGENT)
        self.attempts, self.serial, self.report = {}, 0, None

    def start(self, **settings):
        usual = fields(AgentSettings(0.2, 600, str(self.scratch), "", 3600))
        (self.allocation / layout.SETTINGS).write_bytes(sealed({**usual, **settings}))
        argv = [sys.executable, "-IS", self.allocation / layout.AGENT, self.allocation, NODE.host]
        with (self.allocation / layout.LOG).open("w") as log:
            self.agent = subprocess.Popen(argv, env={**os.environ, processes.MARK: str(self.folder)}, stderr=log)
        self.wait_for(lambda report: True)
        return self

    def log(self):
        return (self.allocation / layout.LOG).read_text()

    def write_orders(self, data):
        self.serial += 1
        write_atomically(f"{self.folder / NODE.orders}/{self.serial}", [data])

    def order(self, **more):
        self.write_orders(sealed({**fields(Orders({})), "attempts": self.attempts, **more}))

    def add(self, script, **manifest):
        """Write a job's input, and add it to the next orders. Returns the attempt's id."""
        files = {".job.ad": b"", ".machine.ad": b"", "job.sh": f"#!/bin/bash\n{script}\n".encode()}
        members = [Member(name, 0o755, len(data), data) for name, data in files.items()]
        job = JOB._replace(policy=POLICY._replace(binds=[str(self.gates)]))
        sandbox, attempt = Archive(sealed({**fields(job), **manifest}), members), secrets.token_hex(12)
        write_atomically(str(self.folder / NODE.input(attempt)), sandbox.chunks())
        self.attempts[attempt] = fields(Order(sandbox.blob))
        return attempt

    def submit(self, script, **manifest):
        attempt = self.add(script, **manifest)
        self.order()
        return attempt

    def wait_for(self, condition):
        """Read and remove reports, as the bridge does, until the newest meets the condition. Returns that one."""

        def met():
            names = filter(None, map(layout.parse_report_name, os.listdir(self.folder / layout.REPORTS)))
            for _, serial in sorted(names):
                with contextlib.suppress(FileNotFoundError):
                    self.report = codec.read(Report, self.folder / NODE.report(serial))
                    (self.folder / NODE.report(serial)).unlink()
            return self.report and condition(self.report) and self.report

        return wait_for(met, "a report")

    def progress(self, attempt, field):
        report = self.wait_for(lambda report: getattr(report.attempts.get(attempt), field, None))
        return getattr(report.attempts[attempt], field)

    def printed(self, attempt):
        """The first output of a running job."""
        path = f"*/{attempt}/scratch/out"
        return wait_for(lambda: "".join(file.read_text() for file in self.scratch.glob(path)), "the job's output")

    def sleeper(self, script="exec sleep {}"):
        """Start a job. Returns its attempt and the pid of its sleep, which the job itself knows under another."""
        seconds = 10**9 + secrets.randbelow(10**9)
        attempt = self.submit(script.format(seconds))
        (pid,) = wait_for(lambda: processes.matching(processes.parents(), f"^sleep {seconds}"), "the job")
        return attempt, pid

    def output(self, attempt):
        """The files that the job has returned, and the names that it has removed."""
        blob, folder = self.progress(attempt, "outcome").output, self.folder / attempt
        folder.mkdir()
        stream = io.BytesIO((self.folder / NODE.output(attempt)).read_bytes())
        removed = codec.unseal(Changes, archive.extract(stream.read, blob, str(folder), 100)).removed
        return {path.name: path.read_text() for path in folder.iterdir()}, removed


@pytest.fixture
def node(tmp_path):
    node = Node(tmp_path)
    yield node
    processes.kill_marked(tmp_path)
    node.agent.wait()
    assert "Traceback" not in node.log()


def test_each_report_has_the_agents_version_and_capabilities(node):
    report = node.start().report
    assert report.agent.version == condor_hooks.__version__
    assert {*report.agent.capabilities} == {
        capabilities.CACHE,
        capabilities.CONFINEMENT,
        capabilities.CREDENTIALS,
        capabilities.GRID_STORAGE,
        capabilities.LIFE_CYCLE,
        capabilities.SELF_TEST,
        capabilities.SERVICES,
        capabilities.STREAMS,
        capabilities.SUSPENSION,
        capabilities.TUNNEL_PASSWORDS,
        capabilities.URL_TRANSFERS,
    }
    assert (report.problem, report.orders_problem) == ("", None)


def test_unknown_fields_at_any_depth_are_reported_and_the_rest_of_the_orders_is_obeyed(node):
    attempt = node.start().add("echo ran")
    node.attempts[attempt]["priority"] = 3
    node.attempts[attempt]["input"]["sha256"] = "00"
    node.order(streams={"a": [1]})
    assert node.output(attempt)[0]["out"] == "ran\n"
    names = "Orders.attempts.input.sha256, Orders.attempts.priority, Orders.streams"
    assert node.report.orders_problem == f"the agent ignores fields that it does not know: {names}"
    assert node.report.problem == "" and node.log().count(names) == 1
    node.order(attempts={})
    assert node.wait_for(lambda report: report.orders_seen == node.serial).orders_problem is None


def test_an_unknown_setting_is_reported_and_jobs_run(node):
    attempt = node.start(colour="blue").submit("exit 4")
    assert node.progress(attempt, "outcome")[:2] == ("exited", 4)
    assert node.report.orders_problem.endswith(": AgentSettings.colour")


@pytest.mark.parametrize(
    ("manifest", "field"),
    [({"isolation": "strict"}, "Job.isolation"), ({"policy": {**fields(POLICY), "cgroup": True}}, "Job.policy.cgroup")],
)
def test_a_job_whose_manifest_has_an_unknown_field_is_given_back_without_running(node, manifest, field):
    outcome = node.progress(node.start().submit(f"touch {node.gates}/ran", **manifest), "outcome")
    assert (outcome.kind, outcome.reason.endswith(f"it does not know {field}")) == ("retry", True)
    assert not (node.gates / "ran").exists()


def test_a_job_runs_without_a_hint_that_the_agent_does_not_know(node):
    assert node.output(node.start().submit("echo ran", hint_nice=5))[0]["out"] == "ran\n"
    assert "Job.hint_nice" in node.log()


@pytest.mark.parametrize(
    ("orders", "reason"),
    [
        (sealed({"attempts": []}), "Orders.attempts has the wrong type"),
        (sealed({}), "Orders lacks a field"),
        (sealed({"attempts": {}}, version=2), "it has format version 2, not 1"),
        (sealed({"attempts": {}})[:-1], "it is truncated or fails its checksum"),
    ],
    ids=["type", "missing", "version", "damaged"],
)
def test_unreadable_orders_close_the_node_until_the_next_and_cost_no_running_job(node, orders, reason):
    attempt = node.start().submit(f"echo up; until [ -e {node.gates}/gate ]; do sleep 0.05; done")
    node.printed(attempt)
    node.write_orders(orders)
    report = node.wait_for(lambda report: report.problem)
    assert report.problem == report.orders_problem == f"the agent cannot read its orders: {reason}"
    assert report.orders_seen == node.serial - 1 and node.log().count(reason) == 1
    node.order()
    report = node.wait_for(lambda report: report.orders_seen == node.serial)
    assert (report.problem, report.orders_problem) == ("", None)
    (node.gates / "gate").touch()
    assert node.progress(attempt, "outcome")[:2] == ("exited", 0)


def test_a_node_that_cannot_read_its_orders_leaves_after_its_lease_and_says_why(node):
    (node.folder / NODE.orders).mkdir()
    node.write_orders(sealed([]))
    node.start(lease=2)
    assert node.wait_for(lambda report: report.leaving).problem.startswith("the agent cannot read its orders")
    assert node.agent.wait(60) == 0


def test_new_and_changed_files_return_and_removed_ones_are_named(node):
    attempt = node.start().submit("echo new >made; mkdir folder; rm job.sh; echo e >&2")
    assert node.output(attempt) == ({"made": "new\n", "out": "", "err": "e\n"}, ["job.sh"])


def test_an_input_that_shows_late_is_waited_for(node):
    attempt = node.start(heartbeat_interval=20).add("echo ran")
    path = node.folder / NODE.input(attempt)
    whole = path.read_bytes()
    path.write_bytes(whole[:600])
    node.order()
    wait_for(lambda: list(node.scratch.glob(f"*/{attempt}")), "the first try to unpack it")
    write_atomically(str(path), [whole])
    assert node.output(attempt)[0]["out"] == "ran\n"


def test_an_input_that_never_shows_sends_the_job_back(node):
    attempt = node.start().add("true")
    (node.folder / NODE.input(attempt)).unlink()
    node.order()
    outcome = node.progress(attempt, "outcome")
    assert (outcome.kind, outcome.reason.startswith("The job's input did not arrive whole")) == ("retry", True)


@pytest.mark.parametrize(
    ("script", "manifest", "kind", "reason"),
    [
        ("true", {"executable": "/no/such"}, "hold", "Failed to execute '/no/such': (errno=2"),
        ("touch f{1..101}", {}, "hold", "more than the site's limit of 100 files"),
        ("head -c 3M /dev/zero >big", {}, "hold", "exceeds the 2 MiB that request_disk allows"),
        ("true", {"policy": {**fields(POLICY), "prologue": "echo no >&2; false"}}, "retry", "prologue failed: no"),
    ],
)
def test_the_jobs_own_problem_holds_it_and_the_nodes_sends_it_back(node, script, manifest, kind, reason):
    outcome = node.progress(node.start().submit(script, **manifest), "outcome")
    assert outcome.kind == kind and reason in outcome.reason


def test_a_job_that_is_stopped_gets_its_own_signal(node):
    script = "trap 'echo got it; exit' USR1; echo up; while :; do sleep 0.05; done"
    attempt = node.start().submit(script, kill_signal="SIGUSR1", output_on_stop=True)
    node.printed(attempt)
    node.attempts[attempt]["stop"] = True
    node.order()
    assert (node.output(attempt)[0]["out"], node.progress(attempt, "outcome").kind) == ("up\ngot it\n", "stopped")


def test_a_report_has_the_end_of_what_a_running_job_has_printed(node):
    attempt = node.start().submit(
        "while echo abcdefg; do sleep 0.1; done", policy=fields(POLICY._replace(tail_bytes=4))
    )
    tail = node.progress(attempt, "stdout")
    assert (base64.b64decode(tail.data), tail.size % 8) == (b"efg\n", 0)


def test_only_the_attributes_that_the_site_allows_can_be_chirped(node):
    attempt = node.start().submit("condor_chirp set_job_attr ChirpA '1 + 1' && ! condor_chirp set_job_attr Owner 1")
    assert node.progress(attempt, "outcome")[:2] == ("exited", 0)
    assert node.progress(attempt, "chirps") == {"ChirpA": ("1 + 1", False)}


def test_the_scratch_space_may_lie_in_the_nodes_shared_memory(node):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as scratch:
        open(f"{scratch}/others", "w").close()
        attempt = node.start(scratch=scratch).submit(f"touch made /dev/shm/own; ls {scratch}")
        files, _ = node.output(attempt)
        assert "made" in files and "others" not in files["out"] and files["err"] == ""
        node.order(leave=True)
        node.agent.wait(60)


def test_silent_connections_of_others_do_not_keep_a_job_from_its_chirp_server(node):
    attempt = node.start().submit(f"cat .chirp.config; until [ -e {node.gates}/gate ]; do sleep 0.05; done; {CHIRP}")
    host, port, _ = node.printed(attempt).split()
    with contextlib.ExitStack() as strangers:
        for _ in range(300):
            strangers.enter_context(socket.create_connection((host, int(port))))
        (node.gates / "gate").touch()
        assert node.progress(attempt, "outcome")[:2] == ("exited", 0)


def test_an_attempt_that_leaves_the_orders_is_killed_with_all_that_it_has_detached(node):
    attempt, detached = node.start().sleeper("(setsid sleep {} &); sleep 600")
    node.order(attempts={})
    wait_for(lambda: not processes.is_alive(detached) and not list(node.scratch.glob(f"*/{attempt}")), "the cleaning")


def test_a_killed_runner_costs_only_its_own_job(node):
    (_, other_job), (victim, job) = node.start().sleeper(), node.sleeper()
    os.kill(processes.parents()[job], signal.SIGKILL)
    assert node.progress(victim, "outcome").kind == "retry"
    wait_for(lambda: not processes.is_alive(job), "the job's end")
    assert processes.is_alive(other_job)


@pytest.mark.parametrize("reason", ["the bridge said so", "the allocation is ending"])
def test_an_agent_that_leaves_says_why_and_leaves_nothing_behind(node, reason):
    _, job = node.start().sleeper()
    if "bridge" in reason:
        node.order(leave=True)
    else:
        node.agent.terminate()
    assert node.wait_for(lambda report: report.leaving).problem == reason
    assert (node.agent.wait(60), processes.is_alive(job), os.listdir(node.scratch)) == (0, False, [])
