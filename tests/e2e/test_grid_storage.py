"""Jobs on isolated nodes with a real xrootd server: by its own clients, and through URLs in the submit file."""

import json
import secrets
import zlib

import apps
import cmssw
import pytest
from checking import check, failures
from gated import Gated
from stores import held

from condor_hooks.testbed import grid_storage
from condor_hooks.testbed.host import wait_for
from condor_hooks.testbed.pool import EXECUTE, HELD, RENDEZVOUS

SERVERS = {"root": "root://storage/", "davs": "davs://storage:1094", "https": "https://storage:1094"}
WITH_TOKEN = "transfer_input_files = token\nenvironment = BEARER_TOKEN_FILE=token"
NAMES = ["with space", "quo'te", "$(touch pwned)", "naïve-名前", "%41#y"]


class Grid:
    """A fresh public folder on the storage, and a private one."""

    def __init__(self, pool):
        self.pool, self.host, name = pool, pool.rig["storage"], secrets.token_hex(4)
        self.public, self.private, self.scope = f"/data/{name}", f"/data/private/{name}", f"/private/{name}"
        self.host.run("mkdir", "-p", self.public, self.private, user="alice")

    def configure(self, **knobs):
        more = "CONDOR_HOOKS_SITE_DEMO_STORAGE = $(CONDOR_HOOKS_SITE_DEMO_STORAGE) https://storage:1094/data\n"
        self.pool.configure(self.pool.bridge.path("/opt/testbed/xrootd.conf").read_text() + more, **knobs)
        wait_for("the slots to offer it", lambda: [slot["HasXrootd"] for slot in self.pool.slots()] == [True] * 2)

    def token(self, *rights, **options):
        return grid_storage.token(self.host, " ".join(f"storage.{right}:{self.scope}" for right in rights), **options)

    def put(self, script):
        self.host.shell(f"public={self.public} private={self.private}; {script}", user="alice")

    def run(self, script, commands="", **options):
        job = self.pool.submit(f"exec 2>&1; public={self.public} private={self.private}\n{script}", commands, **options)
        job.wait()
        return job.read()

    def texts(self, folder):
        top = self.host.path(folder)
        return {str(path.relative_to(top)): path.read_text() for path in top.rglob("*") if path.is_file()}

    def cached(self):
        return sorted(path.stat().st_size for path in self.pool.login.path(RENDEZVOUS).glob("*/stage/in.*/data"))


@pytest.fixture(scope="module")
def configured(pool):
    Grid(pool).configure()
    yield
    pool.configure()


@pytest.fixture
def grid(configured, idle):
    grid = Grid(idle)
    yield grid
    grid.host.run("rm", "-rf", grid.public, grid.private)


@pytest.fixture
def changed(grid):
    """For a test that changes the knobs."""
    yield grid
    grid.configure()


