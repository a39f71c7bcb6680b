import subprocess
from dataclasses import replace

import pytest

from condor_hooks.backends import AllocationRequest, BatchId, BatchState
from condor_hooks.backends.batch import BatchBackend, BatchJob, batch_script
from condor_hooks.backends.registry import BATCH_SYSTEMS
from condor_hooks.common.errors import Error

JOB, REQUEST = BatchJob("condor-0123abcd", "/d", "/d/script", "/d/log"), AllocationRequest(2, 90, cpus=48)
ID = "uid=2000(grid01) gid=2000(grid) groups=2000(grid)\n"
PBS_TABLE = (
    "\nserver:\n\nJob ID   Username Queue Jobname  SessID NDS TSK Memory Time  S Time\n-------- --------\n"
    "11.serv* grid01   workq condor-0* 4711   1   8    --   48:00 R 00:01\n"
    "12.serv* grid01   workq condor-0*  --    1   8    --   48:00 Q  --\n"
)
PBS_JOB = (
    "Job Id: {}.server.example\n    Job_Name = ours-0000000{}\n    Job_Owner = grid01@login\n"
    "    resources_used.cput = 00:00:01\n    job_state = {}\n    queue = workq\n"
    '    Variable_List = PBS_O_HOME=/home/grid01,PS1="\\u@\\h",\n\tjob_state = F\n\n'
)
COBALT_JOB = "JobID: {}\n    JobName : ours-0000000{}\n    State   : {}\n\n"
# What each system prints for a running and a pending allocation.
LISTINGS = {
    "slurm": {"squeue": "allocation:11:RUNNING:ours-00000001:end\nallocation:12:PENDING:ours-00000002:end\n"},
    "pbs": {"qstat -w": PBS_TABLE, "qstat -f": PBS_JOB.format(11, 1, "R") + PBS_JOB.format(12, 2, "Q")},
    "cobalt": {"qstat": COBALT_JOB.format(11, 1, "running") + COBALT_JOB.format(12, 2, "queued")},
}
NOISE = ["", "Welcome to Cluster3\n", "Quota: 4711", "2026\n12.5 TB are free, of 20 TB\n", "\x1b[1mHi\x1b[0m\r\n"]


class Host:
    def __init__(self, outputs, before="", after=""):
        self.outputs, self.before, self.after, self.asked = {"id": ID, "env": "", **outputs}, before, after, []

    def run(self, argv):
        self.asked.append(argv)
        found = next(output for start, output in self.outputs.items() if " ".join(argv).startswith(start))
        status, text = found if isinstance(found, tuple) else (0, found)
        return subprocess.CompletedProcess(argv, status, self.before + text + self.after, "")


def listing(system, host, clusters=("",)):
    backend = BatchBackend(BATCH_SYSTEMS[system], host, None, "/d")
    backend.prefix = "ours-"
    found = backend.list(clusters, {})
    return {name[-1]: (one.batch_id.id.partition(".")[0], one.state) for name, one in found.items()}


@pytest.mark.parametrize(
    ("system", "output", "expected"),
    [
        ("slurm", "Submitted batch job 4711\n", BatchId("4711")),
        ("slurm", "Welcome to Cluster3\nsbatch: warning: 2 days left\n4711\n", BatchId("4711")),
        ("slurm", "2026\nQuota: 99Submitted batch job 4711\n7\n", BatchId("4711")),
        ("slurm", "4711;alpha\n", BatchId("4711", "alpha")),
        ("slurm", "Submitted batch job 4711 on cluster alpha\n", BatchId("4711", "alpha")),
        ("slurm", "Welcome to Cluster3\n", None),
        ("slurm", "2026\n4711\n", None),
        ("pbs", "Welcome to Cluster3\n12.5\n4711.pbs-01.example\n", BatchId("4711.pbs-01.example")),
        ("cobalt", 'Job routed to queue "default".\nMemory mode set to cache quad\n4711\n', BatchId("4711")),
        ("cobalt", "2026\n4711\n", None),
    ],
)
def test_the_id_is_found_or_not_guessed(system, output, expected):
    assert BATCH_SYSTEMS[system].submitted_id(output) == expected


@pytest.mark.parametrize("noise", NOISE)
@pytest.mark.parametrize("system", LISTINGS)
def test_what_is_printed_around_a_listing_changes_nothing(system, noise):
    host = Host(LISTINGS[system], noise, noise)
    assert listing(system, host) == {"1": ("11", BatchState.RUNNING), "2": ("12", BatchState.PENDING)}


