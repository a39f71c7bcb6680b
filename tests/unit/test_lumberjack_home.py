"""Lumberjack's decisions, ads, destinations and events, without a schedd."""

import htcondor2
import pytest
from samples import site

from condor_hooks.agent.lumberjack.job_queue import private_ad
from condor_hooks.agent.lumberjack.results import read_result
from condor_hooks.common.errors import Error
from condor_hooks.condor.ads import parse_ad
from condor_hooks.condor.jobad import Ad
from condor_hooks.lumberjack import endings, events, outputs, selection
from condor_hooks.protocol import batch
from condor_hooks.protocol.batch import ExportedJob, Result
from condor_hooks.protocol.messages import Resources
from condor_hooks.provision.decide import decide
from condor_hooks.provision.demand import Demand, JobShape, SlotKind
from condor_hooks.provision.matching import ModelSlot
from condor_hooks.provision.records import Allocation, LiveAllocation, NodeSummary, Situation

KNOBS = {"LUMBERJACK": "true", "EXPORT_SCHEDD": "ap", "LIFETIME": "10h"}
DONE = {"ExitBySignal": 0, "ExitCode": 3, "JobCurrentStartDate": 1e9, "CompletionDate": 1e9 + 9, "RemoteUserCpu": 90061}


def chosen(jobs, **knobs):
    (node_type,) = site(**KNOBS, **knobs).types.values()
    common = {"ClusterId": 1, "Requirements": True, "RequestMemory": 1, "DESIRED_Sites": "MN", "Owner": "a"}
    ads = [parse_ad(f"ProcId = {number}\n{text}") for number, text in enumerate(jobs)]
    for ad in ads:
        ad.update({name: value for name, value in common.items() if name not in ad})
    return [int(job.partition(".")[2]) for job in selection.fill(ModelSlot("MN", node_type, "MN", "", 0, {}), ads)]


@pytest.mark.parametrize(
    ("job", "knobs", "count"),
    [
        ("RequestCpus = 48", {}, 9),
        ("RequestCpus = 48", {"NODES": 2}, 19),
        ("RequestCpus = 48\nMaxWallTimeMins = 180", {}, 3),
        ("RequestMemory = 48000", {}, 19),
        ("RequestCpus = 48", {"EXPORT_RUN_TIME": "2d"}, 1),
        ("RequestCpus = 49", {}, 0),
        ("MaxWallTimeMins = 600", {}, 0),
        ('DESIRED_Sites = "other"', {"START": "true"}, 0),
        ('DESIRED_Sites = "other"\nWantLumberjack = true', {}, 30),
        ("RequestCpus = 1", {"START": "false"}, 0),
    ],
)
def test_a_batch_has_the_jobs_that_have_opted_in_and_that_its_allocation_can_finish(job, knobs, count):
    assert len(chosen([job] * 30, **knobs)) == count


def test_owners_take_turns_and_each_has_her_own_priorities():
    assert chosen(["JobPrio = 0", "JobPrio = 5", "JobPrio = 1", 'Owner = "b"']) == [1, 3, 2, 0]


@pytest.mark.parametrize(
    ("idle", "held", "actions", "futile"),
    [
        (1000, [], ["submit"], False),
        (0, [], [], False),
        (1000, [(None, None)], [], False),
        (1000, [(5, 5), (5, 1)], ["submit"], False),
        (0, [(5, 5)], [], False),
        (0, [(5, 0)], ["drain"], False),
        (0, [(0, 0)], ["drain"], False),
        (3, [(0, 0)], ["drain"], True),
    ],
)
def test_allocations_come_one_at_a_time_and_stay_while_their_batches_have_jobs(idle, held, actions, futile):
    knobs, allocation = site(**KNOBS), Allocation("DEFAULT", "MN", False, 1, 48, 36000, 0, 0.0, "1", lumberjack=True)
    live = [
        LiveAllocation(str(n), allocation, "pending", "", NodeSummary([], exported=jobs, paused=left), spare_for=1e6)
        for n, (jobs, left) in enumerate(held)
    ]
    situation = Situation(1e6, "running", live, 0, {}, {}, {"DEFAULT": Resources(48, 96000)})
    demand = Demand({JobShape(Resources(1, 128), 0, frozenset([SlotKind("DEFAULT", "MN")])): idle} if idle else {})
    plan = decide(knobs.limits, knobs.types, situation, demand)
    assert ([decision.action for decision in plan.decisions], bool(plan.futile)) == (actions, futile)


@pytest.mark.parametrize(
    "wrong", [{"CONNECTED": "true"}, {"POLICY": "vacuum"}, {"ALLOCATIONS": 1}, {"EXPORT_SCHEDD": ""}, {"SCHEDDS": "b"}]
)
def test_a_knob_that_contradicts_lumberjack_is_named(wrong):
    with pytest.raises(Error, match=f"{next(iter(wrong))}.*LUMBERJACK|LUMBERJACK.*{next(iter(wrong))}"):
        site(**{**KNOBS, **wrong})


