"""Slurm's options, variables and answers, for what the testbed's Slurm cannot be made to show."""

import subprocess
from dataclasses import replace

import pytest

from condor_hooks.backends import NOT_SHOWN, AllocationRequest, BatchId, BatchState, Downtime, NodeGroup, slurm_nodes
from condor_hooks.backends.batch import BatchBackend, BatchJob
from condor_hooks.backends.registry import BATCH_SYSTEMS
from condor_hooks.backends.slurm import Slurm
from condor_hooks.common.errors import Error

JOB, REQUEST = BatchJob("condor-a", "/d", "/d/script", "/d/log"), AllocationRequest(1, 60, 8, 4, memory_mb=9000)
A = "0000000a"
SINFO = "".join(
    f"node@{host}@{partition}@{cpus}@2@{memory}@{gres}@{features}@{state}@{limit}@end\n"
    for host, partition, cpus, memory, gres, features, state, limit in [
        ("c01", "cpu*", 128, 250000, "(null)", "rome", "idle", "2-00:00:00"),
        ("c02", "cpu*", 128, 250000, "(null)", "rome", "allocated", "2-00:00:00"),
        ("c03", "cpu*", 256, 500000, "(null)", "milan,big", "drained*", "2-00:00:00"),
        ("c01", "debug", 128, 250000, "(null)", "rome", "idle", "30:00"),
        ("g1", "gpu", 64, 500000, "gpu:a100:4(S:0-1),nic:2", "(null)", "mixed", "infinite"),
    ]
)


class Host:
    """Answers a command with the first of the texts whose key is among its words. Any other is refused."""

    def __init__(self, answers, **variables):
        self.answers, self.asked = answers, []
        self.environment = "Welcome to 42" + "".join(f"{name}={value}\n" for name, value in variables.items())
        self.backend = BatchBackend(Slurm(), self, self, "/d")
        self.backend.prefix = "ours-"
        self.backend._upload_files = lambda folder, files: None

    def run(self, argv):
        self.asked.append(" ".join(argv))
        found = next((text for key, text in self.answers.items() if key in argv), (1, "not allowed"))
        status, text = (0, self.environment) if argv == ["env"] else found if isinstance(found, tuple) else (0, found)
        return subprocess.CompletedProcess(argv, status, *(("", text) if status else (text, "")))


def row(number, state, details=""):
    return f"2000:allocation:{number}:{state}:ours-{A}:end{details and f'@{details}@end'}\n"


@pytest.mark.parametrize(
    ("options", "ours"),
    [
        ("", "--mem=9000M --gres=gpu:4"),
        ("--mem-bind=local --gres-flags=enforce-binding --ntasks-per-gpu=1", "--mem=9000M --gres=gpu:4"),
        ("--gpus-per-task=1 -c 2", "--mem=9000M --ntasks-per-node=4"),
        ("--tres-per-task=gres/gpu:a100=2", "--mem=9000M --ntasks-per-node=2"),
        ("--gpus-per-task=1 -n 2", "--mem=9000M"),
        ("--gpus-per-task=1 -c 8", "--mem=9000M"),
        ("--mem 0 --gpus-per-node 4", ""),
        ("--mem-per-cpu=1G -G4", ""),
        ("--mem-per-g=1G --gpus-per-sock=2", ""),
        ("--gres=gpu:a100:4", "--mem=9000M"),
        ("--gres tmp:100", "--mem=9000M --gres=tmp:100,gpu:4"),
    ],
)
def test_memory_and_gpus_are_requested_unless_the_options_do_so(options, ours):
    (argv,) = Slurm().submit_commands(JOB, replace(REQUEST, options=options.split()))
    assert argv[3 + len(options.split()) : argv.index("--job-name=condor-a")] == ours.split()


@pytest.mark.parametrize(
    ("refusal", "tries"),
    [
        ("sbatch: error: Memory specification can not be satisfied", 2),
        ("sbatch: error: You cannot submit a job requesting memory parameters", 2),
        ("sbatch: error: Batch job submission failed: Socket timed out on send/recv operation", 1),
        ("Tip: ask for less memory\nsbatch: error: Socket timed out on send/recv operation", 1),
    ],
)
def test_only_a_refusal_of_the_memory_is_followed_by_a_submission_without_it(refusal, tries):
    host = Host({"--mem=9000M": (1, refusal), "sbatch": "Submitted batch job 7\n"})
    if tries == 2:
        assert host.backend.submit(A, REQUEST, {}) == BatchId("7")
    else:
        with pytest.raises(Error, match="Socket timed out"):
            host.backend.submit(A, REQUEST, {})
    assert sum("sbatch" in command for command in host.asked) == tries


