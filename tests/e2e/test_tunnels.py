"""Jobs on isolated nodes read from a real squid, through a real sshd that is killed and frozen."""

import re

import pytest
from tunnelled import READ, Reader, all_up, refuses, services, slots_say

from condor_hooks.testbed.boot import NODES
from condor_hooks.testbed.host import wait_for
from condor_hooks.testbed.pool import EXECUTE
from condor_hooks.testbed.services import ORIGIN_ROOT, TUNNELS, let_nodes_log_in, sshd_on

KNOB = "CONDOR_HOOKS_SITE_DEMO_"
READER = {"commands": "transfer_input_files = read.py", "files": {"read.py": READ}}
# A read waits twice this long for a tunnel, whose new port may first have to wait for the control link's LINK_TIMEOUT.
PATIENT = {"TUNNEL_TIMEOUT": "10s"}


@pytest.fixture
def via_login(site):
    let_nodes_log_in(site.login)
    return TUNNELS


@pytest.fixture
def via_node(site):
    with sshd_on([site.rig[name] for name in NODES], site.bridge):
        yield {**TUNNELS, "TUNNEL_VIA": "node"}


def replaced(pool, strike):
    """Strike, and wait until the bridge has logged in anew for both tunnels and they carry pulses."""

    def logins():
        return [pool.bridge_log().count(f"DEMO.{name}: connected") for name in ("primary", "backup")]

    before = logins()
    strike()
    wait_for("new tunnels", lambda: all(map(int.__gt__, logins(), before)))
    all_up(pool)


def test_a_job_reads_on_while_the_tunnels_to_its_nodes_own_sshd_are_killed(site, via_node, faults):
    site.configure(**via_node, **PATIENT)
    job = Reader(site)
    replaced(site, faults.kill_sshd)
    job.goes_on()
    job.finish()
    assert set(job.reads) == {"pong"}


@pytest.mark.parametrize("way", ["via_login", pytest.param("via_node", marks=pytest.mark.release)])
def test_a_job_reads_on_while_its_tunnels_are_killed_and_frozen(way, request, site, faults):
    site.configure(**request.getfixturevalue(way), **PATIENT)
    job = Reader(site)
    for _ in range(3):
        replaced(site, faults.kill_sshd)
        job.goes_on()

    frozen = site.login.pids("^sshd-session: hpcuser")
    try:
        replaced(site, lambda: site.login.kill("STOP", frozen))
        job.goes_on()
    finally:
        site.login.kill("KILL", frozen)
    replaced(
        site,
        lambda: site.bridge.kill(
            "STOP", site.bridge.pids(r"^ssh: \S+/DEMO\.(primary|backup)|-M -N -S \S+/DEMO\.(primary|backup)")
        ),
    )
    job.goes_on()
    node = site.rig["cn1"]
    if way == "via_login":
        own = node.pids("^ssh -N")
        node.kill("STOP", own)
        wait_for("the node to replace its own ssh", lambda: len({*node.pids("^ssh -N")} - {*own}) == 2)
        job.goes_on()
    faults.kill_daemon()
    job.goes_on()
    job.finish()
    assert set(job.reads) == {"pong"}

    site.configure()
    wait_for("the tunnels to close", lambda: not node.run("ss", "-Hltn", "src 127.0.0.1") and not node.pids("^ssh "))
    wait_for("their other ends to close", lambda: not site.login.run("ss", "-Hltn", "src 127.0.0.1"))


