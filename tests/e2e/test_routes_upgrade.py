"""Routes that version 0.1.0 has rendered, and the changelog's steps for them."""

import subprocess

import pytest
import routed
from routed import RUNNING, submit
from test_federation import TOKEN
from test_upgrade import RELEASE

from condor_hooks.testbed.boot import PACKAGE
from condor_hooks.testbed.gateways import BATCH, SITES
from condor_hooks.testbed.host import wait_for


@pytest.mark.release
def test_the_releases_routes_are_replaced_while_a_job_runs_at_the_peer(pool):
    with routed.running(pool) as (ce, peer):
        folder = ce.host.run("mktemp", "-d").strip()
        archive = subprocess.check_output(["git", "archive", RELEASE], cwd=PACKAGE.parent)
        subprocess.run(["tar", "-x"], input=archive, cwd=ce.host.path(folder), check=True)
        partner = {"KIND": "federation", "SCHEDD": peer.name, "TOKEN_FILE": TOKEN, "ACCOUNTS": "vo"}
        ce.host.write(TOKEN, peer.token(SITES))
        ce.host.write("/etc/condor/config.d/60-routes.conf", routed.knobs(arm={"ARCH": "aarch64"}, partner=partner))
        ce.host.shell('cd "$1"; python3 -m condor_hooks routes render; condor_reconfig', folder)
        wait_for("the router", lambda: "partner" in ce.router_log())
        script, release = routed.until_released(peer, "upgrade")
        job = submit(ce, token=ce.token(), script=script)
        job.wait(RUNNING)
        assert job.copy()["ScitokensFile"] == TOKEN

        assert f"Closed {TOKEN}" in ce.host.run("condor-hooks", "routes", "render")
        ce.host.run(*BATCH, "condor_qedit", "-constraint", f'ScitokensFile == "{TOKEN}"', "ScitokensFile", "undefined")
        ce.host.run(*BATCH, "condor_reconfig")
        ce.host.run("condor_reconfig")
        assert "The routes are good" in ce.host.run("condor-hooks", "routes", "check")
        wait_for("the token's keeper", lambda: ce.host.pids("peer_gridmanager"))
        release()
        assert job.result()["GATEWAY"] == "peer"