@pytest.mark.both_series
def test_xrootds_own_clients_read_examine_and_write_and_get_its_errors(grid):
    grid.put("head -c 40M /dev/urandom >$public/big; echo secret >$private/file; : >$public/empty")
    checksum = f"{zlib.adler32(grid.host.path(f'{grid.public}/big').read_bytes()):08x}"
    script = """
        xrdcp -s --cksum adler32:source root://storage/$public/big big >/dev/null 2>&1 && xrdadler32 big
        xrdcp -s root://storage:1094/$public/empty - && xrdfs storage query checksum $public/big
        xrdfs storage stat $public/big | grep Size; xrdfs storage stat $public | grep -o IsDir
        for path in $public/absent $private/file /etc/passwd $public; do
            xrdcp -N root://storage/$path x 2>&1 | grep -m1 -o '\\[30..\\]' | uniq
        done
        echo one >x; xrdcp -s --cksum adler32 x root://storage/$private/new/x &>/dev/null &&
            xrdcp -s root://storage/$private/new/x -
        echo two >x; xrdcp -N x root://storage/$private/new/x 2>&1 | grep -o exists
        xrdcp -sf x root://storage/$private/new/x; xrdcp -s root://storage/$private/new/x -
        xrdcp -Nf x root://storage/$private/file 2>&1 | grep -m1 -o '\\[30..\\]' | uniq
        /usr/bin/python3 -c "from XRootD import client
file = client.File(); file.open('root://storage/$public/big'); whole = open('big', 'rb').read()
print(all(whole[c.offset:][:c.length] == c.buffer for c in file.vector_read([(7, 9), (30 << 20, 99)])[1]))
import glob, os, time; file = client.File(); file.open('root://storage/$private/last', 8); file.write(b'unawaited')
file.close(callback=lambda *_: None); time.sleep(0.1)
# Another thread sends the request, and it has done so once only this one wants to run.
while sum(') R ' in open(path).read() for path in glob.glob('/proc/self/task/*/stat')) > 1: time.sleep(0.01)
print(flush=True); os._exit(0)"
    """
    assert grid.run(script, "transfer_output_files = x").split() == [
        *(checksum, "big", "adler32", checksum, "Size:", str(40 << 20), "IsDir"),
        *("[3011]", "[3010]", "[3010]", "[3016]", "one", "exists", "two", "[3010]", "True"),
    ]
    assert grid.texts(grid.private) == {"file": "secret\n", "new/x": "two\n", "last": "unawaited"}


def test_a_cached_file_goes_only_to_a_job_whose_own_credential_could_read_it(grid):
    grid.put("head -c 12345 /dev/zero | tr '\\0' s >$private/file")
    script = "xrdcp -N root://storage/$private/file - 2>&1 | grep -m1 -o '\\[30..\\]\\|^sss' | uniq"
    tokens = [grid.token("read"), grid.token("read"), grid.token("create"), "forged"]
    said = [grid.run(script, WITH_TOKEN, files={"token": token}, user="bob") for token in tokens]
    assert [*said, grid.run(script, user="bob")] == ["sss\n", "sss\n", *["[3010]\n"] * 3]
    assert grid.cached().count(12345) == 1
    state = b"".join(path.read_bytes() for path in grid.pool.bridge.path("/var/lib/condor-hooks/bridge").glob("*.sq*"))
    assert tokens[0].encode() not in state and tokens[0] not in grid.pool.bridge_log()


def test_nobody_else_on_the_node_can_use_a_jobs_endpoint(grid):
    grid.put("echo text >$public/file")
    gated = Gated(grid.pool, before="getent hosts storage")
    node = grid.pool.rig[gated.running()]
    address = wait_for("the address", gated.job.tail).split()[0].rpartition(":")[2]
    command = [
        "env",
        "XRD_CONNECTIONRETRY=1",
        "XRD_CONNECTIONWINDOW=2",
        "xrdcp",
        f"root://{address}/{grid.public}/file",
    ]
    done = node.attempt(*command, "-", user="hpcuser")
    assert address.startswith("127.") and done.returncode and not done.stdout


@pytest.mark.both_series
@pytest.mark.parametrize("scheme", SERVERS)
def test_inputs_outputs_and_staged_folders_go_with_the_jobs_own_token(grid, scheme):
    url = SERVERS[scheme] + grid.private
    grid.put("mkdir -p $private/in/sub; echo a >$private/in/sub/a; echo b >$private/b")
    script = f"""cat b; condor-hooks-stage in {url}/in got; cat got/sub/a
        mkdir -p tree/empty tree/d; while read -r name; do echo "$name" >"tree/d/$name"; done <names
        condor-hooks-stage out tree {url}/staged/; condor-hooks-stage in {url}/staged/tree back; diff -r tree back
        echo made >result"""
    commands = f"{WITH_TOKEN}\ntransfer_input_files = token, names, {url}/b\ntransfer_output_files = result\n"
    commands += f'transfer_output_remaps = "result = {url}/out/result"'
    files = {"token": grid.token("read", "create"), "names": "".join(f"{name}\n" for name in NAMES)}
    assert grid.run(script, commands, files=files) == "b\na\n"
    staged = {f"staged/tree/d/{name}": f"{name}\n" for name in NAMES}
    assert grid.texts(grid.private) == {"in/sub/a": "a\n", "b": "b\n", "out/result": "made\n", **staged}
    assert grid.host.path(f"{grid.private}/staged/tree/empty").is_dir()


