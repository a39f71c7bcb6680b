"""The bridge's transfer queue under real jobs. test_scp_plugin.py has what it shares with the plugin."""

import contextlib
import os
import secrets

import pytest
from gated import ROOT, Gated, first_on
from stores import BIG, Storage, held

from condor_hooks.testbed.host import wait_for
from condor_hooks.testbed.pool import ABORTED, EVICTED, EXECUTE, SPLIT, TERMINATED

both_series = pytest.mark.both_series


@pytest.fixture
def storage(idle):
    storage = Storage(idle, "alice", SPLIT)
    yield storage
    storage.clear()


@contextlib.contextmanager
def unreachable(storage):
    storage.host.run("nft", "add rule inet testbed cut tcp dport 22 reject with tcp reset")
    try:
        yield
    finally:
        storage.pool.rig.heal()


def figures(pool, direction):
    """As of now: the daemon writes them every few seconds."""
    path = pool.bridge.path("/var/lib/condor-hooks/bridge/statistics.json")
    before = path.read_text()
    wait_for("new statistics", lambda: path.read_text() != before)
    return pool.status()["transfers"][direction]


def waiting(pool, direction, count):
    def reached():
        queue = pool.status()["transfers"][direction]
        return queue["pending"] + queue["active"] == count and (not count or queue["trouble"]) and queue

    return wait_for(f"{count} transfers to wait", reached)


def staged(pool):
    """The folders of output in the staging area."""
    return {path.name for path in pool.login.path(f"{ROOT}/stage").glob("[0-9a-f]*")}


def test_no_byte_lies_on_the_bridge_or_in_an_archive_and_nothing_is_left(storage):
    pool, before = storage.pool, staged(storage.pool)
    storage.put(f"head -c {BIG} /dev/urandom >in")
    with storage.slow():
        job = storage.send("mv in x; cksum <x", "big", f"transfer_input_files = {storage.url}/in")
        storage.partial(BIG / 2)
        assert not pool.bridge.find("/var/lib/condor-hooks/slots", "/tmp", "-size", "+2M")
        job.wait()
    assert storage.host.shell(f"cd {storage.path}; cmp in big; cksum <in") == job.read()
    archives = [
        line.split()[-2] for line in pool.bridge_log().splitlines() if f"#{job.id}.0#" in line and "bytes" in line
    ]
    assert len(archives) == 2 and all(int(size) < 100_000 for size in archives)
    wait_for("the source to go", lambda: staged(pool) <= before)


@both_series(release=True)
def test_a_running_job_stages_files_by_command(storage):
    storage.put("echo fetched >in; mkdir closed; chmod 555 closed")
    script = """set -u; url=$1
    for n in $(seq 20); do echo $n >$n; condor-hooks-stage out $n $url/many/ & done; wait
    odd=$'a b\\n"$(c)\\xff'; mkdir sub; cd sub
    condor-hooks-stage in $url/in "deep/$odd" && condor-hooks-stage out "deep/$odd" "$url/$odd"; echo $?
    condor-hooks-stage in "$url/$odd" back && cat back
    condor-hooks-stage in $url/absent x; echo $? $(ls -A)
    condor-hooks-stage out back $url/closed/x; condor-hooks-stage out back scp://storage/etc/x
    condor-hooks-stage out /etc/passwd $url/x; condor-hooks-stage out nothing $url/x; condor-hooks-stage up; echo $?"""
    job = storage.submit(script, f'arguments = {storage.url}\ntransfer_output_files = ""')
    job.wait()
    assert job.read() == "0\nfetched\n1 back deep\n2\n"
    causes = ["absent: No such file", "Permission denied", "not in this site's storage", "not in the job's scratch"]
    causes += ["nothing: No such file", "usage: "]
    lines = job.read("err").splitlines()
    assert len(lines) == len(causes) and all(cause in line for cause, line in zip(causes, lines)), lines
    expected = {f"many/{number}": f"{number}\n" for number in range(1, 21)}
    assert storage.texts() == {**expected, "in": "fetched\n", os.fsdecode(b'a b\n"$(c)\xff'): "fetched\n"}


@both_series
def test_the_sites_key_serves_only_the_listed_folders(storage):
    for url in ("scp://storage/home/alice/x", "scp://storage/data/../etc/hostname", "scp://root@storage/data/x"):
        assert "is not in this site's storage" in held(storage.submit("true", f"transfer_input_files = {url}"), 13)
    witness = f"/gpfs/projects/demo/{secrets.token_hex(4)}"
    job = storage.submit(f"touch {witness} x", "output_destination = scp://storage/database")
    assert "is not in this site's storage" in held(job, 6) and not storage.pool.login.path(witness).exists()


@pytest.mark.both_series(release=True)
def test_without_storage_a_job_with_such_a_url_does_not_match(storage):
    def offered():
        return {"scp" in slot["HasFileTransferPluginMethods"].split(",") for slot in storage.pool.slots()}

    storage.configure(STORAGE="")
    wait_for("the slots to lack the scheme", lambda: offered() == {False})
    waits, runs = storage.send("touch x", "x"), storage.submit("condor-hooks-stage in scp://a/b c", "")
    runs.wait()
    assert "this site has no storage" in runs.read("err") and waits.count(EXECUTE) == 0
    storage.configure()
    waits.wait()


