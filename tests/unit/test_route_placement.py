"""Which partition, constraint and GPUs a route gets in a batch system, and which lines of a route are flagged."""

import pytest
from test_routes import HOST, VO, settings

from condor_hooks.common.errors import Error
from condor_hooks.routing import blahp, checks, conditions, jobs, slurm, statements
from condor_hooks.routing.placement import Batch, Placement, plan

CE = {**HOST, "JOB_ROUTER_SCHEDD2_NAME": "", "JOB_ROUTER_ROUTE_SLURM": 'GridResource = "batch slurm"'}
CLAIM = {"ISSUER": VO}
SLURM = Batch("slurm", "batch slurm")
CLUSTER = slurm.parse(
    """\
NodeName=x1 Arch=x86_64 AvailableFeatures=(null) Gres=(null) Partitions=main,long Reason=was Arch=aarch64
NodeName=x2 Arch=x86_64 AvailableFeatures=avx512,ib Gres=(null) Partitions=main,long
NodeName=p1 Arch=ppc64le AvailableFeatures=(null) Gres=(null) Partitions=main
NodeName=r1 AvailableFeatures=ARM64,ib Gres=(null) Partitions=arm,long
NodeName=a1 Arch=x86_64 Gres=gpu:nvidia_a100-sxm4-40gb:4(S:0-1),nvme:1 Partitions=gpu
NodeName=a2 Arch=x86_64 Gres=gpu:nvidia_a100_80gb:4 Partitions=gpu
NodeName=a3 Arch=x86_64 Gres=gpu:a100_1g.5gb:7 Partitions=gpu
NodeName=m1 Arch=x86_64 Gres=gpu:a10:1,gpu:v100:2 Partitions=gpu
NodeName=t1 Arch=x86_64 AvailableFeatures=t4 Gres=gpu:2(S:0) Partitions=small,long
NodeName=u1 Arch=x86_64 Gres=gpu:1 Partitions=plain
NodeName=h1 Arch=x86_64 Gres=gpu:h100:8 Partitions=ai,ai-long
""",
    "PartitionName=arm Default=NO\nPartitionName=main Default=YES\n",
)


def planned(batch=SLURM, cluster=CLUSTER, **routes):
    return plan(settings(CE, **routes).routes, batch, cluster)


@pytest.mark.parametrize(
    ("knobs", "place"),
    [
        ({"ARCH": "aarch64"}, Placement("arm", "ARM64")),
        ({"ARCH": "ppc64le"}, Placement("main", excluded=("x1", "x2"))),
        ({"ARCH": "aarch64", "PARTITION": "long"}, Placement("long", "ARM64")),
        ({"GPU_MODEL": "Tesla V100"}, Placement("gpu", gpu_type="v100")),
        ({"GPU_MODEL": "A10"}, Placement("gpu", gpu_type="a10")),
        ({"GPU_MODEL": "A100"}, Placement("gpu", excluded=("a3", "m1"))),
        ({"GPU_MODEL": "A100 80GB"}, Placement("gpu", gpu_type="nvidia_a100_80gb")),
        ({"GPU_MODEL": "T4"}, Placement("small", "t4")),
        ({"GPU_MODEL": "L4", "PARTITION": "plain"}, Placement("plain")),
        ({"CONSTRAINT": "ib, (avx512 | sve)"}, Placement("main", "ib&(avx512|sve)")),
        ({"PARTITION": "main, long"}, Placement("main,long")),
    ],
)
def test_a_route_finds_its_nodes(knobs, place):
    found = planned(r=knobs)
    assert (found.placements["r"], found.problems) == (place, [])


@pytest.mark.parametrize(
    ("knobs", "words"),
    [
        ({"GPU_MODEL": "A1000"}, "GPU_MODEL = 'A1000': Slurm has no such node"),
        ({"PARTITION": "Main"}, "PARTITION names Main, but Slurm has nodes only in ai,"),
        ({"CONSTRAINT": "ib&t4"}, "CONSTRAINT = 'ib&t4': Slurm has no such node"),
        ({"ARCH": "aarch64", "PARTITION": "gpu"}, "ARCH = 'aarch64': Slurm has no such node in gpu"),
    ],
)
def test_a_route_without_nodes_is_a_problem(knobs, words):
    assert words in "".join(planned(r=knobs).problems)


