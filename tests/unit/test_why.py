"""`condor-hooks why`, from the daemon's files and from what condor_q and condor_status print."""

import json
import random
import time

import pytest
from samples import KNOBS, SITE, site

from condor_hooks import cli
from condor_hooks.admin import load_sites
from condor_hooks.common.errors import Error
from condor_hooks.condor import config
from condor_hooks.condor.ads import parse_ad
from condor_hooks.condor.clauses import operands
from condor_hooks.condor.job_id import JobId
from condor_hooks.condor.pool import Pool
from condor_hooks.provision import refusals, slot
from condor_hooks.provision.matching import ModelSlot, matches
from condor_hooks.provision.operator_files import OperatorFiles
from condor_hooks.provision.records import (
    Allocation,
    Control,
    Drain,
    Gap,
    LiveAllocation,
    NodeSummary,
    ProvisionerStatus,
    Situation,
    Throttle,
)

JOB = {
    "ClusterId": 12,
    "ProcId": 0,
    "JobStatus": 1,
    "JobUniverse": 5,
    "Owner": '"alice"',
    "EnteredCurrentStatus": 0,
    "DESIRED_Sites": '"MN"',
    "RequestCpus": 8,
    "RequestMemory": 1024,
    "Requirements": '(TARGET.Arch == "X86_64") && (TARGET.Memory >= RequestMemory)',
}
SLOT = {
    "Name": '"slot1@cn1-0@bridge"',
    "CondorHooksNode": '"cn1"',
    "CondorHooksNodeType": '"DEFAULT"',
    "CondorHooksReady": "true",
    "CondorHooksRunTime": "TARGET.MaxRuntime",
    "GLIDEIN_ToRetire": "time() + 3000",
    "GLIDEIN_ToDie": "time() + 3600",
    "Arch": '"X86_64"',
    "Cpus": 48,
    "Memory": 96000,
    "Start": "true",
    "Requirements": "START",
}


def text_of(attributes):
    return "".join(f"{name} = {value}\n" for name, value in attributes.items()).encode().decode("latin-1")


def pending(lifetime=86400):
    allocation = Allocation("DEFAULT", "MN", False, 1, 48, lifetime, 60, time.time() - 23, batch_id="7")
    return LiveAllocation("a" * 8, allocation, "pending", "PENDING", NodeSummary([]))


@pytest.fixture
def why(tmp_path, monkeypatch, capsys):
    def run(
        job=None, *arguments, slots=(), held=(), order="running", failing=None, runs=True, gap=None, drain=None, **knobs
    ):
        def read(_, tool, *options):
            if tool == "condor_q":
                return text_of({**JOB, **(job or {})}) if "ap" in options and "ClusterId == 12" in options[-1] else ""
            return "ap" if "-schedd" in options else "\n".join(text_of({**SLOT, **own}) for own in slots)

        own = {SITE + name: str(value) for name, value in knobs.items()}
        monkeypatch.setattr(config, "read", lambda: {**KNOBS, "CONDOR_HOOKS_STATE_DIR": str(tmp_path), **own})
        monkeypatch.setattr(Pool, "_read", read)
        bridge, _ = load_sites(None)
        bridge.daemon_dir.mkdir(exist_ok=True)
        for path in (bridge.slot_list, bridge.statistics) if runs else ():
            path.touch()
        files, throttles = OperatorFiles(bridge.daemon_dir, "MN"), {"DEFAULT": failing} if failing else {}
        situation = Situation(time.time(), order, [*held], 0.0, throttles, {}, {}, gaps=gap and {"DEFAULT": gap})
        files.publish(ProvisionerStatus(time.time(), "", situation, {}, [], {}))
        files.order(Control(order, drains=drain and [drain]))
        failed = cli.main(["why", *(arguments or ["12.0"])])
        return capsys.readouterr()[failed].strip()

    return run