def test_more_memory_than_any_node_has_becomes_all_of_a_nodes():
    host = Host({"--mem=500000M": "7\n", "sbatch": (1, "Memory specification can not be satisfied"), "sinfo": SINFO})
    assert host.backend.submit(A, replace(REQUEST, memory_mb=512 << 10), {}) == BatchId("7")


def test_fewer_tasks_than_nodes_are_named():
    (found,) = Slurm().conflicts(replace(REQUEST, nodes=2, options=["-n1"]))
    assert found == "--ntasks=1 makes Slurm allocate fewer nodes than NODES"


@pytest.mark.parametrize(
    ("system", "options", "named"),
    [
        ("slurm", "--account=t --qos long --time-min=5 --nodelist=a -n 8 -c1 --no-requeue --wait-all-nodes=1", ""),
        ("slurm", "--nodes=2 --time 5", "--nodes --time"),
        ("slurm", "-N2 -vt 1:00 -J x -p other", "--nodes --time --job-name --partition"),
        ("slurm", "--arr=1-4 -W --exclusive=user", "--array --wait --exclusive=user"),
        ("pbs", "-A grid -l filesystems=home:lustre -l select=1:mem=2gb -W depend=after:1", ""),
        ("pbs", "-l walltime=1:00:00,mem=2gb -Nx -lselect=2 -q other", "-l -N -q -l -l"),
        ("cobalt", "-A grid --attrs mcdram=cache", ""),
        ("cobalt", "-n2 --time=30 -h", "-n --time -h"),
    ],
)
def test_options_that_clash_with_the_bridges_own_are_named(system, options, named):
    found = BATCH_SYSTEMS[system].conflicts(replace(REQUEST, partition="main", options=options.split()))
    assert [sentence.split()[0] for sentence in found] == named.split()


def test_a_profile_may_choose_the_account_and_the_cluster_but_filters_nothing():
    profile = {"SQUEUE_NEW": 1, "SCANCEL_QOS": 1, "SBATCH_ACCOUNT": 1, "SBATCH_WAIT": 1, "SLURM_CLUSTERS": "beta"}
    host = Host({"sbatch": "7;beta", "--clusters=beta": row(7, "CANCELLED"), "squeue": ""}, **profile, PATH="/bin")
    host.backend.submit(A, REQUEST, {})
    assert host.backend.list([""], {})[A].batch_id == BatchId("7", "beta")
    assert host.backend.cancel(A, BatchId("7", "beta"))
    cleaned = "env -u SCANCEL_QOS -u SLURM_CLUSTERS -u SQUEUE_NEW"
    assert {command.partition(" --")[0] for command in host.asked} == {
        *("env", "env -u SBATCH_WAIT sbatch"),
        *(f"{cleaned} SLURM_TIME_FORMAT=%s squeue", f"{cleaned} scancel"),
    }


def test_a_wrapper_that_exits_127_after_it_has_submitted_is_not_run_again():
    host = Host({"sbatch": (127, "sbatch: line 9: notify: command not found")}, PATH="/bin", SBATCH_WAIT=1)
    with pytest.raises(Error, match="notify"):
        host.backend.submit(A, REQUEST, {})
    assert sum("sbatch" in command for command in host.asked) == 1


def test_a_key_that_refuses_env_is_not_asked_again_and_leaves_the_rest_unknown():
    host = Host({"--format=allocation:%i:%T:%j:end": row(7, "RUNNING")})
    assert [host.backend.list([""], {})[A].state for _ in range(3)] == [BatchState.RUNNING] * 3
    assert (host.backend.partition(REQUEST), host.backend.downtimes(REQUEST)) == (None, None)
    assert sum(command.startswith("env") for command in host.asked) == 1


@pytest.mark.parametrize(
    "answers",
    [
        {"--clusters=alpha": row(7, "REVOKED"), "--clusters=beta": row(7, "RUNNING")},
        {"--clusters=alpha": row(7, "RUNNING"), "--clusters=beta": row(7, "REVOKED")},
        {"--clusters=alpha": row(7, "PENDING"), "--clusters=beta": row(7, "RUNNING")},
        {"--federation": row(7, "RUNNING"), "--clusters=alpha": row(7, "REVOKED"), "--clusters=beta": ""},
    ],
)
def test_a_job_runs_if_any_cluster_of_a_federation_runs_it(answers):
    listing = Host(answers).backend.list(["alpha", "beta"], {})
    assert {name: job.state for name, job in listing.items()} == {A: BatchState.RUNNING}


