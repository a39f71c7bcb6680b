"""Each job runs on an ordinary slot and on both nodes, and the user must see no difference."""

import pytest
from apps import copy_htcondor
from differential import MAKE_TREE, STEPS, TREE, Case, compare, submit

SHOW_ARGUMENTS = 'printf "[%s]\\n" "$@"'
SHOW_TREE = (
    "find . -mindepth 1 ! -name '.*' ! -name '_condor_*' -printf '%p %y %m\\n' | sort\n"
    "cat $(find . -name '*.txt' | sort)"
)
ODD_NAMES = ["with space", "quo'te", 'dou"ble', "$HOME", "st*r", "-rf", "naïve-名前"]
# These name the bridge's or the machine's processes and tools.
NOT_COMPARABLE = "_CONDOR_ANCESTOR|_CONDOR_BIN|^PATH="
ONLY_SET = "_CONDOR_SLOT=slot1_|HOME=|CONDOR_STARTER_PID=|_CONDOR_CHIRP_CONFIG="
NODES = ("cn1", "cn2")
LIMITS = "ulimit -Ss; ulimit -Sc; ulimit -Hc; ulimit -Sd; ulimit -St"
SHOW_ENVIRONMENT = f"env | grep -Ev '{NOT_COMPARABLE}' | sort | sed -E \"s|$PWD|SCRATCH|; s/^({ONLY_SET}).*/\\1/\""


