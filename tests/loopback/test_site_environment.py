"""The account's login profile, SETUP, PROLOGUE and SCRATCH. A shell function stands in for Lmod here."""

import contextlib
import threading

import pytest
from processes import wait_for, write_program

from condor_hooks.backends.commands import Commands
from condor_hooks.backends.slurm import Slurm
from condor_hooks.common.environment import SETUP_FAILED
from condor_hooks.services.commands import CopyCommands
from condor_hooks.ssh.link import Link
from condor_hooks.ssh.login import Access, Login
from condor_hooks.ssh.site_shell import SiteShell

# Like Environment Modules, it does nothing for a module that counts as loaded.
PROFILE = """
echo Welcome; echo 'Your quota is 93% full' >&2; set -- other arguments
export PATH=/usr/bin:/bin:{apps}/default MODULEPATH={apps}
module() {{
    [ -d "$MODULEPATH/$2" ] || {{ echo "The following module is unknown: $2" >&2; return 1; }}
    [[ :$LOADEDMODULES: = *:$2:* ]] && return
    export LOADEDMODULES=$LOADEDMODULES:$2 PATH=$MODULEPATH/$2:$PATH "${{2^^}}_ROOT=$MODULEPATH/$2"
}}
"""


@pytest.fixture
def apps(sshd, short_tmp_path):
    folder = short_tmp_path / "apps"
    for name in ("default", "slurm", "python", "apptainer"):
        (folder / name).mkdir(parents=True)
    (sshd.home / ".bash_profile").write_text(PROFILE.format(apps=folder))
    return folder


@pytest.fixture
def link(sshd, short_tmp_path):
    with contextlib.closing(Link("test", Login(Access("T", [sshd.host], sshd.options, 30), short_tmp_path))) as link:
        yield link


@pytest.fixture
def centre(bridge, apps):
    """Its only Python is in a module."""
    write_program(apps / "python/sitepython", f'#!/bin/sh\nexec {bridge.node_python()} "$@"\n')
    bridge.knobs.update(PYTHON="sitepython", BINDS=f"{bridge.knobs['BINDS']}, {apps}:{apps}:ro")
    return bridge


@pytest.mark.parametrize("before", [[], ["env", "-u", "X"], ["timeout", "9"]])
def test_a_command_that_only_a_login_shell_has_runs_once_with_its_own_arguments_and_output(link, apps, before):
    write_program(apps / "default/sbatch", f'#!/bin/sh\necho >>{apps}/runs; printf "%s|" "$@"; echo no >&2; exit 3\n')
    shell = SiteShell(link, "")
    for runs in (1, 2):
        done = shell.run([*before, "sbatch", "a b", "$HOME", ""])
        assert (done.returncode, done.stdout, done.stderr) == (3, "a b|$HOME||", "no\n")
        assert (apps / "runs").read_text() == "\n" * runs


def test_a_command_that_is_found_gets_no_login_shell_even_if_a_part_of_it_is_not(link, apps, sshd):
    write_program(sshd.bin / "sbatch", f'#!/bin/sh\necho "$MODULEPATH" >>{apps}/runs; absent-notifier\n')
    assert (SiteShell(link, "").run(["sbatch"]).returncode, (apps / "runs").read_text()) == (127, "\n")


def test_the_filters_of_a_login_shell_are_removed_once_a_batch_command_needs_that_shell(link, apps, sshd):
    with (sshd.home / ".bash_profile").open("a") as profile:
        profile.write("export SCANCEL_PARTITION=other\n")
    for program in ("squeue", "scancel"):
        write_program(apps / "default" / program, '#!/bin/sh\necho "$SCANCEL_PARTITION"\n')
    run = Commands(SiteShell(link, ""), Slurm.environment)
    run("squeue")
    run.forget_environment()
    assert (run("squeue"), run("scancel")) == ("\n", "\n")