@pytest.mark.both_series(release=True)
def test_a_failing_service_stops_only_the_jobs_that_need_it(site, via_login):
    origin = site.rig["conditions"]
    site.configure(**via_login, FORWARDS="web=8080:conditions:80", TUNNEL_BUDGET="1MB", HEARTBEAT_INTERVAL="5s")
    all_up(site, "frontier,web")
    direct = 'python3 -c "import sys, urllib.request as u; print(len(u.urlopen(sys.argv[1]).read()))" '
    direct += "http://$CONDOR_HOOKS_FORWARD_WEB/"

    with site.login.path("/etc/ssh/sshd_config.d/closed.conf").open("w") as closed:
        closed.write("AllowTcpForwarding no\n")
    try:
        site.login.shell("kill -HUP $(cat /run/sshd.pid); pkill -KILL -f '^sshd-session: hpcuser'")
        for problem in slots_say(site, "CondorHooksServiceProblem", lambda text: "AllowTcpForwarding" in text):
            assert re.match("frontier: both tunnels are down: .*no port was forwarded", problem)
        waiting = site.submit("echo $FRONTIER_PROXY $CONDOR_HOOKS_FRONTIER_PROXIES; python3 read.py ping", **READER)
        site.submit("true", '+WantServices = ""').wait()
        assert refuses(site, waiting) and not waiting.count(EXECUTE)
        down = r"frontier +0/2 +both tunnels are down"
        wait_for("the status to say so", lambda: re.search(down, site.bridge.run("condor-hooks", "status")))
    finally:
        site.login.path("/etc/ssh/sshd_config.d/closed.conf").unlink()
        site.login.shell("kill -HUP $(cat /run/sshd.pid)")
    waiting.wait()
    primary, backup = "http://127.0.0.1:3128", "http://127.0.0.1:3129"
    assert waiting.read() == f"{primary} (proxyurl={primary})(backupproxyurl={backup})\npong\n"

    origin.run("mv", f"{ORIGIN_ROOT}/ping", f"{ORIGIN_ROOT}/away")
    try:
        origin.write(f"{ORIGIN_ROOT}/bulk", "x" * (2 << 20))
        slots_say(site, "CondorHooksServiceProblem", "frontier: the squid answers PROBE_URL with 404 Not Found".__eq__)
        other = site.submit(f"{direct}bulk", '+WantServices = "Web"')
        other.wait()
        assert other.read() == f"{2 << 20}\n"
    finally:
        origin.run("mv", f"{ORIGIN_ROOT}/away", f"{ORIGIN_ROOT}/ping")
    (alarm,) = wait_for("the alarm", lambda: services(site)["alarms"])
    assert "over 1 MB in an hour" in alarm and f"ALARM: DEMO: {alarm}" in site.bridge_log()
    wait_for("one slot's alarm", lambda: sorted(slot["CondorHooksAlarm"] for slot in site.slots()) == ["", alarm])


def test_a_tunnel_leads_only_to_its_targets_and_only_for_its_nodes(site, via_login):
    site.configure(**via_login)
    all_up(site)
    ask = (
        "import socket, sys; s = socket.create_connection(('127.0.0.1', int(sys.argv[1])));"
        "s.sendall(sys.argv[2].encode() + b'\\nGET http://conditions/ping HTTP/1.0\\r\\n\\r\\n');"
        "print(s.makefile().readline().strip())"
    )
    listeners = [
        line.split()[3] for line in site.login.run("ss", "-Hltn", "not sport = 22 and not sport = 6817").splitlines()
    ]
    assert [address.rpartition(":")[0] for address in listeners] == ["127.0.0.1"] * 2
    port = listeners[0].rpartition(":")[2]
    assert site.login.run("python3", "-c", ask, port, "guess frontier") == "the bridge does not know this node\n"


def test_a_nodes_ports_serve_the_account_and_no_other_user(site, via_login):
    site.configure(**via_login, FORWARDS="web=8080:conditions:80")
    all_up(site, "frontier,web")
    ask = """import socket
for address in ("127.0.0.1", "::ffff:127.0.0.1"):
    for port, url in ((3128, b"http://conditions/ping"), (3129, b"http://conditions/ping"), (8080, b"/ping")):
        try:
            connection = socket.create_connection((address, port))
            connection.sendall(b"GET %s HTTP/1.0\\r\\n\\r\\n" % url)
            print(connection.makefile().read().split()[-1])
        except (ConnectionResetError, BrokenPipeError):
            print("reset")
"""
    job = site.submit("python3 ask.py", "transfer_input_files = ask.py", files={"ask.py": ask})
    for user in ("daemon", "root"):
        assert site.rig["cn1"].run("python3", "-c", ask, user=user) == "reset\n" * 6
    job.wait()
    assert job.read() == "pong\n" * 6