@pytest.mark.parametrize(
    ("answers", "word"),
    [
        ({"--jobs=7": (1, "slurm_load_jobs error: Invalid job id specified")}, None),
        ({"scontrol": (1, "slurm_load_jobs error: Invalid job id specified")}, None),
        ({"scontrol": "JobId=7 JobName=theirs JobState=RUNNING"}, None),
        ({"--jobs=7": row(7, "PENDING")}, "PENDING"),
        ({"scontrol": f"Quota: 1JobId=7 JobName=ours-{A} JobState=RUNNING Comment=x JobState=FAILED"}, "RUNNING"),
        ({"--jobs=7": (1, "slurm_load_jobs error: Socket timed out")}, NOT_SHOWN),
        ({}, NOT_SHOWN),
    ],
)
def test_a_known_job_is_gone_only_if_slurm_denies_it(answers, word):
    job = Host({**answers, "squeue": ""}).backend.list([""], {A: BatchId("7")}).get(A)
    assert (job and job.word) == word


@pytest.mark.parametrize(
    ("state", "details", "expected"),
    [
        ("PENDING", "N/A@2@2@@cpu=2@N/A@N/A@N/A@ReqNodeNotAvail, Nodes:a@b", {"reason": "ReqNodeNotAvail, Nodes:a@b"}),
        ("PENDING", "Tomorr 14:00@1@1@@cpu=1@N/A@N/A@N/A@None", {"reason": "", "expected_start": 0, "cores": 0}),
        ("RUNNING", "5@2@256@c[1-2]@cpu=256,gres/gpu=8,gres/gpu:a100=8@N/A@N/A@N/A@None", {"cores": 256, "gpus": 8}),
        ("SUSPENDED", "5@2@256@c[1-2]@cpu=256@gres:gpu:4@N/A@N/A@None", {"suspended": True, "nodes": 2, "gpus": 8}),
        ("CANCELLED", "5@1@1@@cpu=1@N/A@N/A@N/A@None", {"cancelled": True, "ran": False, "cores": 0}),
        ("FAILED", "5@1@8@c1@cpu=8@N/A@N/A@N/A@NonZeroExitCode", {"cancelled": False, "ran": True}),
    ],
)
def test_the_details_of_a_job(state, details, expected):
    job = Host({"squeue": row(7, state, details)}).backend.list([""], {})[A]
    assert {name: getattr(job, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("changes", "groups", "seconds"),
    [
        ({}, [NodeGroup(2, 128, 250000, 0, 2), NodeGroup(1, 256, 500000, 0, 2)], 172800),
        ({"options": ["-C", "milan&big"]}, [NodeGroup(1, 256, 500000, 0, 2)], 172800),
        ({"options": ["--exclude=c[02-03]"], "memory_mb": 10**6}, [NodeGroup(1, 128, 250000, 0, 2)], 172800),
        ({"options": ["-pdebug"]}, [NodeGroup(1, 128, 250000, 0, 2)], 1800),
        ({"partition": "debug,gpu"}, [NodeGroup(1, 64, 500000, 4, 2)], 0),
        ({"partition": "debgu"}, [], 0),
    ],
)
def test_the_nodes_that_a_request_could_get(changes, groups, seconds):
    host = Host({"sinfo": SINFO, "config": "DefMemPerCPU            = 1000\n"})
    found = host.backend.partition(replace(REQUEST, **changes))
    assert (found.groups, found.max_seconds) == (groups, seconds)
    assert found.default_memory_mb == sum(1000 * group.cpus for group in groups[:1])


@pytest.mark.parametrize(
    ("reservations", "options", "expected"),
    [
        ([("all", 10, 20, "c[01-03],g1", "MAINT")], "", [("all", 10, 20)]),
        ([("half", 10, 20, "c01", ""), ("gpus", 10, 20, "g1", "MAINT"), ("licence", 1, 9, "(null)", "")], "", []),
        ([("a", 10, 30, "c01", ""), ("b", 20, 40, "c02", ""), ("c", 30, 35, "c01", "")], "", [("a", 20, 35)]),
        ([("ours", 10, 20, "c[01-02]", "MAGNETIC")], "", []),
        ([("ours", 10, 20, "c[01-02]", "")], "--reservation=ours", [("the end of ours", 20, 20 + slurm_nodes.YEAR)]),
    ],
)
def test_reservations_that_leave_too_few_nodes_are_downtimes(reservations, options, expected):
    line = "ReservationName={} StartTime={} EndTime={} Nodes={} Flags={} Users=grid\n"
    shown = "".join(line.format(*reservation) for reservation in reservations)
    host = Host({"sinfo": SINFO, "reservation": shown}, PATH="/bin", USER="grid")
    assert host.backend.downtimes(replace(REQUEST, options=options.split())) == [Downtime(*one) for one in expected]


def test_a_renamed_job_is_known_by_what_is_left_of_its_name_or_by_its_folder_without_scontrol():
    assert Host({"squeue": row(7, "RUNNING").replace("ours-", "grid_ours-")}).backend.list([""], {}).keys() == {A}
    host = Host({"--jobs=7": f"allocation:7:RUNNING:grid:end:/d/{A}\n", "squeue": ""})
    assert host.backend.list([""], {A: BatchId("7")})[A].state is BatchState.RUNNING
