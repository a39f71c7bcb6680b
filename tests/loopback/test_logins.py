"""How the daemon logs in, and what it refuses to log in with."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from processes import wait_for

from condor_hooks.ssh import LinkDown
from condor_hooks.ssh.link import Link
from condor_hooks.ssh.login import Access, Login


def refused(bridge, text, **knobs):
    """Reconfigure a working site so that its login fails."""
    bridge.start().configure(**knobs)
    bridge.wait_for_problem(text)


def test_a_login_host_with_another_key_is_refused(bridge):
    sshd = bridge.sshd
    wrong = bridge.folder / "wrong_hosts"
    wrong.write_text(f"[127.0.0.1]:{sshd.port} {sshd.key.with_suffix('.pub').read_text()}")
    options = f"-F /dev/null -i {sshd.key} -o StrictHostKeyChecking=no"
    refused(bridge, "Host key verification failed", SSH_KNOWN_HOSTS=wrong, SSH_OPTIONS=options, LINK_TIMEOUT="2s")


def test_a_refused_login_is_not_tried_again(bridge):
    sshd = bridge.sshd
    knobs = {"SSH_KEY": sshd.folder / "host_key", "SSH_KNOWN_HOSTS": sshd.known_hosts, "SSH_OPTIONS": "-F /dev/null"}
    refused(bridge, "Permission denied", **knobs, LINK_TIMEOUT="6s")
    assert sshd.log.read_text().count("Connection closed by authenticating user") == 1


def test_a_key_that_jobs_could_read_is_refused(bridge):
    bridge.sshd.key.chmod(0o644)
    bridge.write_knobs(SSH_KEY=bridge.sshd.key)
    assert f"expected a file that only {bridge.sshd.user} can read" in bridge.attempt("check").stderr


def test_thirty_commands_at_once_queue_on_one_link(sshd, short_tmp_path):
    link = Link("test", Login(Access("T", [sshd.host], sshd.options, 30), short_tmp_path))
    with contextlib.closing(link), ThreadPoolExecutor(30) as threads:
        commands = [*threads.map(link.run, [["sh", "-c", "sleep 0.2; echo $SSH_CLIENT"]] * 30)]
    ((status, client),) = {(done.returncode, done.stdout) for done in commands}
    assert (len(commands), status, sshd.logins()) == (30, 0, 1) and client.startswith("127.0.0.1 ")


def test_a_commands_own_exit_255_is_not_a_lost_link(sshd, short_tmp_path):
    link = Link("test", Login(Access("T", [sshd.host], sshd.options, 30), short_tmp_path))
    with contextlib.closing(link):
        done = link.run(["sh", "-c", "printf 'no server' >&2; exit 255"])
        assert (done.returncode, done.stderr) == (255, "no server")
        with ThreadPoolExecutor(1) as thread, pytest.raises(LinkDown, match="the link was lost"):
            started = short_tmp_path / "started"
            running = thread.submit(link.run, ["sh", "-c", f"echo no server >&2; touch {started}; sleep 5"])
            wait_for(started.exists, "the command to start")
            sshd.cut()
            running.result()