def test_a_refused_key_is_tried_once_and_the_output_is_kept(storage):
    pool, log = storage.pool, storage.host.path("/var/log/sshd.log")
    storage.configure(STORAGE_KEY="/etc/condor/hpc/key")
    before = log.read_text().count("authenticating user alice")
    for _ in range(2):
        reason = held(storage.send("echo precious >x", "x"), 12)
        assert "Permission denied (publickey" in reason
    assert log.read_text().count("authenticating user alice") == before + 1
    figures(pool, "out")  # which takes as long as a sweep
    kept = pool.login.path(reason.partition("is kept in ")[2].split()[0].rstrip(".|"))
    assert (kept / "x").read_text() == "precious\n"

    keys = storage.host.path("/etc/ssh/authorized_keys")
    allowed = keys.read_text()
    keys.write_text(pool.bridge.path("/etc/condor/hpc/key.pub").read_text())
    try:
        pool.bridge.run("condor-hooks", "resume", "DEMO")
        storage.send("touch x", "x").wait()
    finally:
        keys.write_text(allowed)


@both_series(release=True)
def test_jobs_wait_out_the_storage_their_allocations_and_the_daemon(storage, faults):
    pool = storage.pool
    storage.configure(STALL_TIMEOUT=2, MAX_BACKLOG=6)
    with unreachable(storage):
        job = storage.send("echo $1 >x", "$(Process)", "arguments = $(Process)", jobs=8)
        wait_for("the refusal to show", lambda: "Connection refused" in waiting(pool, "out", 8)["trouble"])
        problem = "at least 6 jobs wait in the transfer queue"
        wait_for("the slots to say so", lambda: {slot["CondorHooksProblem"] for slot in pool.slots()} == {problem})
        wait_for("the status to say so", lambda: problem in pool.bridge.run("condor-hooks", "status"))
        later = storage.submit("true", "")
        pool.login.run("scancel", "--user=hpcuser")
        wait_for("the allocations to end", lambda: not pool.allocations())
        faults.kill_daemon()
        assert (job.count(TERMINATED), job.count(EXECUTE)) == (0, 8)
    job.wait(times=8)
    later.wait(reruns=True)
    assert storage.texts() == {str(number): f"{number}\n" for number in range(8)} and job.count(EXECUTE) == 8


@both_series
@pytest.mark.parametrize("tool", ["condor_rm", "condor_vacate_job"])
def test_a_job_that_is_stopped_in_mid_transfer_leaves_no_part_and_no_stand_in(storage, tool):
    def limit(rate):
        storage.pool.bridge.shell(f"tc qdisc replace dev site root tbf rate {rate} burst 256kb latency 50ms")

    before = staged(storage.pool)
    with storage.slow():
        limit("32mbit")  # The transfer must last until the order to stop has reached the daemon.
        script = f"[ -e x ] && exit 1; head -c {BIG} /dev/urandom >x; cksum <x"
        job = storage.send(script, "big", "when_to_transfer_output = ON_EXIT_OR_EVICT")
        storage.partial(1)
        job.command(tool)
        if tool == "condor_vacate_job":
            job.wait(EVICTED)
            limit("200mbit")
        job.wait(ABORTED if tool == "condor_rm" else TERMINATED, reruns=True)
        wait_for("the part to go", lambda: storage.files().keys() <= {"big"} and staged(storage.pool) <= before)
    assert storage.files() == {} if tool == "condor_rm" else storage.has_big(job) and job.count(EVICTED) == 1


@both_series
def test_a_job_that_is_removed_while_it_waits_for_input_frees_its_slot_and_its_place(storage):
    pool = storage.pool
    with unreachable(storage):
        job = storage.submit("true", f"transfer_input_files = {storage.url}/x")
        waiting(pool, "in", 1)
        job.command("condor_rm")
        wait_for("the starter and its plugin to end", lambda: not pool.bridge.pids(r"^condor_starter|plugin\.py"), 30)
        waiting(pool, "in", 0)


@both_series
def test_a_killed_plugin_gives_a_clean_hold(storage):
    with unreachable(storage):
        job = storage.submit("true", f"transfer_input_files = {storage.url}/x")
        waiting(storage.pool, "in", 1)
        storage.pool.bridge.kill("KILL", storage.pool.bridge.pids(r"plugin\.py"))
        held(job, 13)


def test_two_accounts_on_one_host_each_get_their_files(storage):
    storage.configure(STORAGE=f"{storage.url}/a, scp://dropbox@storage{storage.path}/b")
    storage.put("chmod 777 .")
    remaps = "; ".join(f"{name} = scp://storage{storage.path}/{name}/x" for name in "ab")
    storage.submit("touch a b", f'transfer_output_remaps = "{remaps}"').wait()
    assert storage.host.shell(f"stat -c %U {storage.path}/*/x").split() == ["alice", "dropbox"]


