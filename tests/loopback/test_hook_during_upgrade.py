"""A hook of 0.1.0 that is running while pip replaces the package goes on to import modules of the new one."""

import socket
import subprocess
import sys

from condor_hooks.common.daemon import PACKAGE

RELEASE = "bbd5f6b"  # the commit of 0.1.0
HOOK = """
import os, sys
sys.path.insert(0, os.getcwd())
from condor_hooks.bridge.hook import plugin
from condor_hooks.bridge.hook.phase import Phase
from condor_hooks.bridge.hook.sandbox import Sandbox
from condor_hooks.rendezvous.messages import Chirp

os.rename("condor_hooks", "old")
os.symlink(sys.argv[1], "condor_hooks")
sandbox = Sandbox(os.getcwd())
with open(sandbox.chirp_config, "w") as config:
    config.write(f"127.0.0.1 {sys.argv[2]} secret")
phase = Phase(os.getcwd(), sandbox)
phase.enter("sending")
phase.show()
from condor_hooks.bridge.hook import chirp
chirp.relay(sandbox.chirp_config, {"ChirpEvents": Chirp("7", False)}, ["Chirp*"])
"""


def test_it_still_tells_the_starter_of_its_phase_and_of_the_jobs_attributes(tmp_path):
    archive = subprocess.check_output(["git", "archive", RELEASE, "condor_hooks"], cwd=PACKAGE.parent)
    subprocess.run(["tar", "-x"], input=archive, cwd=tmp_path, check=True)
    (tmp_path / ".job.ad").write_text("JobCurrentStartDate = 5\n")
    (tmp_path / ".machine.ad").write_text('CondorHooksNode = "cn1"\n')
    names = []
    with socket.create_server(("127.0.0.1", 0)) as starter:
        starter.settimeout(60)
        argv = [sys.executable, "-IB", "-c", HOOK, PACKAGE, str(starter.getsockname()[1])]
        with subprocess.Popen(argv, cwd=tmp_path) as hook:
            for _ in range(2):
                with starter.accept()[0] as connection, connection.makefile() as requests:
                    for request in requests:
                        names.append(request.split()[1])
                        connection.sendall(b"0\n")
    assert hook.returncode == 0
    assert names == ["secret", "ChirpCondorHooksNode", "ChirpCondorHooksPhase", "secret", "ChirpEvents"]
