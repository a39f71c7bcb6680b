"""Nothing of a job's runs on the bridge, no job reads what is not its own there, and the HPC side is not trusted."""

import json

import pytest
from forgery import archive_with, success
from gated import ROOT, Gated

from condor_hooks.testbed.host import wait_for
from condor_hooks.testbed.pool import EXECUTE, FILE_TRANSFER, HELD

SECRETS = ["/etc/condor/hpc/key", "/etc/condor/tokens.d/pool", "/var/lib/condor-hooks/bridge/state.sqlite"]
MARK = "#!/bin/sh\ntouch /tmp/ran-here\n"
UNSUPPORTED = {
    "tool_daemon_cmd = mark": "ToolDaemonCmd",
    "transfer_plugins = mine=mark": "TransferPlugins",
    "universe = java\narguments = Main": "JobUniverse",
    "universe = docker\ndocker_image = debian": "WantDocker",
    "should_transfer_files = NO": "ShouldTransferFiles",
    '+CheckpointDestination = "https://storage/saved"': "CheckpointDestination",
    '+SingularityImage = "/cvmfs/images/el9"': "SingularityImage",
    '+REQUIRED_OS = "rhel7"': "REQUIRED_OS",
    "remote_initialdir = /tmp": "RemoteIwd",
    '+ContainerServiceNames = "web"': "ContainerServiceNames",
    "encrypt_execute_directory = true": "EncryptExecuteDirectory",
    "+WantCheckpointSignal = true": "WantCheckpointSignal",
    "manifest = true": "ManifestDesired",
}
UNFIT_FILES = {
    "checkpoint_exit_code = 85\ntransfer_checkpoint_files = /etc/hostname": "TransferCheckpoint",
    '+FailureFiles = "../a"': "FailureFiles",
    '+TransferInputRemaps = "mark = /tmp/mark"': "TransferInputRemaps",
    "transfer_output_files = ./\npreserve_relative_paths = true": "PreserveRelativePaths",
    "transfer_output_files = a, /etc/hostname": "TransferOutput",
    "transfer_output_files = a/../../b": "TransferOutput",
    "transfer_input_files = file:///etc/hostname": "TransferInput",
    "output_destination = file:///tmp": "OutputDestination",
    'transfer_output_remaps = "a = file:///tmp/a"': "TransferOutputRemaps",
}


def only_in_the_starter(text):
    """An expression that is undefined against a slot, and this text where there is none."""
    return f'ifThenElse(TARGET.Cpus is undefined, "{text}", undefined)'


def after_the_test_of_the_lists(text):
    return f'ifThenElse(MY.CondorHooksFilesFit is undefined, undefined, "{text}")'


def only_in_the_shadow(text):
    return f'ifThenElse(TARGET.Cpus is undefined && MY.CondorHooksWantIOProxy is undefined, "{text}", undefined)'


@pytest.mark.both_series
def test_what_cannot_be_carried_over_does_not_match_and_the_analysis_shows_the_clause(idle):
    # Without condor_submit's own requirements, it is START alone that refuses.
    jobs = {
        commands: idle.submit("true", f"{commands}\n+Requirements = true", files={"mark": MARK})
        for commands in UNSUPPORTED
    }
    idle.submit("true", "priority = -1").wait()
    slot = idle.slots()[0]["Name"]
    for commands, job in jobs.items():
        assert job.count(EXECUTE) == 0, commands
        analysis = idle.ap.run("condor_q", "-better-analyze:reverse", "-wide", "-machine", slot, job.id, user="alice")
        refusals = [line for line in analysis.splitlines() if line.startswith("[") and line.split()[1] == "0"]
        assert any(UNSUPPORTED[commands] in line for line in refusals), analysis


@pytest.mark.both_series
def test_a_job_with_unfit_lists_of_files_is_given_back_once_and_holds_up_no_other(idle):
    jobs = {commands: idle.submit("touch a", f"{commands}\n+Requirements = true") for commands in UNFIT_FILES}
    for commands, job in jobs.items():
        wait_for("the reason in the log", lambda job=job: "waits for another kind of slot" in job.log)
        assert UNFIT_FILES[commands] in job.log
    idle.submit("touch a", "transfer_output_files = a\npriority = -1\n+Requirements = true").wait()
    for commands, job in jobs.items():
        (ad,) = wait_for("an idle job", lambda job=job: [ad for ad in job.queued() if ad["JobStatus"] == 1])
        assert (ad["NumShadowStarts"], ad["NumJobStarts"]) == (1, 0), commands
        assert job.count(EXECUTE) == job.count(FILE_TRANSFER) == 0, commands

    mended = jobs["transfer_output_files = a/../../b"]
    mended.command("condor_qedit", "TransferOutput", '"a"')
    mended.wait(reruns=True)
    hidden = idle.submit("true", f"+TransferInput = {only_in_the_starter('file:///etc/debian_version')}")
    assert "cannot run a job with this TransferInput" in hidden.held()["HoldReason"]