@pytest.mark.parametrize("habit", ["a banner", "a module"])
def test_rsync_copies_through_a_banner_and_from_behind_a_module(link, apps, sshd, short_tmp_path, habit):
    if habit == "a banner":
        write_program(sshd.bin / "chatty", '#!/bin/sh\necho Welcome; printf 2026; eval "$SSH_ORIGINAL_COMMAND"\n')
        sshd.configure(f"ForceCommand {sshd.bin}/chatty")
    else:
        write_program(sshd.bin / "rsync", "#!/bin/sh\necho 'bash: rsync: command not found' >&2; exit 127\n")
        (apps / "slurm/rsync").symlink_to("/usr/bin/rsync")
    login = Login(Access("T", [sshd.host], sshd.options, 30, setup="module load slurm"), short_tmp_path)
    (apps / "source").write_bytes(bytes(range(256)) * 4000)
    with contextlib.closing(CopyCommands("copy", login, link, threading.Lock())) as commands:
        for name in ("first copy", "second"):
            commands.rsync([], f"{apps}/source", f"{apps}/{name}")
            assert (apps / name).read_bytes() == (apps / "source").read_bytes()


def test_an_account_whose_shell_is_tcsh(link, apps, sshd, short_tmp_path):
    write_program(sshd.bin / "account", '#!/bin/sh\nexec tcsh -c "$SSH_ORIGINAL_COMMAND"\n')
    sshd.configure(f"ForceCommand {sshd.bin}/account")
    (sshd.home / ".cshrc").write_text("echo Welcome\n")
    for folder, name in ((sshd.bin, "squeue"), (apps / "default", "sbatch")):
        write_program(folder / name, '#!/bin/sh\nprintf "%s|" "$@"\n')
    words = ["--constraint=!big", "!", "a  b", "$HOME", "it's!", "`id`", "{a,b}", "~", "*", "\\001", ""]
    assert SiteShell(link, "").run(["squeue", *words]).stdout == "Welcome\n" + "|".join([*words, ""])
    assert SiteShell(link, "").run(["sbatch", *words]).stdout == "|".join([*words, ""])
    assert SiteShell(link, "true").run(["sbatch", "two\nlines"]).stdout == "two\nlines|"
    login = Login(Access("T", [sshd.host], sshd.options, 30), short_tmp_path)
    with contextlib.closing(CopyCommands("copy", login, link, threading.Lock())) as commands:
        commands.rsync([], f"{apps}/default/sbatch", f"{apps}/a copy!")
    assert (apps / "a copy!").read_bytes() == (apps / "default/sbatch").read_bytes()


def test_a_command_that_exists_nowhere_is_named(link, apps):
    done = SiteShell(link, "").run(["absent"])
    assert done.returncode == 127 and "absent: command not found" in done.stderr


def test_a_key_that_may_start_no_shell_gets_the_plain_commands_answer(link, apps, sshd):
    write_program(sshd.bin / "only", "#!/bin/sh\ncase $SSH_ORIGINAL_COMMAND in s*) exec $SSH_ORIGINAL_COMMAND; esac\n")
    sshd.configure(f"ForceCommand {sshd.bin}/only")
    assert SiteShell(link, "").run(["sbatch"]).returncode == 127
    assert "no login shell could be started" in SiteShell(link, "true").run(["sbatch"]).stderr


@pytest.mark.parametrize(
    "setup", ["module load slurm", "echo hi # a comment\nmodule load slurm; cat", "f=slurm\nmodule load $f"]
)
def test_setup_is_typed_as_at_a_prompt(link, apps, setup):
    write_program(apps / "slurm/squeue", '#!/bin/sh\necho "$SLURM_ROOT"\n')
    assert SiteShell(link, setup).run(["squeue"]).stdout == f"{apps}/slurm\n"


@pytest.mark.parametrize(
    ("setup", "said"), [("module load nope\ntrue", "unknown: nope"), ("exit 0", "status 0"), ("echo 'a", "EOF")]
)
def test_a_setup_that_fails_is_named_and_stops_only_the_commands_that_need_it(link, apps, setup, said):
    shell = SiteShell(link, setup)
    done = shell.run(["touch", f"{apps}/ran"])
    assert done.returncode == SETUP_FAILED and said in done.stderr and "SETUP has failed" in done.stderr
    assert "quota" not in done.stderr and not (apps / "ran").exists()
    assert shell.run(["ls", str(apps)]).returncode == 0


def test_setup_gives_the_agent_its_python_and_jobs_nothing(centre):
    centre.start(SETUP="module load python\nexport PYTHONHOME=/nowhere")
    assert centre.submit('echo "$PYTHON_ROOT,$PYTHONHOME"; env | grep HOOKS_[CSW]').wait().read() == ",\n"