CASES = {
    "exit 0": Case("echo fine", expect={"out": "fine"}),
    "exit 1": Case("exit 1", ad={"ExitCode": 1}),
    "exit 255": Case("exit 255", ad={"ExitCode": 255}),
    "exit 143 is no signal": Case("exit 143", ad={"ExitCode": 143, "ExitBySignal": False}),
    "SIGTERM": Case("echo last words; kill -TERM $$", ad={"ExitSignal": 15}, expect={"out": "last words"}),
    "SIGKILL": Case("kill -KILL $$", ad={"ExitSignal": 9}),
    "SIGSEGV": Case("kill -SEGV $$", ad={"ExitSignal": 11, "ExitBySignal": True}),
    "process state": Case(
        "umask; ulimit -c; grep -E 'SigBlk' /proc/self/status; ls /proc/self/fd", expect={"out": "0022"}
    ),
    "old arguments": Case(
        SHOW_ARGUMENTS, r"""arguments = one   \"two\" it's back\slash *""", expect={"out": '["two"]'}
    ),
    "new arguments": Case(
        SHOW_ARGUMENTS,
        r"""arguments = "one 'two words' '' ""q"" 'it''s' a'b c'd $HOME ; é back\slash end\" """,
        expect={"out": '[two words]\n[]\n["q"]\n[it\'s]\n[ab cd]'},
    ),
    "arguments as an expression": Case(SHOW_ARGUMENTS, '+Arguments = strcat("n ", 1 + 2)', expect={"out": "[3]"}),
    "old environment": Case(
        'echo "[$A][$B][$C]"', "environment = A=1 2;B=x=y;C='q'", expect={"out": "[1 2][x=y]['q']"}
    ),
    "new environment": Case(
        'echo "[$A][$B][$C][${D-unset}][$E]"',
        """environment = "A='1 2' B=""q"" C='it''s;' D='' E=é" """,
        expect={"out": '[1 2]["q"][it\'s;][][é]'},
    ),
    "variables that HTCondor sets": Case(SHOW_ENVIRONMENT, "request_cpus = 2", expect={"out": "OMP_NUM_THREADS=2"}),
    "the job's own thread count and TMPDIR": Case(
        'echo $OMP_NUM_THREADS $GOMAXPROCS; test "$TMPDIR" = "$PWD"',
        'environment = "OMP_NUM_THREADS=7 TMPDIR=/nowhere"',
        expect={"out": "7 1"},
    ),
    "the scratch directory in a variable": Case('test "$X" = "$PWD/x"', 'environment = "X=$$(CondorScratchDir)/x"'),
    "ads": Case(
        'grep -E "^(Answer|Owner) " $_CONDOR_JOB_AD | sort; grep "^Cpus " $_CONDOR_MACHINE_AD\n'
        'grep -qx "Iwd = \\"$PWD\\"" $_CONDOR_JOB_AD',
        "+Answer = 42\nrequest_cpus = 3",
        expect={"out": 'Answer = 42\nOwner = "alice"\nCpus = 3'},
    ),
    "proxy": Case(
        'echo "${X509_USER_PROXY#$PWD}"; stat -c %a "$X509_USER_PROXY"\n'
        'openssl x509 -noout -issuer <"$X509_USER_PROXY"',
        "x509userproxy = ../proxy.pem",
        expect={"out": "/proxy.pem\n600\nissuer=CN=alice"},
    ),
    "tokens": Case(
        'echo "${_CONDOR_CREDS#$PWD}"; cd "$_CONDOR_CREDS"; stat -c "%n %a" *; cat demo.use',
        "use_oauth_services = demo",
        expect={"out": "/.condor_creds\n"},
    ),
    "stdin": Case("tr a-z A-Z", "input = data/a.txt", TREE, expect={"out": "A\n"}),
    "no stdin": Case("wc -c", expect={"out": "0"}),
    "stdout and stderr apart": Case("echo o; echo e >&2", expect={"out": "o", "err": "e"}),
    "stdout and stderr in one file": Case("echo 1; echo 2 >&2; echo 3", "error = out", expect={"out": "1\n2\n3"}),
    "stdout in a folder, and no stderr": Case("echo o; echo e >&2", "output = data/o\nerror =", TREE, {"data/o": "o"}),
    "binary stdout": Case("head -c 3000000 /dev/zero | tr '\\0' '\\377'; echo end", expect={"out": "end"}),
    "streamed": Case(
        "seq 5000; sleep 7; echo last; echo e >&2",
        "stream_output = true\nstream_error = true\noutput = data/o",
        TREE,
        {"data/o": "5000\nlast", "err": "e"},
    ),
    "streamed, with named outputs": Case(
        "echo 1; echo 2 >&2; touch x", "stream_output = true\ntransfer_output_files = x", expect={"out": "1\n"}
    ),
    "input files": Case(SHOW_TREE, "transfer_input_files = top.txt, data/sub/b.txt", TREE, {"out": "./b.txt f"}),
    "files with the names that the hook uses": Case(
        "cat .condor_hooks .worker_stdout; echo changed | tee -a .condor_hooks >>.worker_stdout",
        "transfer_input_files = .condor_hooks, .worker_stdout",
        {".condor_hooks": "one\n", ".worker_stdout": "two\n"},
        {"out": "one\ntwo", ".condor_hooks": "changed", ".worker_stdout": "changed"},
    ),
    "output folders with those names": Case(
        "mkdir .condor_hooks .worker_stdout; echo a | tee .condor_hooks/a .worker_stdout/a",
        "transfer_output_files = .condor_hooks, .worker_stdout",
        expect={".condor_hooks/a": "a", ".worker_stdout/a": "a"},
    ),
    "input folder": Case(SHOW_TREE, "transfer_input_files = data", TREE, {"out": "./data/sub/b.txt f"}),
    "input folder's content": Case(SHOW_TREE, "transfer_input_files = data/", TREE, {"out": "./sub/b.txt f"}),
    "input with relative paths kept": Case(
        SHOW_TREE,
        "transfer_input_files = data/sub/b.txt\npreserve_relative_paths = true",
        TREE,
        {"out": "./data/sub d"},
    ),
    "input by absolute path and by link": Case(
        "cat debian_version link",
        "transfer_input_files = /etc/debian_version, link",
        TREE,
        {"out": "top"},
        setup="ln -s top.txt link",
    ),
    "input by URL": Case("cat served", "transfer_input_files = http://ap:8000/served", expect={"out": "from afar"}),
    "input modes": Case(
        SHOW_TREE,
        "transfer_input_files = top.txt, data",
        TREE,
        {"out": "./top.txt f 400"},
        setup="chmod 400 top.txt; chmod 751 data/a.txt; chmod 750 data/sub; mkdir data/empty",
    ),
    "odd input and output names": Case(
        'for f in odd/*; do cp "./$f" "./${f#odd/}"; done; printf x >$\'bad\\xff\'',
        "transfer_input_files = odd",
        {f"odd/{name}": name for name in ODD_NAMES},
        {name: name for name in ODD_NAMES},
    ),
    "new and changed files return, folders do not": Case(
        f"{MAKE_TREE}; echo TOP >top.txt; rm a.txt; echo h >.hidden\n"
        "ln -s top link; ln -s nowhere dangling; touch empty",
        "transfer_input_files = top.txt, data/a.txt, data/sub/b.txt",
        TREE,
        {"top.txt": "TOP", "link": "top", ".hidden": "h"},
    ),
    "output files": Case(MAKE_TREE, "transfer_output_files = top, res/sub/b", expect={"b": "b"}),
    "output folder": Case(MAKE_TREE, "transfer_output_files = res", expect={"res/sub/b": "b"}),
    "output folder's content": Case(MAKE_TREE, "transfer_output_files = ./res/", expect={"sub/b": "b"}),
    "output with relative paths kept": Case(
        MAKE_TREE, "transfer_output_files = res/sub/b\npreserve_relative_paths = true", expect={"res/sub/b": "b"}
    ),
    "output into an input folder": Case(
        "rm data/a.txt; echo c >data/c; mv data/sub/b.txt data/sub/moved",
        "transfer_input_files = data\ntransfer_output_files = data/",
        TREE,
        {"c": "c", "sub/moved": "b"},
    ),
    "output that is an unchanged input": Case(
        "true", "transfer_input_files = data/a.txt\ntransfer_output_files = a.txt", TREE, {"a.txt": "a"}
    ),
    "the whole scratch directory": Case(MAKE_TREE, "transfer_output_files = ./", expect={"res/sub/b": "b"}),
    "output remaps": Case(
        MAKE_TREE, 'transfer_output_remaps = "top = data/renamed; other = else"', TREE, {"data/renamed": "top"}
    ),
    "no output files": Case(f"{MAKE_TREE}; echo o", 'transfer_output_files = ""', expect={"out": "o"}),
    "output modes": Case("echo x | tee a b c; chmod 755 a; chmod 400 b; chmod 660 c", expect={"b": "x"}),
    "missing output": Case("true", "transfer_output_files = absent", ad={"HoldReasonCode": 12}, reason="absent"),
    "output that was an input and is gone": Case(
        "rm top.txt",
        "transfer_input_files = top.txt\ntransfer_output_files = top.txt",
        TREE,
        ad={"HoldReasonCode": 12},
        reason="top.txt",
    ),
    "output of a failed job": Case("touch x; exit 2", "when_to_transfer_output = ON_EXIT", ad={"ExitCode": 2}),
    "retries": Case("exit 4", "max_retries = 1", ad={"ExitCode": 4, "NumJobCompletions": 2}),
    "a program that is already there": Case(
        "", "executable = /bin/echo\ntransfer_executable = false\narguments = hi", expect={"out": "hi"}
    ),
    "a program that lacks its execute bit": Case("echo ran", expect={"out": "ran"}, setup="chmod 644 job.sh"),
    "a child that outlives the job": Case("setsid sleep 600 & echo left", expect={"out": "left"}),
    "a program that is not there": Case(
        "",
        "executable = /no/such/program\ntransfer_executable = false",
        ad={"HoldReasonCode": 6, "HoldReasonSubCode": 2},
        hold_on_23=(6, 0),
        reason="'/no/such/program': (errno=2: 'No such file or directory')",
    ),
    "an interpreter that is not there": Case(
        "",
        files={"job.sh": "#!/no/such/shell\n"},
        ad={"HoldReasonCode": 6},
        hold_on_23=(6, 0),
        reason="no interpreter '/no/such/shell'",
    ),
    "a program in no known format": Case(
        "",
        files={"job.sh": "\x7fELF nonsense"},
        ad={"HoldReasonCode": 6},
        hold_on_23=(6, 0),
        reason="Exec format error",
    ),
    "limits": Case(LIMITS, expect={"out": "unlimited\n0\n0\n"}),
    "limits that the job sets": Case(LIMITS, "stack_size = 30720000\ncoresize = 2048", expect={"out": "30000\n2\n2\n"}),
    "a core file": Case("kill -SEGV $$", "coresize = 9000000", expect={"core.JOB": "ELF"}, ad={"JobCoreDumped": True}),
    "checkpoints": Case(STEPS, "checkpoint_exit_code = 85", expect={"out": "run 0\nrun 1\nrun 2\n"}),
}


@pytest.fixture(scope="module")
def web(pool):
    pool.ap.write("/srv/served", "from afar\n")
    pool.ap.shell("busybox httpd -p 8000 -h /srv")
    yield
    pool.ap.kill("TERM", pool.ap.pids("^busybox httpd"))


@pytest.fixture(
    scope="module",
    params=[
        pytest.param("plain", marks=pytest.mark.both_series),
        pytest.param("prologue and starter", marks=pytest.mark.both_series(release=True)),
    ],
)
def runs(request, pool, credentials, web):
    """Submits all selected cases at once."""
    if request.param != "plain":
        pool.configure(PROLOGUE="echo noise", NODE_STARTER=f"{copy_htcondor(pool)}/condor_starter")
    pool.settle()
    selected = {item.callspec.params["name"] for item in request.session.items if item.module is request.module}
    submitted = {(name, node): submit(pool, CASES[name], node) for name in sorted(selected) for node in ("", *NODES)}
    yield submitted
    pool.ap.attempt("condor_rm", "-all")
    pool.configure()


@pytest.mark.parametrize("name", CASES)
def test_a_split_slot_behaves_like_an_ordinary_one(runs, series, name):
    compare(CASES[name], runs[name, ""], {node: runs[name, node] for node in NODES}, series)