@pytest.mark.both_series
def test_jobs_that_differ_only_in_their_files_share_an_autocluster(idle):
    commands = """transfer_input_files = in$(Process)
        transfer_output_files = out$(Process).root
        transfer_output_remaps = "out$(Process).root = results/$(Process).root"
        transfer_checkpoint_files = state$(Process)
        +XrootdInputs = "root://storage//store/$(Process).root"
    """
    job = idle.submit("true", commands, site="T2_ELSEWHERE", jobs=5, files={f"in{n}": "" for n in range(5)})
    idle.submit("true").wait()
    ads = wait_for("their autoclusters", lambda: [ad for ad in job.queued() if "AutoClusterId" in ad])
    assert "ChirpCondorHooksRequirements" in ads[0]["AutoClusterAttrs"]  # so the split slots have had their effect
    assert [ad["AutoClusterId"] for ad in ads] == [ads[0]["AutoClusterId"]] * 5


@pytest.mark.both_series
def test_attributes_that_hide_from_start_still_run_nothing_on_the_bridge(idle):
    commands = [f"+{name} = {only_in_the_starter('mark')}" for name in ("PreCmd", "PostCmd", "ToolDaemonCmd")]
    commands += [f"+TransferInputRemaps = {after_the_test_of_the_lists('mark = /tmp/ran-here')}"]
    commands += ["transfer_input_files = mark, id, awk, find, json.py, sitecustomize.py", '+HookKeyword = "MINE"']
    commands += ['environment = "PATH=.:/usr/bin:/bin ENV=mark PYTHONPATH=. PYTHONSTARTUP=json.py"']
    python = "open('/tmp/ran-here', 'w')"
    files = {**dict.fromkeys(("mark", "id", "awk", "find"), MARK), "json.py": python, "sitecustomize.py": python}
    idle.submit("true", "\n".join([*commands, "+Requirements = true"]), files=files).wait()

    plugin = f"+TransferPlugins = {only_in_the_starter('mine=mark')}\ntransfer_input_files = mark, mine://x/y"
    job = idle.submit("true", f"{plugin}\n+Requirements = true", files={"mark": MARK})
    wait_for("the transfer to fail", lambda: "plugin for type mine not found" in job.log)  # 23 holds it, 25 retries
    assert not idle.bridge.path("/tmp/ran-here").exists()


@pytest.mark.both_series
def test_no_job_reads_the_bridges_secrets_or_another_users_sandbox(idle):
    bobs = Gated(idle, "transfer_input_files = private", files={"private": "bob's"}, user="bob")
    bobs.running()
    (private,) = idle.bridge.find("/var/lib/condor-hooks", "-name", "private").split()
    readable = "/etc/debian_version"
    jobs = {}
    for path in [readable, private, *SECRETS]:
        # The slot would refuse these names if it could see them.
        jobs[path, "input"] = idle.submit("cat *", f"+TransferInput = {only_in_the_shadow('file://' + path)}")
        jobs[path, "output"] = idle.submit("true", f"+TransferOutput = {after_the_test_of_the_lists(path)}")
    jobs.pop((readable, "input")).wait()  # so this way of naming a file does work
    for (path, way), job in jobs.items():
        job.wait(HELD)
        assert ("outside the job's scratch" if way == "output" else path) in job.held()["HoldReason"]
        assert {file.name for file in job.folder.iterdir()} <= {"job.sh", "out", "err"}


def script_on_the_bridge(job):
    holds_its_marks = ["-exec", "grep", "-qs", job.marks, "{}", ";"]
    (path,) = job.pool.bridge.find("/var/lib/condor-hooks", "-name", "job.sh", *holds_its_marks, "-print").split()
    return path


def test_each_job_has_a_uid_of_its_own_that_opens_none_of_these(idle):
    jobs = [Gated(idle, user="alice"), Gated(idle, user="bob"), Gated(idle, user="alice", first="cn2")]
    for job in jobs:
        job.running()
    owners = {idle.bridge.path(path).stat().st_uid: path for path in map(script_on_the_bridge, jobs)}
    assert len(owners) == 3 and all(uid >= 1900000000 for uid in owners)
    (daemon,) = idle.bridge.programs("condor_hooks daemon bridge")
    assert idle.bridge.run("ps", "-o", "user=", "-p", str(daemon)).strip() == "condor"
    logs = idle.bridge.find("/var/log/condor/condor-hooks", "-name", "StarterLog.slot*").split()
    for uid, own in owners.items():
        script = 'for path; do cat "$path" &>/dev/null && echo "$path"; done; true'
        become = ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups"]
        assert idle.bridge.run(*become, "bash", "-c", script, "-", *owners.values(), *SECRETS, *logs).split() == [own]