@pytest.mark.parametrize("scheme", ["root", "davs"])
def test_a_proxy_serves_too(grid, scheme):
    folder = f"/data/private/carol/{scheme}"
    url = SERVERS[scheme] + folder
    iwd = grid.pool.prepare({"job.sh": "#!/bin/sh\ncat in >result\n", "proxy": grid_storage.proxy(grid.host, "carol")})
    grid.pool.ap.path(f"{iwd}/proxy").chmod(0o600)
    grid.put(f"mkdir -p {folder}; echo hers >{folder}/in")
    commands = f'x509userproxy = proxy\ntransfer_input_files = {url}/in\ntransfer_output_remaps = "result = {url}/out"'
    grid.pool.submit_from(iwd, commands).wait()
    assert grid.texts(folder) == {"in": "hers\n", "out": "hers\n"}


@pytest.mark.parametrize("scheme", ["root", "davs"])
def test_the_sites_token_keeps_owners_apart(grid, scheme):
    url = f"{SERVERS[scheme]}{grid.private}/file"
    script = f"echo $1 >x; condor-hooks-stage out x {url}; condor-hooks-stage in {url} y && cat y"
    said = [grid.run(script, f"arguments = {n}", user=user) for n, user in enumerate(("alice", "alice", "bob"))]
    assert said[:2] == ["0\n", "1\n"] and said[2].count("was not stored for bob") == 2
    assert grid.texts(grid.private) == {"file": "1\n"}


@pytest.mark.both_series
def test_a_job_that_was_held_for_its_output_stores_it_and_does_not_run_again(grid):
    runs = grid.pool.login.path(f"/gpfs/projects/demo/{secrets.token_hex(4)}")
    url = f"root://storage/{grid.private}"
    commands = f'{WITH_TOKEN}\naccounting_group = {runs.name}\ntransfer_output_remaps = "result = {url}/wrong"'
    script = f"echo run >>/gpfs/projects/demo/{runs.name}; echo said; echo made | tee result >home; exit 3"
    job = grid.pool.submit(script, commands, files={"token": grid.token("read")})
    assert "with the job's own credential" in held(job, 12)
    (job.folder / "token").write_text(grid.token("create"))
    grid.pool.ap.run("condor_qedit", job.id, "TransferOutputRemaps", f'"result = {url}/right"', user="alice")
    job.command("condor_release")
    wait_for("the job's end", lambda: job.count(5) or job.count(HELD) > 1)
    assert (runs.read_text(), grid.texts(grid.private)) == ("run\n", {"right": "made\n"})
    assert (job.read(), job.read("home"), job.history()[0]["ExitCode"]) == ("said\n", "made\n", 3)
    assert "Job does not run again" in job.log
    rows = json.loads(grid.pool.bridge.run("condor-hooks", "usage", "--json", "--period=year", "--by=group"))
    assert [row["wasted_core_hours"] for row in rows if row["group"] == runs.name] == [0]
    wait_for("its files to go", lambda: not [*grid.pool.login.path(RENDEZVOUS).glob("*/stage/[0-9a-f]*")])
    runs.unlink()


def test_a_token_that_is_renewed_while_its_transfer_waits_is_used(grid, credentials):
    ap, stored = grid.pool.ap, "/var/lib/condor/oauth/alice/demo.use"
    before = ap.path(stored).read_text()
    try:
        ap.write(stored, json.dumps({"access_token": grid.token("create", lifetime=-1)}), 0o600)
        remap = f'transfer_output_remaps = "x = demo+davs://storage:1094{grid.private}/x"'
        job = grid.pool.submit("echo made >x", f"use_oauth_services = demo\n{remap}")
        wait_for("the transfer to wait", lambda: "the job's token has expired" in grid.pool.bridge_log())
        ap.write(stored, json.dumps({"access_token": grid.token("create")}), 0o600)
        job.wait()
        assert grid.texts(grid.private) == {"x": "made\n"}
    finally:
        ap.write(stored, before, 0o600)


