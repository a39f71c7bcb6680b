"""A login host whose sshd allows few sessions on a link."""

import contextlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from processes import wait_for

from condor_hooks.check import FAILED
from condor_hooks.ssh import LinkDown
from condor_hooks.ssh.link import Link
from condor_hooks.ssh.login import Access, Login

CHECK = """
from condor_hooks.check.site import SiteCheck
from condor_hooks.condor import config
from condor_hooks.config.loading import load
bridge = load(config.read())
for finding in SiteCheck(bridge, bridge.hpc_sites["DEMO"]).findings():
    print(*finding)
"""


def check(bridge):
    """The site's part of `condor-hooks check`. The rest needs HTCondor."""
    return subprocess.check_output([sys.executable, "-c", CHECK], env=bridge.environment, text=True)


def transfer_jobs(bridge):
    """Each has a sandbox for the bulk link, and a file from and to the storage."""
    (bridge.storage / "in").write_text("text")
    urls = {"TransferInput": f"{bridge.storage_url}/in"}
    script = "head -c 2M /dev/zero >big; cat in in >made"
    jobs = [bridge.submit(script, **urls, TransferOutputRemaps=f"made={bridge.storage_url}/{n}") for n in range(3)]
    for number, job in enumerate(jobs):
        assert (len(job.wait().read("big")), (bridge.storage / str(number)).read_text()) == (2 << 20, "texttext")


@pytest.mark.parametrize("limit", [1, 2])
def test_jobs_and_transfers_run_on_more_links(bridge, limit):
    bridge.sshd.configure(f"MaxSessions {limit}")
    transfer_jobs(bridge.start(**bridge.storage_knobs))
    assert "link was lost" not in bridge.log() and f"MaxSessions is {limit} at most" in bridge.log()
    assert "through SFTP" in check(bridge)


@pytest.mark.parametrize(("limit", "most_logins"), [(1, 2), (2, 1)])
def test_each_command_runs_once_and_the_logins_stay_few(sshd, short_tmp_path, limit, most_logins):
    sshd.configure(f"MaxSessions {limit}")
    link = Link("test", Login(Access("T", [sshd.host], sshd.options, 30), short_tmp_path))
    with contextlib.closing(link), ThreadPoolExecutor(8) as threads:
        done = threads.map(link.run, [["sh", "-c", f"sleep 0.1; echo {n} >>{sshd.home}/runs"] for n in range(16)])
        assert [command.returncode for command in done] == [0] * 16
    assert sorted(map(int, (sshd.home / "runs").read_text().split())) == [*range(16)]
    assert sshd.logins() <= most_logins


def test_a_host_that_allows_no_session_is_named(sshd, short_tmp_path):
    sshd.configure("MaxSessions 0")
    link = Link("test", Login(Access("T", [sshd.host], sshd.options, 2), short_tmp_path))
    with contextlib.closing(link), pytest.raises(LinkDown, match="MaxSessions 0"):
        link.run(["true"])
    assert sshd.logins() == 1


@contextlib.contextmanager
def attended(bridge, limit):
    bridge.sshd.configure(f"MaxSessions {limit}")
    bridge.start(nodes=0, ATTENDED_LOGIN="true", **bridge.storage_knobs).run("login", "DEMO")
    try:
        yield
    finally:
        bridge.run("logout", "DEMO")


def test_on_a_persons_link_two_sessions_take_turns_and_the_limit_is_named(bridge):
    with attended(bridge, 2):
        bridge.settle(1)
        transfer_jobs(bridge)
        assert "MaxSessions is 2" in bridge.run("status") and not bridge.status()["login_problem"]
        said = check(bridge)
        assert "allows only 2 sessions" in said and "through SFTP" in said


def test_a_persons_link_with_one_session_is_an_alarm_and_fails_the_check(bridge):
    with attended(bridge, 1):
        alarms = wait_for(lambda: bridge.status()["alarms"], "an alarm")
        assert "allows only 1 session on the link" in str(alarms)
        assert f"{FAILED} ssh the login host allows only 1 session" in check(bridge)


def test_a_persons_link_with_the_usual_sessions_names_no_limit(bridge):
    with attended(bridge, 10):
        assert "MaxSessions" not in bridge.run("status")
