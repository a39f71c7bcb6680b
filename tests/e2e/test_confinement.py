"""Nothing of a job's runs on the bridge, no job reads what is not its own there, and the HPC side is not trusted."""

import io
import json
import tarfile
import zlib

import pytest
from gated import ROOT, Gated

from condor_hooks.common import codec
from condor_hooks.protocol.messages import Blob, Changes, Chirp, Description, Outcome, Progress, Report
from condor_hooks.testbed.faults import MOUNT
from condor_hooks.testbed.host import wait_for
from condor_hooks.testbed.pool import EVICTED, EXECUTE, HELD

SECRETS = ["/etc/condor/hpc/key", "/etc/condor/tokens.d/pool", "/var/lib/condor-hooks/bridge/state.sqlite"]
MARK = "#!/bin/sh\ntouch /tmp/ran-here\n"
UNSUPPORTED = {
    '+PreCmd = "mark"': "PreCmd",
    '+PostCmd = "mark"': "PostCmd",
    "tool_daemon_cmd = mark": "ToolDaemonCmd",
    "transfer_plugins = mine=mark": "TransferPlugins",
    "universe = java\narguments = Main": "JobUniverse",
    "universe = docker\ndocker_image = debian": "WantDocker",
    "should_transfer_files = NO": "ShouldTransferFiles",
    "checkpoint_exit_code = 85": "SuccessCheckpointExitCode",
    "success_exit_code = 3": "JobSuccessExitCode",
    "input = mark\nstream_input = true": "StreamIn",
    "remote_initialdir = /tmp": "RemoteIwd",
    '+TransferInputRemaps = "mark = /tmp/mark"': "TransferInputRemaps",
    '+ContainerTargetDir = "/srv"': "ContainerTargetDir",
    '+ContainerServiceNames = "web"': "ContainerServiceNames",
    "encrypt_execute_directory = true": "EncryptExecuteDirectory",
    "+WantCheckpointSignal = true": "WantCheckpointSignal",
    "transfer_output_files = ./\npreserve_relative_paths = true": "PreserveRelativePaths",
    "manifest = true": "ManifestDesired",
    "transfer_output_files = a, /etc/hostname": "TransferOutput",
    "transfer_output_files = a/../../b": "TransferOutput",
    "transfer_input_files = file:///etc/hostname": "TransferInput",
    "output_destination = file:///tmp": "OutputDestination",
    'transfer_output_remaps = "a = file:///tmp/a"': "TransferOutputRemaps",
}


def only_in_the_starter(text):
    """An expression that is undefined against a slot, and this text where there is none."""
    return f'ifThenElse(TARGET.Cpus is undefined, "{text}", undefined)'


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
def test_attributes_that_hide_from_start_still_run_nothing_on_the_bridge(idle):
    commands = [f"+{name} = {only_in_the_starter('mark')}" for name in ("PreCmd", "PostCmd", "ToolDaemonCmd")]
    commands += [f"+TransferInputRemaps = {only_in_the_starter('mark = /tmp/ran-here')}"]
    commands += ["transfer_input_files = mark, id, awk, find, json.py, sitecustomize.py", '+HookKeyword = "MINE"']
    commands += ['environment = "PATH=.:/usr/bin:/bin ENV=mark PYTHONPATH=. PYTHONSTARTUP=json.py"']
    python = "open('/tmp/ran-here', 'w')"
    files = {**dict.fromkeys(("mark", "id", "awk", "find"), MARK), "json.py": python, "sitecustomize.py": python}
    idle.submit("true", "\n".join(commands), files=files).wait()

    plugin = f"+TransferPlugins = {only_in_the_starter('mine=mark')}\ntransfer_input_files = mark, mine://x/y"
    job = idle.submit("true", f"{plugin}\n+Requirements = true", files={"mark": MARK})
    wait_for("the transfer to fail", lambda: "plugin for type mine not found" in job.log)  # 23 holds it, 25 retries
    assert not idle.bridge.path("/tmp/ran-here").exists()


@pytest.mark.both_series
def test_condor_ssh_to_job_gives_no_shell_on_the_bridge(idle):
    job = Gated(idle)
    job.running()
    command = ["condor_ssh_to_job", f"{job.job.id}.0", "touch", "/tmp/ran-here"]
    wait_for("the starter's refusal", lambda: "ENABLE_SSH_TO_JOB" in idle.ap.attempt(*command, user="alice").stderr)
    assert not idle.bridge.path("/tmp/ran-here").exists()


