"""Agents of the first release outlive an upgrade. These tests take that release's own code from git's history."""

import subprocess
import sys
from pathlib import Path

import pytest
from every_field import filled

from condor_hooks.common import codec
from condor_hooks.protocol.capabilities import RELEASE_AGENT, understood
from condor_hooks.protocol.messages import Changes, Orders, Report

RELEASE = "bbd5f6b"  # The commit of 0.1.0.
HERE = Path(__file__).parent
PRELUDE = """
import sys
from every_field import filled
from condor_hooks.rendezvous import codec, messages
write, given = sys.stdout.buffer.write, sys.stdin.buffer.read()
"""


@pytest.fixture(scope="module")
def in_release(tmp_path_factory):
    """Runs Python code with the release's package, and returns what that writes."""
    folder = tmp_path_factory.mktemp("release")
    package = subprocess.check_output(["git", "archive", RELEASE, "condor_hooks"], cwd=HERE.parent.parent)
    subprocess.run(["tar", "-x"], input=package, cwd=folder, check=True)
    environment = {"PYTHONPATH": f"{folder}:{HERE}"}
    return lambda code, given=b"": subprocess.check_output(
        [sys.executable, "-c", PRELUDE + code], input=given, cwd=folder, env=environment
    )


def test_the_release_reads_any_orders_that_were_filtered_for_it_and_misses_nothing_that_it_knows(in_release):
    orders = codec.seal(understood(filled(Orders), RELEASE_AGENT))
    assert in_release("print(codec.unseal(messages.Orders, given) == filled(messages.Orders))", orders) == b"True\n"


@pytest.mark.parametrize("kind", [Report, Changes])
def test_all_that_an_agent_of_the_release_can_write_is_read(in_release, kind):
    written = in_release(f"write(codec.seal(filled(messages.{kind.__name__})))")
    assert codec.seal(codec.unseal(kind, written)) == written


def test_an_agent_of_the_release_finishes_a_job_with_urls_and_chirps_and_then_drains(in_release, bridge, tmp_path):
    agent = tmp_path / "release.pyz"
    agent.write_bytes(in_release("from condor_hooks.bridge import bundle; write(bundle.agent())"))
    replace = f'for word; do case $word in */agent.pyz) [ ! -e {agent} ] || mv {agent} "$word";; esac; done'
    (bridge.storage / "in").write_text("text")
    urls = {"TransferInput": f"{bridge.storage_url}/in", "TransferOutputRemaps": f"made = {bridge.storage_url}/made"}
    script = f"tr a-z A-Z <in >made; condor-hooks-stage out in {bridge.storage_url}/copy; ls {bridge.rendezvous}"
    job = bridge.submit(f"{script}; condor_chirp set_job_attr ChirpA 1; exit 3", hold=True, **urls)
    job.release(despite_problem=True)
    later = bridge.submit(f"ls {bridge.rendezvous}")
    bridge.start(nodes=0, PYTHON=bridge.node_python(replace), **bridge.storage_knobs)
    job.wait(), later.wait()
    assert [(bridge.storage / name).read_text() for name in ("made", "copy")] == ["TEXT", "text"]
    assert (job.result["ExitCode"], job.chirps["ChirpA"]) == (3, "1")
    assert "reports" in job.read() and later.read() == ""
    assert "drain allocation" in bridge.log() and "its agent is too old to confine jobs" in bridge.log()