@pytest.mark.parametrize(
    ("job", "knobs", "reason"),
    [
        ({"MaxWallTimeMins": 1800}, {}, "it declares a run time of 30 h, and a LIFETIME of 24 h leaves 23 h 49 min"),
        ({"MaxWallTimeMins": '"ten"'}, {}, 'RUN_TIME gives no number for it, and the job\'s MaxWallTimeMins is "ten"'),
        ({"RequestCpus": 49}, {}, "it needs 49 cores, and NODE_CPUS is 48"),
        ({}, {"CPUS": 4}, "it needs 8 cores, and CPUS is 4"),
        ({"RequestMemory": 96001}, {}, "96128 MB of memory, as a startd rounds it, and NODE_MEMORY is 96000"),
        ({"RequestGPUs": 1}, {}, "it needs 1 GPU, and NODE_GPUS is 0"),
        ({"RequestCpus": 48}, {"NODE_GPUS": 4}, "GPU_RESERVED_CPUS leaves 44 to a job without GPUs"),
        ({}, {"NODE_ARCH": "aarch64"}, 'it requires TARGET.Arch == "X86_64", and NODE_ARCH is aarch64'),
        ({"DESIRED_Sites": '"Zürich"'}, {}, "the job's DESIRED_Sites is \"Zürich\", and the slot's GLIDEIN_CMSSite is"),
        (
            {},
            {"START": 'true && (TARGET.Owner == "bob")'},
            'START requires TARGET.Owner == "bob", and the job\'s Owner',
        ),
        ({"JobUniverse": 13}, {}, "a split slot requires TARGET.JobUniverse =?= 5, and the job's JobUniverse is 13"),
        ({"REQUIRED_OS": '"rhel7"'}, {"IMAGES": "rhel8 = /el8"}, "it asks for the image rhel7, and IMAGES lacks that"),
        ({"InteractiveJob": "true"}, {"SSH_TO_JOB": "false"}, "it is interactive, and SSH_TO_JOB is false"),
        ({"JobUniverse": 12}, {}, "a job of the local universe takes no slot"),
        ({"WantServices": '"licence"'}, {}, "its WantServices has licence, and the site has no services"),
        ({"Requirements": 'Machine == "cn1"'}, {}, "the bridge cannot ask for a particular node"),
        ({"Requirements": "Fits", "Fits": "TARGET.Price < 3"}, {"SLOT_ATTRS": "Price = 3"}, "the slot's Price is 3"),
        ({"Requirements": 'stringListIMember("scp", HasFileTransferPluginMethods)'}, {}, "STORAGE is not set"),
        (
            {"RequestCpus": 64},
            {"NODE_TYPES": "A, B, C", "TYPE_C_NODE_CPUS": 8},
            "for A and B, it needs 64 cores, and NODE_CPUS is 48; for C, it needs 64 cores, and NODE_CPUS is 8",
        ),
    ],
)
def test_a_job_that_no_node_could_run_is_told_the_knob_or_the_clause(why, job, knobs, reason):
    said = why(job, **knobs)
    assert said.startswith("Job 12.0 cannot run at MN: ") and reason in said


