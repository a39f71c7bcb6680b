"""Tunnels and mirrors, from the bridge's daemon to jobs. A small HTTP server stands in for the squid."""

import contextlib
import http.server
import re
import signal
import socket
import subprocess
import threading

import processes
import pytest
from processes import wait_for

READ = "exec 3<>/dev/tcp/127.0.0.1/${FRONTIER_PROXY##*:}; printf 'GET %s HTTP/1.0\\r\\n\\r\\n' $URL >&3; tail -n 1 <&3"
PROBE_URL = "http://conditions.test/ping"


class _Answer(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(self.server.status if self.path == PROBE_URL else 400)
        self.end_headers()
        self.wfile.write(b"pong\n")

    def log_message(self, *_):
        pass


@pytest.fixture
def squid():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Answer) as server:
        server.status = 200
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def frontier_port():
    """Two ports in a row. While these sockets are bound and do not listen, only the node can get them."""
    while True:
        with socket.socket() as primary, socket.socket() as backup:
            primary.bind(("127.0.0.1", 0))
            port = primary.getsockname()[1]
            try:
                backup.bind(("127.0.0.1", port + 1))
            except OSError:
                continue
            for holder in (primary, backup):
                holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            yield port
            return


def to_login_host(sshd):
    return " ".join([*sshd.options, "-oHostName=127.0.0.1", f"-oPort={sshd.port}"])


def slot_says(bridge, name, is_good):
    """Wait until this attribute of the only slot is a text that satisfies `is_good`, and return it."""

    def good_values():
        values = [(slot["attributes"] or {}).get(name) for slot in bridge.slots()]
        return [value.strip('"') for value in values if value is not None and is_good(value.strip('"'))]

    return wait_for(good_values, f"a good {name}")[0]


def test_a_job_whose_own_probe_fails_runs_later_and_does_not_rest_its_node(bridge, sshd, squid, frontier_port):
    """With so long a heartbeat, the slot still says that the squid works."""
    bridge.start(
        SQUIDS=f"127.0.0.1:{squid.server_port}",
        PROBE_URL=PROBE_URL,
        FRONTIER_PORT=frontier_port,
        TUNNEL_SSH_OPTIONS=to_login_host(sshd),
        HEARTBEAT_INTERVAL="100s",
        HEARTBEAT_TIMEOUT="300s",
        MAX_NODE_FAILURES=1,
    )
    slot_says(bridge, "CondorHooksTunnels", "primary,backup".__eq__)
    slot_says(bridge, "CondorHooksServices", "frontier".__eq__)
    squid.status = 404
    job = bridge.submit(f"URL={PROBE_URL}; {READ}")
    bridge.wait_for_log("retry The job needs frontier, and the squid answers")
    slot_says(bridge, "CondorHooksServiceProblem", lambda text: "404" in text)
    assert bridge.problems() == {"cn1": ""}
    squid.status = 200
    assert job.wait(reruns=True).read() == "pong\n"