@pytest.mark.parametrize(
    ("routes", "how", "words"),
    [
        ({"r": {"GPU_MODEL": "H100"}}, {}, "PARTITION is not set: expected one or more of ai, ai-long"),
        ({"r": {"PARTITION": "main", "ISSUER": VO}}, {}, "would close main, where all other jobs go"),
        ({"g": {"ARCH": "aarch64", "ISSUER": VO}, "r": {"PARTITION": "arm"}}, {}, "that the gate of g closes"),
        ({"r": {"ARCH": "aarch64", "ISSUER": VO}}, {"cluster": None}, "PARTITION is not set"),
        ({"r": {"ARCH": "aarch64"}}, {"batch": Batch("pbs", "batch pbs"), "cluster": None}, "the pbs queue"),
        ({"r": {"CONSTRAINT": "a b"}}, {}, "expected features joined by"),
        ({"r": {"CONSTRAINT": "a&(b"}}, {}, "expected features joined by"),
        ({"r": {"PARTITION": "a';b"}}, {}, "expected a list of names"),
        ({"r": {"PARTITION": "a", "SCHEDD": "peer"}}, {}, "nothing with SCHEDD"),
    ],
)
def test_a_route_that_cannot_be_placed_is_refused(routes, how, words):
    with pytest.raises(Error, match=words):
        planned(**how, **routes)


def test_a_gate_reserves_whole_partitions_and_keeps_other_jobs_off_shared_nodes():
    found = planned(
        arm={"ARCH": "aarch64", "ISSUER": VO}, ai={"PARTITION": "ai", "ISSUER": VO}, r={"PARTITION": "long"}
    )
    assert found.reserved == {"arm": ("arm",), "ai": ("ai",)}
    assert (found.others.options(), found.placements["r"].options()) == ("--exclude=r1", "--exclude=r1")


def test_a_route_to_other_gpus_of_the_same_partition_excludes_the_guarded_ones():
    found = planned(big={"GPU_MODEL": "A100", **CLAIM}, r={"GPU_MODEL": "V100"})
    assert found.placements["r"] == Placement("gpu", gpu_type="v100", excluded=("a1", "a2"))


def test_the_partition_of_the_sites_own_route_comes_before_slurms_default():
    assert planned(Batch("slurm", "batch slurm", "long"), r={"ARCH": "aarch64"}).placements["r"].partition == "long"


@pytest.mark.parametrize(
    ("job", "unsafe"),
    [
        ({"Out": "/spool/1/é_a-b.out", "TransferInput": "a, b/c", "TransferOutputRemaps": "a = b; c=d"}, ""),
        *(({name: "a -q gpu"}, name) for name in ("Cmd", "Err", "GPUMode", "x509userproxy", "TransferInput")),
        *(({"In": text}, "In") for text in ("$HOME", "`a`", "a;b", "a'b", 'a"b', "a\\b", "*", "a\tb")),
    ],
)
def test_only_plain_words_reach_the_blahps_command_line(job, unsafe):
    assert jobs.evaluate(jobs.minimal_job(**job), blahp.first_unsafe_attribute()) == unsafe


def test_without_a_gate_the_jobs_of_the_sites_own_routes_are_left_alone():
    routes = settings(CE, arm={"ARCH": "aarch64"}).routes
    (refusal,) = conditions.batch_refusals(plan(routes, SLURM, CLUSTER), routes)
    samples = [jobs.minimal_job(Out="a b", WantRoute=name) for name in ("arm", "moon")]
    assert [jobs.satisfies(job, refusal.condition) for job in samples] == [True, False]


def test_a_later_file_that_replaces_a_list_of_the_guard_is_found():
    said = "".join(checks.batch_problems(settings(), {"SUBMIT_REQUIREMENT_CONDORHOOKSGATE": "true"}))
    assert all(f"replaces {knob}" in said for knob in ("PROTECTED_JOB_ATTRS", "JOB_ROUTER_POST_ROUTE_TRANSFORM_NAMES"))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("  requirements=X > 1", "write `REQUIREMENTS X > 1`"),
        ("Requirements : X", "write `REQUIREMENTS X`"),
        ("Universe = 5", "write `UNIVERSE 5`"),
        ("set_Foo = 1", "write `SET Foo ...`"),
        ("eval_set_Foo = 1", "write `EVALSET Foo ...`"),
        ("+Foo = 1", "write `SET Foo ...`"),
        ("MaxJob = 1", "did you mean MaxJobs"),
        ("MaxJobs = 1 # few", "a comment after MaxJobs"),
        ('REQUIREMENTS Owner == "$(VO)"', "does not expand"),
        ("REQUIREMENTS X // why", "makes the router exit"),
        ("REQUIREMENTS X\nREQUIREMENTS Y", "only the last counts"),
        ("if defined X\nREQUIREMENTS X\nendif", "inside an `if`"),
        ('# Requirements = X\nREQUIREMENTS Url == "https://TARGET.x"\ndefault_queue = a\nSET Requirements true', None),
        ("Requirements = X\nSET Requirements $(requirements)", None),
        ("[ Requirements = TARGET.X; set_Foo = 1 ]", None),
    ],
)
def test_a_line_that_does_not_do_what_it_says_is_flagged(text, words):
    found = [*statements.problems(text, statements.macros([text]))]
    assert len(found) == bool(words) and (words or "") in "".join(found)
