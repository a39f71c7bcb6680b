"""What returns from a job that fails, makes checkpoints or has scripts is the same on both kinds of slot."""

import pytest
from differential import MAKE_TREE, STEPS, TREE, Case, compare, submit

pytestmark = pytest.mark.both_series

FAIL = "echo o; echo e >&2; mkdir -p res; echo bad | tee top.txt new res/a >/dev/null; exit 2"
ONLY_SUCCESS = "success_exit_code = 0\nmax_retries = 0\n"
SCRIPT = {"script": '#!/bin/sh\necho unseen; echo "$# $1 $OWN,$JOBS,$_CONDOR_MAINJOB_EXIT_CODE" >>trace; exit $2\n'}

CASES = {
    "a core file beside named outputs": Case(
        "touch x y; kill -ABRT $$", "coresize = -1\ntransfer_output_files = x", ad={"JobCoreDumped": True}
    ),
    "room for a core file, and none": Case("touch x y", "coresize = 9000000\ntransfer_output_files = x"),
    "links that lead nowhere in an output folder": Case(
        f"{MAKE_TREE}; ln -s nowhere res/dangling; ln -s loop res/loop; ln -s ../top res/link",
        "transfer_output_files = res",
        expect={"res/link": "top"},
    ),
    "a closed folder in an output folder": Case(f"{MAKE_TREE}; chmod 0 res/sub", "transfer_output_files = res"),
    "an unreadable output": Case(
        "echo o | tee a b c; chmod 0 b; exit 3",
        expect={"out": "o", "c": "o"},
        ad={"HoldReasonCode": 12, "HoldReasonSubCode": 13, "ExitCode": 3},
        reason="/b: (errno 13)",
    ),
    "links to folders": Case(
        f"{MAKE_TREE}; echo o; ln -s sub res/link; ln -s res named; ln -s res/sub entered",
        "transfer_output_files = named, res, entered/, top",
        expect={"out": "o", "res/a": "a", "b": "b"},
        ad={"HoldReasonCode": 12, "HoldReasonSubCode": 21},
    ),
    "success_exit_code that is met": Case(FAIL, "success_exit_code = 2", TREE, {"top.txt": "bad"}, {"ExitCode": 2}),
    "failure with success_exit_code": Case(FAIL, ONLY_SUCCESS, TREE, {"top.txt": "top"}, {"ExitCode": 2}),
    "failure with ON_SUCCESS and named outputs": Case(
        FAIL,
        ONLY_SUCCESS + "when_to_transfer_output = ON_SUCCESS\ntransfer_input_files = top.txt\n"
        "transfer_output_files = top.txt, res/, res/a, absent",
        TREE,
        {"top.txt": "top"},
        {"ExitCode": 2},
    ),
    "failure with FailureFiles": Case(
        FAIL,
        ONLY_SUCCESS + 'transfer_output_files = top.txt\n+FailureFiles = "new"',
        TREE,
        {"top.txt": "top", "new": "bad", "out": "o"},
        {"ExitCode": 2},
    ),
    "named checkpoint files": Case(
        STEPS,
        "checkpoint_exit_code = 85\ntransfer_checkpoint_files = state, work\ntransfer_input_files = data/a.txt\n"
        'transfer_output_remaps = "result = data/renamed"',
        TREE,
        {"data/renamed": "r", "junk0": ""},
    ),
    "named checkpoint files and outputs": Case(
        STEPS,
        "checkpoint_exit_code = 85\ntransfer_checkpoint_files = state, work\ntransfer_output_files = result, work/n",
        expect={"n": "2"},
    ),
    "a missing checkpoint file": Case(
        STEPS,
        "checkpoint_exit_code = 85\ntransfer_checkpoint_files = state, absent",
        ad={"HoldReasonCode": 36},
        hold_on_23=(21, 36),
        reason="'absent' is missing",
    ),
    "PreCmd and PostCmd": Case(
        "echo job >>trace; exit 3",
        'transfer_input_files = script\nenvironment = JOBS=1\n+PreCmd = "script"\n+PreArguments = "\'p re\' 1"\n'
        '+PreEnvironment = "OWN=1"\n+PostCmd = "script"\n+PostArgs = "post 2"',
        SCRIPT,
        {"trace": "2 p re 1,,\njob\n2 post ,,3\n"},
        {"ExitCode": 3, "PostExitCode": 2},
    ),
    **{
        f"a {name}Cmd that fails": Case(
            "echo o",
            f'transfer_input_files = script\n+{name}Cmd = "script"\n+{name}Args = "x 1"\n+Success{name}ExitCode = 0',
            SCRIPT,
            ad={"HoldReasonCode": code},
            hold_on_23=(21, code),
            reason=f"{name} script failed",
        )
        for name, code in (("Pre", 43), ("Post", 44))
    },
    "output over max_transfer_output_mb": Case(
        "head -c 3M /dev/zero >big", "max_transfer_output_mb = 1\noutput =\nerror =", ad={"HoldReasonCode": 33}
    ),
    "a deferred start, and encrypted files": Case(
        "cp top.txt made",
        "deferral_time = QDate + 5\ndeferral_window = 600\ntransfer_input_files = top.txt\n"
        "encrypt_input_files = top.txt\nencrypt_output_files = made",
        TREE,
        {"made": "top"},
    ),
    "streamed stdin": Case(
        "cksum; touch made",
        "input = data/big one\nstream_input = true",
        {"data/big one": "line\n" * 500000},
        {"out": " 2500000"},
    ),
}


@pytest.fixture(scope="module")
def runs(request, pool):
    """Submits all selected cases at once. The first node has the oldest Python."""
    pool.ap.write("/etc/condor/config.d/31-scripts.conf", "STARTER_ALLOW_JOB_PRE_AND_POST_CMD = true\n")
    pool.settle()
    selected = {item.callspec.params["name"] for item in request.session.items if item.module is request.module}
    yield {name: [submit(pool, CASES[name], node) for node in ("", "cn1")] for name in sorted(selected)}
    pool.ap.attempt("condor_rm", "-all")
    pool.ap.path("/etc/condor/config.d/31-scripts.conf").unlink()


@pytest.mark.parametrize("name", CASES)
def test_a_job_ends_as_on_an_ordinary_slot(runs, series, name):
    ordinary, split = runs[name]
    compare(CASES[name], ordinary, {"cn1": split}, series)