@pytest.mark.both_series
def test_no_job_reads_the_bridges_secrets_or_another_users_sandbox(idle):
    bobs = Gated(idle, "transfer_input_files = private", files={"private": "bob's"}, user="bob")
    bobs.running()
    (private,) = idle.bridge.find("/var/lib/condor-hooks", "-name", "private").split()
    readable = "/etc/debian_version"
    jobs = {}
    for path in [readable, private, *SECRETS]:
        # START would refuse these names if it could see them.
        jobs[path, "input"] = idle.submit("cat *", f"+TransferInput = {only_in_the_starter('file://' + path)}")
        jobs[path, "output"] = idle.submit("true", f"+TransferOutput = {only_in_the_starter(path)}")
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
    (daemon,) = idle.bridge.pids("condor_hooks daemon bridge")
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


NODE = Description(8, 12000, 1 << 20, "x86_64", "6", "debian", "13", "Debian", [], False)


def archive_with(*members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.GNU_FORMAT) as archive:
        for name, fields in ((".condor_hooks", {}), ("_condor_stdout", {}), ("_condor_stderr", {}), *members):
            member, content = tarfile.TarInfo(name), codec.seal(Changes([]))
            member.size = 0 if fields else len(content)
            for field, value in fields.items():
                setattr(member, field, value)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def forge_result(pool, job, data, size=None, chirps=None, link=None):
    """Report a success for the job, as any other job in the HPC account could."""
    node, attempt = job.attempt()
    output = pool.login.path(f"{ROOT}/{node.output(attempt)}")
    if link:
        output.symlink_to(link)
    elif data:
        output.write_bytes(data)
    outcome = Outcome("exited", output=Blob(size or len(data), zlib.crc32(data or b"")))
    report = Report(NODE, 1 << 60, {attempt: Progress(chirps=chirps, outcome=outcome)})
    pool.login.write(f"{ROOT}/{node.report(10**9)}", codec.seal(report).decode())


@pytest.mark.parametrize(
    ("member", "reason"),
    [
        (("../escaped", {}), "leaves the sandbox"),
        (("/tmp/escaped", {}), "leaves the sandbox"),
        (("key", {"type": tarfile.SYMTYPE, "linkname": SECRETS[0]}), "is a link"),
        (("key", {"type": tarfile.LNKTYPE, "linkname": SECRETS[0]}), "is a link"),
        (("disk", {"type": tarfile.BLKTYPE}), "a device"),
        ((".job.ad.out", {}), "is not the job's to change"),
    ],
    ids=lambda value: value if isinstance(value, str) else value[0],
)
def test_an_archive_with_a_forbidden_member_is_refused(idle, member, reason):
    job = Gated(idle)
    job.running()
    forge_result(idle, job, archive_with(member))
    job.job.wait(HELD)
    assert reason in job.job.held()["HoldReason"]
    assert not idle.bridge.find("/tmp", "/var/lib/condor-hooks", "-name", "escaped")


def test_output_beyond_the_limits_holds_the_job_whether_the_node_checks_or_not(site):
    site.configure(OUTPUT_ALLOWANCE="10MB", MAX_OUTPUT_FILES=50)
    sparse = site.submit("truncate -s 1T big", "request_disk = 5MB")
    many = site.submit("touch $(seq 60)")
    within = site.submit("head -c 14M /dev/zero >big", "request_disk = 5MB")
    forged = Gated(site)
    forged.running()
    forge_result(site, forged, None, size=1 << 40)
    within.wait()
    for job, reason in (
        (sparse, "that request_disk allows"),
        (forged.job, "that request_disk allows"),
        (many, "50 files"),
    ):
        job.wait(HELD)
        assert reason in job.held()["HoldReason"]


@pytest.mark.both_series
def test_only_allowed_attributes_pass_from_the_node_to_the_queue(idle):
    job = Gated(idle, "+WantIOProxy = true")
    job.running()
    chirps = {"ChirpFine": "1", "Cmd": '"/bin/evil"', "ChirpTwo": "2\nset_job_attr Cmd 2", "Chirp x": "3"}
    forge_result(idle, job, archive_with(), chirps={name: Chirp(value, False) for name, value in chirps.items()})
    job.job.wait()
    (ad,) = job.job.history()
    assert [name for name in ad if name.startswith("Chirp")] == ["ChirpFine"] and ad["Cmd"].endswith("job.sh")


