"""The levers of the tests' own SSH server, on which other tests rely."""

import subprocess

import pytest


def ssh(sshd, command, *options):
    argv = ["ssh", *sshd.options, *options, f"ssh://{sshd.host}", command]
    return subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=60)


def test_a_session_has_a_home_of_its_own(sshd):
    assert ssh(sshd, "echo $HOME").stdout == f"{sshd.home}\n"
    assert sshd.logins() == 1


@pytest.mark.parametrize("lever", ["cut", "freeze"])
def test_nobody_logs_in_until_the_link_is_healed(sshd, lever):
    getattr(sshd, lever)()
    assert ssh(sshd, "true", "-oConnectTimeout=1").returncode == 255
    sshd.heal()
    assert ssh(sshd, "true").returncode == 0