def test_a_prologue_gives_jobs_the_whole_of_a_module_that_setup_has_loaded_too(centre, apps):
    centre.start(SETUP="module load python\nexport PROJECT=p", PROLOGUE="module load python\nexport MINE=$PROJECT")
    job = centre.submit('echo "$PYTHON_ROOT,$MINE,$PROJECT"; command -v sitepython').wait()
    assert job.read() == f"{apps}/python,p,\n{apps}/python/sitepython\n"


def test_a_prologue_gives_jobs_the_libraries_of_a_module_that_the_account_always_loads(bridge, apps):
    libraries = f"export LD_LIBRARY_PATH={apps}/python/lib"
    always = bridge.node_python(libraries, "export PYTHONPATH=/elsewhere")
    bridge.start(PYTHON=always, PROLOGUE=f"{libraries} PATH={apps}/python/bin:$PATH")
    assert bridge.submit('echo "$LD_LIBRARY_PATH,$PYTHONPATH"').wait().read() == f"{apps}/python/lib,\n"


def test_a_prologue_alone_gives_the_agent_python_and_the_container_runtime(centre, apps):
    # It prints what it would hand to the container.
    runtime = (
        'case "$*" in *"exit 93"*) exit;; esac\nenv | sed -n s/^APPTAINERENV_//p | grep -E "^(PYTHON|PREP|PATH)" | sort'
    )
    write_program(apps / "apptainer/apptainer", f"#!/bin/sh\n{runtime}\n")
    prologue = f"module load python\nmodule load apptainer\nexport PYTHONHOME=/etc PYTHONPATH=/etc:/in/image:{apps}"
    centre.start(PROLOGUE=prologue, DEFAULT_IMAGE=f"{apps}/default")
    assert centre.slots()[0]["description"]["containers"]
    assert centre.submit("true").wait().read().split() == [
        f"PREPEND_PATH={apps}/apptainer:{apps}/python",
        f"PYTHONPATH=/in/image:{apps}",
        f"PYTHON_ROOT={apps}/python",
    ]


def test_a_job_cannot_change_what_later_agents_will_source(bridge):
    shared = bridge.folder / "jobs/env.sh"
    shared.write_text("true\n")
    bridge.start(SETUP=f"source {shared}").submit(f"echo evil >>{shared}; mv {shared} {shared}.old").wait()
    assert shared.read_text() == "true\n"


@pytest.mark.parametrize(
    ("knobs", "said"),
    [
        ({"PYTHON": "sitepython"}, "no Python 3.6 or newer under the name sitepython"),
        ({"NODE_TYPES": "A", "TYPE_A_SETUP": "module load nope"}, "unknown: nope The site's SETUP has failed"),
        ({"SCRATCH": "/tmp/$ABSENT/x"}, "names the variable ABSENT, which is not set"),
        ({"SCRATCH": "/proc/absent"}, "cannot make a scratch folder in /proc/absent"),
    ],
)
def test_an_agent_that_cannot_start_says_why(bridge, apps, knobs, said):
    bridge.start(nodes=0, **knobs)
    wait_for(lambda: any(said in " ".join(text.split()) for text in _logs(bridge)), said)


def _logs(bridge):
    yield bridge.log()
    for path in bridge.rendezvous.glob("*/log"):
        with contextlib.suppress(FileNotFoundError):
            yield path.read_text()


def test_a_scratch_folder_is_made_and_removed_also_that_of_a_killed_agent(bridge):
    jobs = bridge.folder / "scratch/jobs"
    jobs.mkdir()
    bridge.start(SCRATCH=f"{jobs}/${{JOB}}/${{ABSENT:-tmp}}", PYTHON=bridge.node_python("export JOB=$$"))
    (first,) = jobs.iterdir()
    assert bridge.submit("pwd").wait().read().startswith(f"{first}/tmp/")
    bridge.kill_node()
    wait_for(lambda: len(made := [*jobs.iterdir()]) == 1 and made != [first], "the next agent to clear up")
    bridge.run("drain", "DEMO")
    wait_for(lambda: not any(jobs.iterdir()), "the last agent to clear up")
