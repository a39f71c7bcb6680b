"""The configuration of a slot's startd."""

import os
import pwd
import resource
import subprocess
from pathlib import Path

import pytest
import samples
from samples import SLOT, UID

from condor_hooks.condor import config
from condor_hooks.slots import plugins
from condor_hooks.slots.configuration import Host, render

HOST = Host({}, "bridge.example.org", Path("/logs"), "startd", "advertise")


def rendered(slot=SLOT, host=HOST, **site_knobs):
    return config.parse(render(samples.bridge(**site_knobs), host, slot))


def test_a_slot_describes_the_node_and_gives_each_core_a_uid():
    knobs = rendered()
    assert [knobs[name] for name in ("NUM_CPUS", "MEMORY", "ARCH", "OPSYSANDVER")] == ["4", "8000", "X86_64", "SLES15"]
    assert knobs["USERID_MAP"].split() == [f"{knobs[f'SLOT1_{n + 1}_USER']}={UID + n},{UID + n}" for n in range(4)]


@pytest.mark.parametrize(("hard_limit", "expected"), [(32768, 2 * 5760 + 2048), (10000, 10000)])
def test_a_starter_may_leak_two_descriptors_at_each_update_as_far_as_the_host_allows(monkeypatch, hard_limit, expected):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (1024, hard_limit))
    assert int(rendered(LIFETIME="48h", USAGE_INTERVAL="30s")["STARTER_MAX_FILE_DESCRIPTORS"]) == expected


def test_a_forged_description_sets_no_knob_and_expands_no_macro():
    forged = 'x"\nSTARTER = /bin/sh\n$(LOG)'
    node = samples.NODE._replace(**dict.fromkeys(("arch", "kernel", "os_id", "os_version", "os_name"), forged))
    knobs = rendered(SLOT._replace(description=node))
    assert knobs.keys() == rendered().keys() and not any("$(LOG)" in value for value in knobs.values())


def test_a_slot_takes_only_the_bridges_own_security_and_network_knobs():
    knobs = {"LOG": "/", "SBIN": "/", "STARTD": "/s", "FULL_HOSTNAME": "b", "CONDOR_HOOKS_SCP_PLUGIN": "/scp"}
    own = {"SEC_DEFAULT_ENCRYPTION": "REQUIRED", "USER_JOB_WRAPPER": "/w", "FILETRANSFER_PLUGINS": "/curl, /scp"}
    host = Host.of({**knobs, **own, "ALLOW_READ": "*"}, own)
    assert host.inherited == {"SEC_DEFAULT_ENCRYPTION": "REQUIRED"} and host.plugins == ["/curl"]


def test_a_slow_plugin_is_asked_for_its_ad_once_and_does_every_transfer(tmp_path):
    real, calls = tmp_path / "odd name" / "box_plugin.py", tmp_path / "calls"
    real.parent.mkdir()
    real.write_text(f'#!/bin/sh\necho "$*" >>{calls}\necho "A = 1"\n[ "$1" = -classad ]\n')
    real.chmod(0o755)
    plugins.write_stand_ins(["/curl", str(real)], tmp_path, pwd.getpwuid(os.getuid()))
    curl, box = plugins.listed(["/curl", str(real)], tmp_path).split(", ")
    assert curl == "/curl" and Path(box).name == real.name
    runs = [subprocess.run([box, word], capture_output=True, text=True) for word in ("-classad", "-upload") * 2]
    assert [(run.returncode, run.stdout) for run in runs] == [(0, "A = 1\n"), (1, "A = 1\n")] * 2
    assert calls.read_text().split() == ["-classad", "-upload", "-upload"]


def test_a_slot_in_another_pool_has_none_of_the_bridges_tokens():
    knobs = rendered(COLLECTOR="far.example.org")
    assert knobs["COLLECTOR_HOST"] == "far.example.org"
    assert knobs["SEC_TOKEN_DIRECTORY"] == knobs["SEC_TOKEN_SYSTEM_DIRECTORY"] == knobs["SPOOL"]