@pytest.mark.both_series
def test_a_jobs_files_cannot_pass_for_the_starters(idle):
    forged = "ExitBySignal = false\nExitCode = 0\nMemory = 99999\n"
    script = "cp forged .job.ad.out; exit 5"
    writes = idle.submit(script, "transfer_input_files = forged", files={"forged": forged})
    brings = idle.submit("true", "transfer_input_files = .job.ad.out", files={".job.ad.out": forged})
    writes.wait()
    assert writes.history()[0]["ExitCode"] == 5
    assert not (writes.folder / ".job.ad.out").exists()
    brings.wait(HELD)
    assert "An input is named .job.ad.out" in brings.held()["HoldReason"]


def test_malformed_reports_are_refused_with_a_reason_and_disturb_nothing(idle):
    job = Gated(idle)
    job.running()
    node, _ = job.attempt()

    def sealed(body):
        return f"condor-hooks 1 {len(body)} {zlib.crc32(body.encode()):08x}\n{body}"

    good = json.loads(codec.dumps(Report(NODE, 0, {})))
    reports = {
        "it is too large": "x" * (17 << 20),
        "it is not JSON": sealed("[" * 100000),
        "format version 99": "condor-hooks 99 0 00000000\n",
        "unknown field 'START'": sealed(json.dumps({**good, "START": True})),
        "out of range": sealed(json.dumps({**good, "description": {**good["description"], "cpus": 10**6}})),
    }
    for serial, text in enumerate(reports.values(), 10**9):
        idle.login.write(f"{ROOT}/{node.report(serial)}", text)
    idle.login.write(f"{ROOT}/{node._replace(host='extra').report(1)}", sealed(json.dumps(good)))
    idle.login.run("mkfifo", f"{ROOT}/{node.report(7 * 10**9)}")
    for reason in [*reports, "has no more nodes", f"{node.report(7 * 10**9)}: it is too large, or not a plain file"]:
        wait_for(reason, lambda reason=reason: reason in idle.bridge_log(), timeout=15)
    job.finish()
    assert len(idle.slots()) == 2


def test_a_link_in_a_mounted_directory_is_not_followed_on_the_bridge(site, faults):
    with faults.mounted():
        site.configure(MOUNTED_DIRECTORY=MOUNT, HEARTBEAT_INTERVAL="2s")
        job = Gated(site)
        job.running()
        data = archive_with(("stolen", {}))
        site.bridge.path("/tmp/only-on-the-bridge").write_bytes(data)
        forge_result(site, job, data, link="/tmp/only-on-the-bridge")
        job.job.wait(EVICTED)
        job.finish(starts=None)
        assert not (job.job.folder / "stolen").exists()


def test_a_login_host_with_another_key_is_refused(site):
    site.bridge.shell("echo login $(cat /etc/condor/hpc/key.pub) >/etc/condor/hpc/wrong_hosts")
    site.configure(
        SSH_KNOWN_HOSTS="/etc/condor/hpc/wrong_hosts", SSH_OPTIONS="-o StrictHostKeyChecking=no", LINK_TIMEOUT="2s"
    )
    wait_for(
        "the refusal",
        lambda: ["Host key verification failed" in slot["CondorHooksProblem"] for slot in site.slots()] == [True] * 2,
    )


def test_a_refused_login_is_not_tried_again(site):
    site.bridge.shell("cd /etc/condor/hpc; [ -e wrong ] || ssh-keygen -q -t ed25519 -N '' -f wrong", user="condor")

    def refusals():
        return site.login.path("/var/log/sshd.log").read_text().count("Connection closed by authenticating user")

    before = refusals()
    site.configure(SSH_KEY="/etc/condor/hpc/wrong", LINK_TIMEOUT="6s")
    wait_for(
        "the refusal",
        lambda: ["Permission denied" in slot["CondorHooksProblem"] for slot in site.slots()] == [True] * 2,
    )
    assert refusals() == before + 1


def test_a_key_that_jobs_could_read_is_refused(site):
    site.bridge.write("/etc/condor/open-key", "", 0o644)
    site.bridge.write(
        "/etc/condor/config.d/99-experiment.conf", "CONDOR_HOOKS_SITE_DEMO_SSH_KEY = /etc/condor/open-key\n"
    )
    assert "expected a file that only condor can read" in site.bridge.attempt("condor-hooks", "check").stderr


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