@pytest.mark.parametrize(
    ("job", "circumstances", "reason"),
    [
        ({}, {}, ": the bridge is about to submit an allocation of DEFAULT."),
        ({"Requirements": "TARGET.OpSysMajorVer == 9"}, {}, "will show whether TARGET.OpSysMajorVer == 9"),
        ({"RequestCpus": 9}, {"NODE_TYPES": "A, B", "TYPE_A_NODE_CPUS": 8}, "about to submit an allocation of B"),
        ({}, {"MAX_ALLOCATIONS": 0}, "it gets no new allocation, since the site's MAX_ALLOCATIONS is 0"),
        ({}, {"held": [pending()]}, "the batch queue"),
        ({}, {"held": [pending()], "MAX_CORES": 48}, "no further allocation, since the site's MAX_CORES is 48"),
        ({"MaxRuntime": 9000}, {"held": [pending(3600)]}, ": the bridge is about to submit"),
        ({}, {"BUDGET": 1}, "BUDGET"),
        ({}, {"BUDGET_START": "2101-01-01", "BUDGET_END": "2101-12-31"}, "the grant begins on 2101-01-01"),
        ({}, {"BUDGET_START": "2001-01-01", "BUDGET_END": "2001-12-31"}, "the grant has ended on 2002-01-01"),
        ({}, {"gap": Gap(0, 2**32, 3600, "the downtime `x`")}, ": the bridge is about to submit"),
        ({"MaxRuntime": 9000}, {"gap": Gap(0, 2**32, 3600, "the downtime `x`")}, "to end before the downtime `x`"),
        ({}, {"gap": Gap(0, 2**32, 0, "the deadline")}, "no allocation of MIN_LIFETIME fits in before the deadline"),
        ({}, {"drain": Drain(0)}, "the site is draining"),
        ({}, {"drain": Drain(2**32)}, ": the bridge is about to submit"),
        ({"MaxRuntime": 10**6, "WantFTOnCheckpoint": "true"}, {}, ": the bridge is about to submit"),
        ({"InteractiveJob": "true"}, {}, ": the bridge is about to submit"),
        ({}, {"slots": [{"Start": f'{slot.AGENT_CAPABILITIES} =?= "x"'}]}, "the agent is from before an upgrade"),
        ({}, {"order": "paused"}, "the site is paused"),
        ({}, {"order": "draining"}, "the site is draining"),
        ({}, {"runs": False}, "the bridge daemon is not running"),
        ({}, {"failing": Throttle(0, "sbatch refuses the account")}, "since sbatch refuses the account"),
        ({}, {"POLICY": "fixed"}, "POLICY is fixed, and ALLOCATIONS is 0"),
        ({}, {"SCHEDDS": "other"}, "SCHEDDS does not name ap"),
        ({}, {"DEMAND_CONSTRAINT": "true && RequestCpus > 8"}, "DEMAND_CONSTRAINT requires RequestCpus > 8"),
        ({"EnteredCurrentStatus": "time() - 5"}, {}, "MIN_IDLE_TIME is 60 s"),
        ({"RequestGPUs": 1, "RequiresGPU": 0}, {"NODE_GPUS": 1}, "it has RequiresGPU = 0"),
        ({}, {"slots": [{"Cpus": 7}, {"Cpus": 0}]}, "on 2 nodes, too few cores are free; the bridge is about"),
        ({}, {"slots": [{"Memory": 1000}]}, "on 1 node, too little memory is free"),
        ({"MaxRuntime": 9000}, {"slots": [{}]}, "less time is left than the job declares"),
        ({}, {"slots": [{slot.HAS_ROOM: "TARGET.RequestCpus < 2"}]}, "kept for jobs from before a restart"),
        ({}, {"slots": [{"GLIDEIN_ToRetire": 1}]}, "the DRAIN_PERIOD has begun"),
        ({}, {"slots": [{"CondorHooksReady": "false", "CondorHooksProblem": '"it rests"'}]}, "starts: it rests"),
        ({}, {"slots": [{"Start": 'true && TARGET.Owner == "bob"'}]}, 'START requires TARGET.Owner == "bob"'),
        (
            {"WantServices": '"el9"'},
            {"slots": [{"CondorHooksServices": '""', "CondorHooksServiceProblem": '"a: b; el9: no copy; c: d"'}]}
            | {"MIRRORS": "el9=/x"},
            "the job waits for the service el9: no copy;",
        ),
        (
            {"LastRejMatchReason": '"concurrency limit a reached "'},
            {"slots": [{"Cpus": 0}, {}]},
            'cn1 would take it now, so it waits for the negotiator, which last said "concurrency limit a reached".',
        ),
    ],
)
def test_a_job_that_could_run_is_told_what_it_waits_for(why, job, circumstances, reason):
    said = why(job, **circumstances)
    assert said.startswith("Job 12.0 waits at MN: ") and reason in said


