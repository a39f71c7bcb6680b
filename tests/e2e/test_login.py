"""Logins against a real sshd that wants a key and then a one-time password, which pam_oath checks."""

import base64
import os
import pty
import secrets
import subprocess
import time

import pyotp
import pytest
from gated import ROOT, Gated
from levers import cycles
from stores import Storage
from tunnelled import Reader

from condor_hooks.testbed.boot import NODES
from condor_hooks.testbed.host import wait_for
from condor_hooks.testbed.pool import SPLIT
from condor_hooks.testbed.services import TUNNELS, let_nodes_log_in, sshd_on

PERIOD = 30  # seconds for which a code lasts: pam_oath knows no fewer
SHORT_PERIOD = 6  # for tests that wait for the next code
SECRET_FILE = "/etc/condor/hpc/totp"
MFA = {"LOGIN_HOSTS": "hpcuser@login:2222", "BATCH_POLL_INTERVAL": "1s"}
SSHD = (
    "/usr/sbin/sshd -p 2222 -E /var/log/sshd-mfa.log -o PidFile=/run/sshd2.pid -o PAMServiceName=mfa"
    " -o KbdInteractiveAuthentication=yes -o AuthenticationMethods=publickey,keyboard-interactive"
    " -o HostKey=/etc/ssh/ssh_host_ed25519_key"
)


class Server:
    def __init__(self, pool, period):
        key = secrets.token_bytes(20)
        self.pool, self.totp = pool, pyotp.TOTP(base64.b32encode(key).decode(), interval=period)
        account, window = f"HOTP/T{PERIOD}/6 hpcuser - {key.hex()}", 2
        if period != PERIOD:  # then it takes the codes as those of a counter, still each once and in their order
            account, window = f"HOTP/E/6 hpcuser - {key.hex()} {int(time.time() // period)}", 60
        pool.login.write("/etc/users.oath", account + "\n", 0o600)
        pam = f"auth required pam_oath.so usersfile=/etc/users.oath window={window}\n"
        pool.login.write("/etc/pam.d/mfa", pam + "account required pam_permit.so\nsession required pam_permit.so\n")
        pool.login.write("/var/log/sshd-mfa.log", "")
        pool.login.shell(f"{SSHD}; until [ -s /run/sshd2.pid ]; do sleep 0.1; done")  # It detaches before it listens.

    def give_the_bridge(self, totp):
        self.pool.bridge.write(SECRET_FILE, totp.provisioning_uri("hpcuser"), 0o600)
        self.pool.bridge.run("chown", "condor", SECRET_FILE)

    def count(self, text):
        return self.pool.login.path("/var/log/sshd-mfa.log").read_text().count(text)

    @property
    def logins(self):
        """How many succeeded, and how many failed."""
        return self.count("Accepted keyboard-interactive"), self.count("Authentication failure")


@pytest.fixture
def server(request, on_demand, empty):
    server = Server(empty, getattr(request, "param", PERIOD))
    yield server
    empty.bridge.attempt("condor-hooks", "logout", "DEMO")
    empty.configure()
    empty.login.shell("kill $(cat /run/sshd2.pid)")


def wait_for_need(pool):
    return wait_for("the need of a login", lambda: "needs a login" in (found := pool.status()["problem"]) and found)


def big_job(pool):
    """Its output takes the bulk link."""
    return Gated(pool, first=None, then="head -c 5M /dev/zero >big")


@pytest.mark.parametrize("server", [SHORT_PERIOD, pytest.param(PERIOD, marks=pytest.mark.release)], indirect=True)
def test_a_totp_secret_logs_in_again_and_never_repeats_a_code(server, empty, faults):
    server.give_the_bridge(server.totp)
    empty.configure(**MFA, TOTP_SECRET=SECRET_FILE)
    job = big_job(empty)
    job.running()
    faults.kill_sshd()
    wait_for("another login", lambda: server.logins[0] == 2)
    job.finish()
    assert server.logins == (3, 0)


@pytest.mark.parametrize("server", [SHORT_PERIOD], indirect=True)
def test_each_further_link_that_few_sessions_need_waits_for_a_code_of_its_own(server, empty):
    empty.login.shell(
        f"kill $(cat /run/sshd2.pid); while [ -e /run/sshd2.pid ]; do sleep 0.1; done; {SSHD} -o MaxSessions=2"
    )
    server.give_the_bridge(server.totp)
    empty.configure(**MFA, TOTP_SECRET=SECRET_FILE)
    for job in [big_job(empty) for _ in range(3)]:
        job.finish()
    accepted, failed = server.logins
    assert (3 <= accepted <= 6, failed) == (True, 0)