@pytest.mark.both_series(release=True)
def test_readers_wait_without_a_timeout_and_stop_matching_while_others_go_on(changed):
    grid, pool = changed, changed.pool
    grid.configure(MAX_READ_BACKLOG=1)
    grid.put("echo early >$public/early; echo late >$public/late")
    grid_storage.control(grid.host, "stop")
    try:
        reader = pool.submit(
            f"XRD_STREAMTIMEOUT=8 XRD_TIMEOUTRESOLUTION=1 xrdcp -s root://storage/{grid.public}/late -"
        )
        wait_for("closed slots", lambda: all(slot["CondorHooksReadProblem"] for slot in pool.slots()))
        named = f"root://storage/{grid.public}/early"
        declared = pool.submit(f"xrdcp -s {named} -", f'+XrootdInputs = "{named}"\naccounting_group = declared')
        pool.submit("sleep 10").wait()
        wait_for("the reason in its log", lambda: "since it reads from the site's storage" in declared.log)
        assert declared.count(EXECUTE) == 0 and declared.queued()[0]["NumShadowStarts"] == 1
        assert "no job that reads" in pool.bridge.run("condor-hooks", "why", f"{declared.id}.0")
    finally:
        grid_storage.control(grid.host, "start")
    for job, text in ((reader, "late\n"), (declared, "early\n")):
        job.wait(reruns=job is declared)
        assert job.read() == text
    story = pool.bridge.run("condor-hooks", "logs", reader.id)
    assert float(story.partition(" s of waiting for input")[0].split()[-1]) > 10
    rows = json.loads(pool.bridge.run("condor-hooks", "usage", "--json", "--period=year", "--by=group", "--data-wait"))
    assert [row["data_wait_core_hours"] > 0 for row in rows if row["group"] == "declared"] == [True]


def test_a_job_in_a_container_follows_the_rendered_catalogue(changed):
    grid, pool = changed, changed.pool
    grid.put("mkdir $public/store; echo event >$public/store/file")
    runtime = f"{apps.install('apptainer')}/apptainer"
    grid.configure(CONTAINER_RUNTIME=runtime, STORAGE=f"root://storage/{grid.public}/store read-only")
    pool.renew_allocations()
    try:
        render = ["condor-hooks", "xrootd", "render", "--site", "DEMO"]
        files = [pool.bridge.run(*render, name) for name in ("site-local-config.xml", "storage.json")]
        ((_, url),) = cmssw.physical_names(*files, "/store/file")
        pool.login.shell(apps.MAKE_IMAGE, "/gpfs/images/reader", "the image")
        commands = "container_image = /gpfs/images/reader\ntransfer_container = false"
        contained = pool.submit("", commands, files={"job.sh": "#!/bin/sh\ncat /which /etc/hosts\n"})
        contained.wait()
        assert grid.run(f"xrdcp -s {url} -") == "event\n"
        which, first, *_ = contained.read().splitlines()
        assert which == "the image" and first.startswith("127.") and first.endswith(" storage")
    finally:
        grid.configure()
        pool.renew_allocations()


def test_check_tries_each_prefix_and_names_the_knob_that_is_wrong(grid):
    lines = [line for line in check(grid.pool) if "//storage" in line]
    assert [line.split()[0] for line in lines] == ["ok"] * 3
    for scheme in ("root", "davs"):
        url = f"{SERVERS[scheme]}/data"
        cases = {
            "STORAGE_CA": {"storage": url, "storage_ca": "/etc/ssl/certs"},
            "STORAGE, or the": {"storage": f"{url}/absent"},
            "open the way": {"storage": f"{scheme}://storage:1095//data"},
            "STORAGE_TOKEN": {"storage": url, "storage_token": "/absent"},
        }
        for advice, knobs in cases.items():
            (wrong,) = failures(check(grid.pool, **knobs))
            assert advice in wrong
