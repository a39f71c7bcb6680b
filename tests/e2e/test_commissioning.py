"""`condor-hooks check` against real Slurm's word on its nodes, and `check --node` on those nodes."""

import re

import apps
import pytest
from checking import SITE, at_once, check, failures
from levers import extra_file, queue_stalled

from condor_hooks.testbed import boot
from condor_hooks.testbed.host import wait_for

PARENT = "/gpfs/projects/demo"


def leftovers(pool):
    files = pool.login.find(PARENT, "-name", "*.check*")
    return [*pool.allocations(), *files, *pool.bridge.find("/var/lib/condor-hooks/bridge/links", "-name", "check.*")]


MISTAKES = {
    ("node_memory", "12"): ("memory .* is 12 MB, .* have 12000 MB.*a plain number is in MB", "NODE_MEMORY = 12000"),
    ("node_memory", "256G"): ("memory .* is 262144 MB", "NODE_MEMORY = 12000"),
    ("node_cpus", "4"): ("cores .* is 4, but the nodes of main have 8 cores", "NODE_CPUS = 8"),
    ("node_gpus", "4"): ("GPUs .* is 4", "NODE_GPUS = 2"),
    ("submit_options", "-t 10"): ("options .*--time has no effect: set LIFETIME", ""),
    ("default_image", "/gpfs/gone.sif"): ("paths .*DEFAULT_IMAGE names /gpfs/gone.sif, which does not exist", ""),
    ("directory", "/tmp/hooks"): ("directory /tmp/hooks lies on the login host's own filesystem", ""),
    ("budget", "10"): ("budget no allocation of the type DEFAULT fits", ""),
}


def test_each_mistake_is_one_failure_with_the_line_that_corrects_it(empty):
    for setting, lines in at_once(lambda setting: check(empty, **dict([setting])), MISTAKES).items():
        pattern, change = MISTAKES[setting]
        assert len(failures(lines)) == 1 and re.match(f"DEMO {pattern}", failures(lines)[0]), (setting, lines)
        assert [line for line in lines if line.startswith(SITE)] == [SITE + change] * bool(change)
    empty.login.run("scontrol", "update", "PartitionName=main", "MaxTime=60")
    try:
        lines = check(empty, node_memory="12GB", container_runtime="/opt/on-nodes/apptainer")
    finally:
        empty.login.run("scontrol", "update", "PartitionName=main", "MaxTime=UNLIMITED")
    assert [failure.split()[1] for failure in failures(lines)] == ["lifetime"], lines
    assert {f"{SITE}LIFETIME = 1h", f"{SITE}DRAIN_PERIOD = 5m"} < {*lines}


def test_a_split_and_a_connected_node_report_in_spite_of_wrong_sizes(empty):
    empty.login.shell(apps.MAKE_IMAGE, f"{PARENT}/trial-image", "tried")
    knobs = {"container_runtime": f"{apps.install('apptainer')}/apptainer", "default_image": f"{PARENT}/trial-image"}
    knobs |= {"type_default_self_test": "[ `cat /which` = tried ]", "node_memory": "256G", "prologue": "export A=1"}
    with extra_file(empty.bridge, "/etc/condor/config.d/96-net.conf", (boot.FILES / "connected.conf").read_text()):
        lines = check(empty, "--node", "DEMO", **knobs)
    text = "\n".join(lines)
    assert all(" memory " in failure for failure in failures(lines)), text
    for said in (
        r"DEFAULT cores cn\d: 8 cores",
        r"DEFAULT python cn\d: Python 3\.\d+",
        r"DEFAULT scratch cn\d: /scratch has",
        rf"DEFAULT image cn\d: a job runs in {PARENT}/trial-image",
        r"DEFAULT self-test cn\d: the SELF_TEST works",
        "NET confinement cn3: it confines jobs by namespaces",
        "NET pool cn3: its startd has joined the pool",
    ):
        assert re.search(f"(?m)^ok DEMO {said}", text), text
    assert f"{SITE}TYPE_NET_NODE_MEMORY = 12000" in lines and not leftovers(empty)
    wait_for("the charges", lambda: empty.bridge_log().count("of a check is charged") >= 2)


@pytest.mark.parametrize(
    ("knob", "value", "failure"),
    [
        ("directory", "/tmp/hooks", f"directory .* cannot see /tmp/hooks.* Set {SITE}DIRECTORY"),
        ("python", "/opt/python2", f"python a node has not reported.*/opt/python2.* Correct {SITE}PYTHON"),
    ],
)
def test_a_node_whose_agent_cannot_start_gets_a_clear_answer(empty, knob, value, failure):
    lines = check(empty, "--node", **{knob: value})
    assert len(failures(lines)) == 1 and re.match(f"DEMO {failure}", failures(lines)[0]), lines
    assert not leftovers(empty) and not empty.login.shell("ls /tmp/hooks 2>/dev/null || true")


def test_a_check_that_waits_says_why_and_gives_up_its_place(empty):
    with queue_stalled(empty, "main"):
        lines = check(empty, "--node", "--timeout", "4s")
        assert not leftovers(empty)
    assert any(re.match(r"wait DEMO allocation job \d+ is PENDING: Partition", line) for line in lines), lines
    assert re.match(r"DEMO allocation no node was tried, as the --timeout of 4 s is over: job", *failures(lines))