def test_a_site_command_answers_the_prompt(server, empty):
    server.give_the_bridge(server.totp)
    script = f'#!/bin/sh\necho "$@" >/tmp/asked\nexec python3 -m condor_hooks.ssh.totp {SECRET_FILE} /tmp/used\n'
    empty.bridge.write("/usr/local/bin/answer", script, 0o755)
    empty.configure(**MFA, LOGIN_COMMAND="/usr/local/bin/answer 'a b'")
    empty.submit("true").wait()
    asked = empty.bridge.path("/tmp/asked").read_text()
    assert asked.startswith("a b ") and "One-time password" in asked


@pytest.mark.parametrize("server", [SHORT_PERIOD], indirect=True)
def test_a_wrong_code_is_tried_once_whatever_happens_until_something_changes(server, empty, faults):
    server.give_the_bridge(pyotp.TOTP(pyotp.random_base32(), interval=2))
    knobs = {**MFA, "LOGIN_HOSTS": "hpcuser@login:2222, hpcuser@login.testbed.test:2222", "TOTP_SECRET": SECRET_FILE}
    empty.configure(**knobs)
    job = empty.submit("true")
    assert "Permission denied" in wait_for_need(empty)
    empty.configure(**knobs)
    faults.kill_daemon()
    cycles(empty, 5)
    assert server.logins == (0, 1)

    empty.configure(**MFA, TOTP_SECRET=SECRET_FILE)
    wait_for("a try with the new hosts", lambda: server.logins == (0, 2))
    wait_for_need(empty)
    empty.bridge.run("condor-hooks", "resume", "DEMO")
    wait_for("the operator's try", lambda: server.logins == (0, 3))
    wait_for_need(empty)
    server.give_the_bridge(server.totp)
    job.wait()
    assert server.logins == (1, 3)


def test_a_person_types_one_code_and_everything_shares_that_link(server, empty, faults):
    empty.configure(**MFA, ATTENDED_LOGIN="true")
    jobs = [big_job(empty) for _ in range(8)]
    assert "run `condor-hooks login DEMO`" in wait_for_need(empty)
    cycles(empty, 2)
    assert server.count("hpcuser") == 0

    wrong = empty.bridge.attempt("condor-hooks", "login", "DEMO", stdin="000000\n")
    assert (wrong.returncode, "Permission denied" in wrong.stderr) == (1, True)
    terminal, its_end = pty.openpty()
    argv = empty.bridge.argv(["setsid", "--ctty", "--wait", "condor-hooks", "login", "DEMO"])
    with subprocess.Popen(argv, stdin=its_end, stdout=subprocess.PIPE, text=True) as login:
        shown = b""
        while b"One-time password" not in shown:
            shown += os.read(terminal, 1024)
        os.write(terminal, f"{server.totp.now()}\n".encode())
        assert login.stdout.read() == "Logged in to DEMO\n"
    os.close(terminal), os.close(its_end)  # the person goes home

    for job in jobs:
        job.running()
    faults.kill_daemon()
    for job in jobs:
        job.open()
    for job in jobs:
        job.finish()
    storage = Storage(empty, "alice", SPLIT)
    storage.send("head -c 20M /dev/zero >x", "$(Process)", jobs=4).wait(times=4)
    assert len(storage.files()) == 4
    assert server.logins == (1, 1) and empty.status()["shared_link"]

    faults.kill_sshd()
    wait_for_need(empty)
    code = server.totp.at(time.time() + PERIOD)
    assert empty.bridge.run("condor-hooks", "login", "DEMO", stdin=f"{code}\n") == "Logged in to DEMO\n"
    empty.submit("true").wait()


@pytest.mark.parametrize("via", ["login", "node"])
def test_tunnels_and_mirrors_need_no_login_but_the_persons(server, empty, faults, via):
    let_nodes_log_in(empty.login)
    empty.bridge.write("/srv/payload", "mirrored\n")
    services = {**TUNNELS, "TUNNEL_VIA": via, "MIRRORS": f"{via}=/srv/payload", "MIRROR_INTERVAL": "1s"}
    empty.configure(**MFA, **services, ATTENDED_LOGIN="true")
    with sshd_on([empty.rig[name] for name in NODES], empty.bridge):
        empty.bridge.run("condor-hooks", "login", "DEMO", stdin=f"{server.totp.now()}\n")
        job = Reader(empty, first=None, then=f"cp $CONDOR_HOOKS_MIRROR_{via.upper()} seen")
        faults.kill_daemon()
        job.goes_on()
        empty.bridge.run("condor-hooks", "logout", "DEMO")
        empty.bridge.run("condor-hooks", "login", "DEMO", stdin=f"{server.totp.at(time.time() + PERIOD)}\n")
        job.goes_on()
        job.finish()
    assert (job.reads[-1], job.job.read("seen"), server.logins) == ("pong", "mirrored\n", (2, 0))
    empty.configure()
    empty.login.run("rm", "-r", f"{ROOT}/software")