@pytest.fixture
def server(bridge, sshd, frontier_port):
    """A listener to which the node's port `frontier_port` leads."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(60)
        forward = f"db={frontier_port}:127.0.0.1:{listener.getsockname()[1]}"
        bridge.start(FORWARDS=forward, TUNNEL_SSH_OPTIONS=to_login_host(sshd))
        slot_says(bridge, "CondorHooksTunnels", "primary,backup".__eq__)
        slot_says(bridge, "CondorHooksServices", "db".__eq__)
        yield listener


def test_both_sides_can_tell_a_broken_tunnel_from_the_end_of_the_data(sshd, server, frontier_port):
    data = bytes(range(256)) * 1000
    with socket.create_connection(("127.0.0.1", frontier_port), 60) as job, server.accept()[0] as served:
        for sender, receiver in ((job, served), (served, job)):
            sending = threading.Thread(target=lambda end=sender: (end.sendall(data), end.shutdown(socket.SHUT_WR)))
            sending.start()
            assert receiver.makefile("rb").read() == data
            sending.join()
    with socket.create_connection(("127.0.0.1", frontier_port), 60) as job, server.accept()[0] as served:
        served.sendall(b"half")
        assert job.recv(4) == b"half"
        sshd.drop()
        for end in (job, served):
            with pytest.raises(ConnectionResetError):
                end.recv(1)


def test_whoever_listens_on_the_old_port_of_a_tunnel_can_pose_neither_as_the_bridge_nor_as_the_node(bridge, server):
    def ports():
        lines = [processes.read(pid, "cmdline").decode() for pid in bridge.remote_pids("^ssh -N -L")]
        return dict(re.findall(r"\./(\w+):127.0.0.1:(\d+)", "".join(lines)))

    def listen(port):
        with contextlib.suppress(OSError):
            return socket.create_server(("127.0.0.1", int(port)))

    old = ports()
    with bridge.frozen_daemon():
        family = processes.with_descendants([bridge.daemon.pid])
        processes.send(processes.matching(family, r"DEMO\.primary"), signal.SIGKILL)
        with wait_for(lambda: listen(old["primary"]), "the port to close") as stranger:
            stranger.settimeout(60)
            with stranger.accept()[0] as node:
                heard = node.makefile("rb").readline()
                node.sendall(b"ok\n.")
                assert heard.endswith(b" -\n") and hangs_up(node)
    wait_for(lambda: ports().get("primary") not in (None, old["primary"]), "a new port")
    for port in ports().values():
        with socket.create_connection(("127.0.0.1", int(port)), 60) as connection:
            connection.sendall(heard)
            assert connection.makefile("rb").readline() == b"the bridge does not know this node\n"


def hangs_up(connection):
    with contextlib.suppress(ConnectionResetError):
        return not connection.recv(1)
    return True


def test_a_running_job_keeps_its_version_of_a_mirror_while_the_next_is_switched_in(bridge, tmp_path):
    def shell(script):
        subprocess.run(["bash", "-euc", script], cwd=tmp_path, check=True)

    def problem():
        return bridge.status()["services"]["services"]["db"]["problem"]

    shell("mkdir -p db/sub; echo '<site/>' >site.xml")
    shell("cd db; echo 1 >a; echo 1 >'sub/ b$*'; echo same >big; ln -s a link")
    bridge.start(MIRRORS=f"db = {tmp_path}/db, Site={tmp_path}/site.xml", MIRROR_INTERVAL="1s")
    slot_says(bridge, "CondorHooksServices", lambda names: {*names.split(",")} == {"db", "site"})
    read = "cd $CONDOR_HOOKS_MIRROR_DB; cat a link sub/* $CONDOR_HOOKS_MIRROR_SITE; stat -c %i.%A big"
    running = bridge.gated(then=f"({read}) >seen")
    running.running()
    old = slot_says(bridge, "MIRROR_db_VERSION", bool)

    shell("cd db; touch -r a ../time; echo 2 | tee a sub/* >/dev/null; touch -r ../time a")
    slot_says(bridge, "MIRROR_db_VERSION", old.__ne__)
    later = bridge.submit(read).wait()
    running.finish()
    before, after = running.read("seen").split(), later.read().split()
    assert (before[:4], after[:4]) == (["1", "1", "1", "<site/>"], ["2", "2", "2", "<site/>"])
    assert before[4] == after[4] and after[4].endswith(".-r--r--r--")
    mirrors = bridge.rendezvous / "software/files"
    assert [(mirrors / name).read_text() for name in ("db/a", "site")] == ["2\n", "<site/>\n"]

    shell("mv db away")
    wait_for(lambda: problem().endswith("No such file or directory; check MIRRORS"), "the missing source to show")
    assert bridge.submit(read).wait().read() == later.read()


def test_a_check_on_a_node_has_tunnels_of_its_own_beside_a_daemon_that_leaves_it_alone(
    bridge, sshd, squid, frontier_port
):
    job, tree = bridge.start().gated(), bridge.folder / "jobs" / "tree"
    job.running()
    tree.mkdir()
    (tree / "setup").write_text("true\n")
    tunnels = {"SQUIDS": f"127.0.0.1:{squid.server_port}", "FRONTIER_PORT": frontier_port, "PROBE_URL": PROBE_URL}
    lines = bridge.check(
        "--node", **tunnels, TUNNEL_SSH_OPTIONS=to_login_host(sshd), CVMFS_TREE=tree, PROLOGUE=". /cvmfs/setup"
    )
    assert {
        "ok services cn2: cvmfs works",
        "ok services cn2: frontier works",
        "ok prologue cn2: the PROLOGUE works",
    } < {*lines}, "\n".join(lines)
    assert "no record of it" not in bridge.log() and not [*bridge.state.glob("links/check*")]
    bridge.wait_for_log("of a check is charged")
    job.finish()


def test_tunnels_that_are_still_being_opened_fail_no_check(bridge, sshd, server):
    with bridge.frozen_node():
        bridge.configure(TUNNEL_TIMEOUT="60s")  # A tunnel counts as being opened for a little longer than this.
        wait_for(lambda: not bridge.status()["services"]["tunnels"]["primary"]["nodes_up"], "the new daemon's figures")
        assert "warn tunnels the primary is still being opened: check again in a minute" in bridge.check()