@pytest.mark.parametrize(("has_sshd", "reason"), [(True, ""), (False, "it is interactive, and the slots have no sshd")])
def test_an_interactive_job_is_demand_only_for_slots_that_have_an_sshd(has_sshd, reason):
    (node_type,) = site().types.values()
    model = ModelSlot("MN", node_type, "MN", f'Arch = "X86_64"\nHasSshd = {has_sshd}', 1e9, {})
    job = parse_ad(text_of({**JOB, "InteractiveJob": "true"}))
    assert refusals.refusal(job, model, [], schemes=["scp", "sftp"]) == reason
    assert bool(matches(job, [model])) == has_sshd


def test_a_job_that_is_not_idle_is_told_so(why):
    here = {"JobStatus": 2, "RemoteHost": '"slot1_3@cn1-0@bridge"', "ChirpCondorHooksPhase": '"staging out"'}
    assert why(here, slots=[{}]).endswith("has the node cn1, and its output waits in the bridge's transfer queue.")
    assert why({**here, "RemoteHost": '"slot1_3@far"'}, slots=[{}]).endswith("it runs elsewhere, on slot1_3@far.")
    assert why({"JobStatus": 5, "HoldReason": '"\x1b[2J"'}) == r"Job 12.0 does not run at MN: it is held: \x1b[2J."


def test_the_json_and_the_errors(why):
    (answer,) = json.loads(why({"RequestGPUs": 1}, "ap#012.000", "mn", "--json"))
    reason = "it needs 1 GPU, and NODE_GPUS is 0"
    assert answer == {"job": "12.0", "schedd": "ap", "site": "MN", "verdict": "refused", "reason": reason}
    assert "no schedd has the job 13" in why(None, "13")
    assert "choose from MN" in why(None, "12", "nowhere")


@pytest.mark.parametrize("text", ["", "x", "1.2.3", "1 || true", "#1", "ap#1#5", "1\n", "9" * 11])
def test_only_a_jobs_id_reaches_the_schedd(text):
    with pytest.raises(Error, match="is no job"):
        JobId.parse(text)


@pytest.mark.parametrize(
    ("expression", "parts"),
    [
        ("a && (b || c) && f(d && e)", ("&&", ["a", "(b || c)", "f(d && e)"])),
        ("(a) && (b) || c", ("||", ["(a) && (b)", "c"])),
        ("((a))", ("&&", ["(a)"])),
        (r'a =?= "&& \" ||" && ' + "'&&'", ("&&", [r'a =?= "&& \" ||"', "'&&'"])),
        ("a && b ? c : d", ("", ["a && b ? c : d"])),
        ("!(a && b)", ("", ["!(a && b)"])),
        ("(a) == (b)", ("", ["(a) == (b)"])),
    ],
)
def test_an_expression_is_split_at_its_last_operator(expression, parts):
    assert operands(expression) == parts


def test_a_job_is_told_of_a_refusal_exactly_if_the_provisioner_does_not_count_it():
    chance = random.Random(15)
    values = ["1", "8", "49", "200000", "-1", "0.5", '"x"', "undefined", "error", "{1}", 'substr("é", 0, 1)', "[a = 1]"]
    values.append("Requirements")
    tests = ['Arch == "X86_64"', 'TARGET.Arch == "x"', "HasFoo", "TARGET.OpSysMajorVer =?= 9", "MY.No", "X", *values]
    seen = set()
    for _ in range(400):
        attributes = {name: chance.choice(values) for name in chance.sample(["RequestCpus", "MaxRuntime", "X"], 1)}
        attributes["Requirements"] = "({} && {}) || {} && {}".format(*chance.choices([*tests, *["true"] * 9], k=4))
        (node_type,) = site(START=chance.choice(["true", "MY.Y || TARGET.X"]), NODE_GPUS=1).types.values()
        sample = chance.choice(["", 'Arch = "X86_64"\nOpSysMajorVer = 9'])
        job, model = parse_ad(text_of({**JOB, **attributes})), ModelSlot("MN", node_type, "MN", sample, 1e9, {})
        refused = bool(refusals.refusal(job, model, [], schemes=["scp", "sftp"]))
        assert refused == (not matches(job, [model])), (attributes, node_type.start, sample)
        seen.add(refused)
    assert seen == {True, False}