def test_no_path_of_an_owners_reaches_the_private_schedd_however_it_is_spelt():
    names = """Iwd IWD cmd In Out Err UserLog userlog DAGManNodesLog TransferInput TransferOutputRemaps TransferPlugins
        OutputDestination CheckpointDestination x509userproxy ScitokensFile EC2AccessKeyId LimitDirectoryAccess
        limitdirectoryaccess SUBMIT_Iwd OtherJobRemoveRequirements CondorHooksOwner WantIOProxy ManifestDir"""
    attributes = {**dict.fromkeys(names.split(), '"/secret"'), "Owner": '"alice"', "Own": "1", "MaxRetries": "2"}
    job = ExportedJob("1.0", attributes, ["in"], {"executable/x": "0", "stdin/y": "1"})
    ad = private_ad(job, "/work/1.0", "/work/part.0", {"Owner": '"hpc"'})
    assert not [name for name in ad if "secret" in ad[name]] and len({*map(str.lower, ad)}) == len(ad)
    assert (ad["Owner"], ad["CondorHooksOwner"], ad["Own"], ad["MaxRetries"]) == ('"hpc"', '"alice"', "1", "2")
    assert ad["LimitDirectoryAccess"] == '"/work/1.0,/work/part.0"' and ad["Out"] == ad["Err"]


@pytest.mark.parametrize(
    ("ad", "expected"),
    [
        ("", "a /i/a"),
        ('TransferOutput = ""', ""),
        ('TransferOutput = "x/d"', "d /i/d, d/b /i/d/b"),
        ('TransferOutput = "d/b"\nPreserveRelativePaths = true', "d /i/d, d/b /i/d/b"),
        ('TransferOutput = "x/"', "a /i/a, d /i/d, d/b /i/d/b"),
        ('TransferOutput = "a, d"\nTransferOutputRemaps = "a = /x/; d = e/f"', "a /x/a, d /i/e/f, d/b /i/e/f/b"),
        ('OutputDestination = "scp://h/p/"\nOut = "/l/o"', "a scp://h/p/a, ../stdout scp://h/p/o"),
        ('TransferOutput = ""\nOut = "_condor_stdout"\nTransferOutputRemaps = "_condor_stdout=o"', "../stdout /i/o"),
        ('TransferOutput = ""\nOut = "o"\nTransferOut = false', ""),
    ],
)
def test_a_returned_file_goes_only_where_the_jobs_ad_sends_it(tmp_path, ad, expected):
    (tmp_path / "out/d").mkdir(parents=True)
    for name in ("out/a", "out/d/b", "stdout", "other"):
        (tmp_path / name).touch()
    found = outputs.destinations(Ad(f'Iwd = "/i"\n{ad}\n'.encode()), str(tmp_path))
    names = {str(tmp_path / "stdout"): "../stdout"}
    shown = [f"{names.get(source) or source.partition('/out/')[2]} {target}" for source, target in found]
    assert ", ".join(shown) == expected


def test_htcondor_reads_each_event_and_a_repeated_write_adds_none(tmp_path):
    results = [
        Result("7.0", batch.COMPLETED, DONE, "cn1"),
        Result("7.1", batch.COMPLETED, {"ExitBySignal": 1, "ExitSignal": 9}),
        Result("7.2", batch.HELD, {"HoldReasonCode": 12, "HoldReasonSubCode": 2}, reason="a\n...\nb"),
        Result("7.1234", batch.REMOVED, {}, reason="why"),
    ]
    ad = 'ClusterId = 7\nProcId = {}\nIwd = "{}"\nUserLog = "log"\nDAGManNodesLog = "/nonexistent/log"\n'
    ended = [endings.of_result(Ad(ad.format(result.id[2:], tmp_path).encode()), result) for result in results]
    sizes = events.log_sizes(ended)
    events.write(ended[:2], sizes)
    events.write(ended, sizes)
    read = [*htcondor2.JobEventLog(str(tmp_path / "log")).events(stop_after=0)]
    assert [(event["EventTypeNumber"], event.proc) for event in read] == [(1, 0), (5, 0), (5, 1), (12, 2), (9, 1234)]
    assert read[1]["ReturnValue"] == 3 and read[1]["RunRemoteUsage"].startswith("Usr 1 01:01:01")
    assert (read[2]["TerminatedBySignal"], read[3]["HoldReason"], read[3]["HoldReasonSubCode"]) == (9, "a ... b", 2)


def test_a_job_that_the_private_schedd_has_removed_for_its_hold_goes_home_held():
    ad = 'JobStatus = 3\nRemoveReason = "condor-hooks: held"\nLastHoldReason = "a \\"b\\""\nLastHoldReasonCode = 13\n'
    assert read_result("1.0", ad + "ExitCode = -1\n") == Result("1.0", batch.HELD, {"HoldReasonCode": 13}, "", 'a "b"')