def test_an_account_that_offers_neither_a_shell_nor_sftp_holds_the_job(storage):
    storage.host.write("/bin/refuse", "#!/bin/sh\necho This account is not available\nsleep 0.2\nexit 1\n", 0o755)
    storage.host.run("useradd", "--password", "*", "--shell", "/bin/refuse", "locked")
    storage.configure(STORAGE="scp://locked@storage/data")
    assert "no SFTP server" in held(storage.submit("true", "transfer_input_files = scp://storage/data/x"), 13)


def test_an_input_that_cannot_fit_is_held_and_not_tried_for_ever(storage, series):
    storage.configure(MAX_INPUT_SIZE="70MB")
    storage.put("truncate -s 60M large; truncate -s 80M larger")
    assert "this site takes 70" in held(storage.submit("true", f"transfer_input_files = {storage.url}/larger"), 13)
    node = storage.pool.rig["cn1"]
    node.run("mount", "-o", "remount,size=50m", "/scratch")
    try:
        job = storage.submit("true", f"transfer_input_files = {storage.url}/large\n{first_on('cn1')}")
        assert "do not fit on the node" in held(job, 21 if series == 23 else 34)
    finally:
        node.run("mount", "-o", "remount,size=8g", "/scratch")


@pytest.mark.both_series(release=True)
def test_condor_q_shows_each_phase_in_turn(storage, faults):
    pool = storage.pool
    storage.put("echo in >small")
    commands = (
        f"transfer_input_files = {storage.url}/small\ntransfer_output_files = x, big\n"
        f'transfer_output_remaps = "x = {storage.url}/x"'
    )
    with unreachable(storage):
        job = Gated(pool, commands, then="cp small x; head -c 30M /dev/zero >big")
        job.shows("cn1", "sending")
    job.shows("cn1", "running")
    with unreachable(storage):
        with faults.slow_link(500_000):
            job.open()
            job.shows("cn1", "returning")
        job.shows("cn1", "staging out")
    job.finish()
    assert storage.texts()["x"] == "in\n"


def test_a_transfer_host_carries_the_data(storage):
    login = storage.pool.login
    login.run("/usr/sbin/sshd", "-p", "2222", "-o", "PidFile=/run/transfer.pid", "-E", "/var/log/transfer.log")
    try:
        storage.configure(TRANSFER_HOSTS="hpcuser@login:2, hpcuser@login:2222", STALL_TIMEOUT="15s")
        assert storage.has_big(storage.send_big())
        connections = login.run("ss", "-Hti", "state", "established", "sport = 2222")
        assert int(connections.partition("bytes_acked:")[2].split()[0]) > BIG
    finally:
        login.kill("TERM", [int(login.path("/run/transfer.pid").read_text())])


@both_series(release=True)
def test_an_input_that_jobs_share_is_moved_once_until_it_changes_or_expires(storage):
    pool = storage.pool
    storage.configure(KEEP_INPUT="20s")
    storage.put("head -c 20M /dev/urandom >in")
    before, commands = figures(pool, "in"), f"transfer_input_files = {storage.url}/in"

    def sent():
        return int(storage.host.run("cat", "/sys/class/net/site/statistics/tx_bytes"))

    began = sent()
    job = storage.submit("cksum <in", commands, jobs=8)
    job.wait(times=8)
    (copy,) = (path for path in pool.login.path(f"{ROOT}/stage").glob("in.*/data") if path.stat().st_size == 20 << 20)
    assert {job.read(f"out.{number}") for number in range(8)} == {storage.host.shell(f"cksum <{storage.path}/in")}
    assert 20 << 20 < sent() - began < 25 << 20
    after = figures(pool, "in")
    assert (after["done"] - before["done"], after["shared"] - before["shared"]) == (8, 7)
    assert after["bytes_per_second"] > 0 and after["active_seconds"] > before["active_seconds"]

    storage.put("head -c 20M /dev/zero >in")
    job = storage.submit("tr -d '\\0' <in | wc -c", commands)
    job.wait()
    assert job.read() == "0\n"
    wait_for("the old copy to go", lambda: not copy.parent.exists())


def test_too_little_room_stops_matches_and_a_full_filesystem_holds_no_job(storage, faults):
    pool = storage.pool
    storage.configure(MIN_FREE_SPACE="1TB")
    wait_for("the slots to say so", lambda: all("MiB free" in slot["CondorHooksProblem"] for slot in pool.slots()))
    storage.configure()
    storage.put("head -c 5M /dev/urandom >big")
    pool.login.shell(f"rm -rf {ROOT}/stage/in.*")  # or the cache would make room
    with unreachable(storage):
        job = storage.submit("cksum <big", f"transfer_input_files = {storage.url}/big")
        waiting(pool, "in", 1)
        with faults.full_shared_filesystem():
            pool.rig.heal()
            wait_for("the problem", lambda: "No space left" in pool.status()["transfers"]["in"]["trouble"])
    assert storage.has_big(job)