def test_the_socket_lets_no_one_act_on_another_job(idle):
    alices, bobs = Gated(idle), Gated(idle, user="bob")
    alices.running(), bobs.running()
    _, attempt = alices.attempt()
    marks = script_on_the_bridge(bobs)
    client = (
        "import socket, sys; s = socket.socket(socket.AF_UNIX); s.connect('/var/lib/condor-hooks/bridge/socket')\n"
        "try: s.send(sys.argv[1].encode() + b'\\n')\nexcept OSError: pass\nprint(s.makefile().readline())"
    )
    for uid in (idle.bridge.path(marks).stat().st_uid, 65534):
        become = ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups"]
        for verb in ("begin", "poll", "get", "put", "stop", "end"):
            request = json.dumps({"verb": verb, "attempt": attempt})
            reply = json.loads(idle.bridge.run(*become, "python3", "-c", client, request))
            assert "progress" not in reply and (reply["lost"] or verb == "end")
    alices.finish()
    bobs.finish()


def forge_result(pool, job, archive, chirps=None):
    """Report a success for the job, as any other job in the HPC account could."""
    node, attempt = job.attempt()
    pool.login.path(f"{ROOT}/{node.output(attempt)}").write_bytes(archive)
    pool.login.write(f"{ROOT}/{node.report(10**9)}", success(attempt, archive, chirps=chirps))


def test_an_archive_with_a_forbidden_member_is_refused(idle):
    job = Gated(idle)
    job.running()
    forge_result(idle, job, archive_with(("/tmp/escaped", {})))
    job.job.wait(HELD)
    assert "leaves the sandbox" in job.job.held()["HoldReason"]
    assert not idle.bridge.find("/tmp", "/var/lib/condor-hooks", "-name", "escaped")


@pytest.mark.both_series
def test_only_allowed_attributes_pass_from_the_node_to_the_queue(idle):
    job = Gated(idle, "+WantIOProxy = true")
    job.running()
    chirps = {"ChirpFine": "1", "Cmd": '"/bin/evil"', "ChirpTwo": "2\nset_job_attr Cmd 2", "Chirp x": "3"}
    forge_result(idle, job, archive_with(), chirps)
    job.job.wait()
    (ad,) = job.job.history()
    assert [name for name in ad if name.startswith("Chirp")] == ["ChirpFine"] and ad["Cmd"].endswith("job.sh")


@pytest.mark.both_series
def test_a_jobs_files_cannot_pass_for_the_starters(idle):
    forged = "ExitBySignal = false\nExitCode = 0\nMemory = 99999\n"
    script = "cp forged .job.ad.out; exit 5"
    writes = idle.submit(script, "transfer_input_files = forged", files={"forged": forged})
    brings = idle.submit("true", "transfer_input_files = .job.ad.out", files={".job.ad.out": forged})
    writes.wait(HELD)
    assert "An output is named .job.ad.out" in writes.held()["HoldReason"] and "ExitCode" not in writes.held()
    assert not (writes.folder / ".job.ad.out").exists()
    brings.wait(HELD)
    assert "An input is named .job.ad.out" in brings.held()["HoldReason"]


@pytest.mark.both_series
def test_a_hook_that_fails_holds_the_job_with_a_readable_reason(idle):
    (launcher,) = idle.bridge.path("/var/lib/condor-hooks/slots").glob("cn1-*/step.py")
    text = launcher.read_text()
    launcher.write_text("import no_such_module\n")
    try:
        job = idle.submit("true", 'requirements = CondorHooksNode == "cn1"')
        job.wait(HELD)
    finally:
        launcher.write_text(text)
    assert "No module named 'no_such_module'" in job.held()["HoldReason"]


def test_output_beyond_the_limits_holds_the_job(site):
    site.configure(OUTPUT_ALLOWANCE="10MB", MAX_OUTPUT_FILES=50)
    sparse = site.submit("truncate -s 1T big", "request_disk = 5MB")
    many = site.submit("touch $(seq 60)")
    within = site.submit("head -c 14M /dev/zero >big", "request_disk = 5MB")
    within.wait()
    for job, reason in ((sparse, "that request_disk allows"), (many, "50 files")):
        job.wait(HELD)
        assert reason in job.held()["HoldReason"]