def test_a_node_whose_login_is_refused_tries_once_and_says_so(site, via_login):
    def refusals():
        return site.login.path("/var/log/sshd.log").read_text().count("authenticating user hpcuser 10.77.2.")

    def checked(line):
        done = site.bridge.attempt("condor-hooks", "check")
        return re.search(line, done.stdout + done.stderr)

    before = refusals()
    site.configure(**via_login, TUNNEL_SSH_OPTIONS="-oPubkeyAuthentication=no")
    for problem in slots_say(site, "CondorHooksServiceProblem", lambda text: "Permission denied" in text):
        assert "check TUNNEL_SSH_OPTIONS" in problem
    site.submit("sleep 2", '+WantServices = ""').wait()
    assert refusals() - before == len(NODES)
    wait_for("check to fail", lambda: checked("FAIL +DEMO tunnels +the primary reaches 0 of 2 .*TUNNEL_SSH_OPTIONS"))
    site.configure(**via_login)
    all_up(site)
    wait_for("check to pass", lambda: checked("ok +DEMO tunnels +the primary reaches 2 of 2"))


def test_check_names_the_knob_of_each_wrong_host_port_repository_and_path(site):
    knobs = {
        "SQUIDS": "bridge:3128, bridge:3129, conditions:22",
        "PROBE_URL": "http://conditions/missing",
        "FORWARDS": "db=5432:nowhere:5432",
        "CVMFS_REPOSITORIES": "http://conditions/cvmfs/none.example.org",
        "CVMFS_CACHE": "/etc",
        "CVMFS_DIRTABS": "/etc/ssh",
        "MIRRORS": "shadow=/etc/shadow, secret=/etc/condor/tokens.d",
    }
    site.bridge.write("/etc/condor/config.d/99-experiment.conf", "".join(f"{KNOB}{k} = {knobs[k]}\n" for k in knobs))
    done = site.bridge.attempt("condor-hooks", "check")
    expected = [
        "PROBE_URL: bridge:3128: the squid answers PROBE_URL with 404",
        "SQUIDS: bridge:3129: Connection refused",
        "SQUIDS: conditions:22: Connection refused",
        "FORWARDS: nowhere:5432: Name or service not known",
        "CVMFS_REPOSITORIES: http://conditions/cvmfs/none.example.org/.cvmfspublished answers 404",
        "CVMFS_PRELOAD: the bridge has no program cvmfs_preload",
        "CVMFS_CACHE: /etc is not a folder in which",
        "CVMFS_DIRTABS: moduli is not the name of one of CVMFS_REPOSITORIES",
        "MIRRORS: cannot read /etc/shadow: Permission denied",
        "MIRRORS: cannot read /etc/condor/tokens.d: Permission denied",
    ]
    lines = [line.partition(KNOB)[2] for line in done.stderr.splitlines() if KNOB in line]
    assert done.returncode == 1
    assert [line[: len(start)] for line, start in zip(lines, expected)] == expected and len(lines) == len(expected)


def test_a_job_whose_own_probe_fails_runs_later_and_does_not_rest_its_node(site, via_login, request):
    """With so long a heartbeat, the slots still say that the squid works."""
    site.configure(**via_login, HEARTBEAT_INTERVAL="100s", HEARTBEAT_TIMEOUT="300s", MAX_NODE_FAILURES=1)
    request.addfinalizer(lambda: (site.configure(), site.renew_allocations()))
    site.renew_allocations()
    all_up(site)
    origin = site.rig["conditions"]
    origin.run("mv", f"{ORIGIN_ROOT}/ping", f"{ORIGIN_ROOT}/away")
    try:
        job = site.submit("python3 read.py ping", **READER)
        wait_for("a refused start", lambda: "retry The job needs frontier, and the squid answers" in site.bridge_log())
        slots_say(site, "CondorHooksServiceProblem", lambda text: "404" in text)
        assert [slot["CondorHooksReady"] for slot in site.slots()] == [True, True]
    finally:
        origin.run("mv", f"{ORIGIN_ROOT}/away", f"{ORIGIN_ROOT}/ping")
    job.wait(reruns=True)
    assert job.read() == "pong\n"