@pytest.mark.parametrize("system", LISTINGS)
def test_a_listing_that_is_cut_anywhere_has_nothing_wrong_in_it(system):
    *others, (command, whole) = LISTINGS[system].items()
    truth = listing(system, Host(LISTINGS[system]))
    for length in range(len(whole)):
        assert listing(system, Host({**dict(others), command: whole[:length]})).items() <= truth.items()


@pytest.mark.parametrize(
    ("word", "state"),
    [
        ("RD", BatchState.PENDING),
        ("R", BatchState.RUNNING),
        ("CANCELLED by 1234", BatchState.ENDED),
        ("TIMEOUT", BatchState.ENDED),
        ("NEVER_SEEN", BatchState.UNKNOWN),
    ],
)
def test_slurms_states(word, state):
    assert listing("slurm", Host({"squeue": f"allocation:11:{word}:ours-00000001:end\n"})) == {"1": ("11", state)}


def test_a_listing_names_no_id_that_slurm_may_have_forgotten_so_any_failure_is_unknown():
    host = Host({"squeue": (1, "slurm_load_jobs error: Invalid job id specified")})
    with pytest.raises(Error, match="squeue exited 1"):
        listing("slurm", host)
    assert "--me" in host.asked[-1] and not any(word.startswith(("-j", "--job")) for word in host.asked[-1])


def test_a_pbs_job_that_has_just_finished_hides_no_other_but_another_failure_is_unknown():
    rest = PBS_JOB.format(12, 2, "Q")
    assert listing("pbs", Host({"qstat -w": PBS_TABLE, "qstat -f": (35, rest)})) == {"2": ("12", BatchState.PENDING)}
    with pytest.raises(Error, match="qstat exited 2"):
        listing("pbs", Host({"qstat -w": PBS_TABLE, "qstat -f": (2, rest)}))


def test_a_local_allocation_is_found_among_the_accounts_processes():
    processes = "    PID COMMAND\n1234567 /bin/sh /d 7/allocation.sh allocation:ours-00000001:end\n     99 sleep 1\n"
    assert listing("local", Host({"ps": processes}, "Quota: 4711")) == {"1": ("1234567", BatchState.RUNNING)}


@pytest.mark.parametrize("system", BATCH_SYSTEMS)
def test_commands_need_no_quoting_so_a_restricted_key_can_run_them(system):
    host = Host({**LISTINGS.get(system, {}), "ps": ""})
    listing(system, host)
    commands = [
        *host.asked,
        *BATCH_SYSTEMS[system].submit_commands(JOB, REQUEST),
        BATCH_SYSTEMS[system].cancel_command(BatchId("1")),
    ]
    assert not {*"".join(word for argv in commands for word in argv)} & {*" '\"$&|;<>()`*?\\"}


def test_a_sites_options_cannot_change_the_name_by_which_an_allocation_is_found():
    request = replace(REQUEST, options=["--job-name=theirs"], cluster="alpha", gpus=4)
    (argv,) = BATCH_SYSTEMS["slurm"].submit_commands(JOB, request)
    assert argv.index("--job-name=theirs") < argv.index("--job-name=condor-0123abcd") < argv.index("/d/script")
    assert {"--time=2", "--clusters=alpha", "--gres=gpu:4"} <= {*argv}


def test_a_sites_own_select_takes_the_place_of_ours():
    (ours,) = BATCH_SYSTEMS["pbs"].submit_commands(JOB, REQUEST)
    (theirs,) = BATCH_SYSTEMS["pbs"].submit_commands(JOB, replace(REQUEST, options=["-l", "select=2:system=x"]))
    assert [word for word in ours if "select" in word] == ["select=2:ncpus=48"] and "walltime=00:01:30" in ours
    assert [word for word in theirs if "select" in word] == ["select=2:system=x"]


def test_a_sites_launcher_gets_the_node_count_and_the_command_as_it_is():
    text = batch_script(
        BATCH_SYSTEMS["slurm"], JOB, replace(REQUEST, launcher="printf [%s] $NODES"), ["/a b/python", "$HOME", "it's"]
    )
    assert subprocess.run(["sh"], input=text, capture_output=True).stdout == b"[2][/a b/python][$HOME][it's]"


def test_allocations_have_the_names_by_which_the_release_knew_them():
    assert BatchBackend(BATCH_SYSTEMS["slurm"], None, None, "/d").prefix == "condor-4823e769-"
