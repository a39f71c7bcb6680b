"""CVMFS replicas and mirrored files, from a real HTTP server and the bridge to jobs on isolated nodes."""

import shutil
from pathlib import Path

import apps
import pytest
from apps import MAKE_IMAGE
from cvmfs_server import Server
from gated import ROOT, Gated
from tunnelled import refuses, services, slots_say

from condor_hooks.testbed.host import wait_for
from condor_hooks.testbed.pool import EXECUTE, RENDEZVOUS
from condor_hooks.testbed.services import ORIGIN_ROOT

FAKES = Path(__file__).parent / "fakes"
NAME, SOFTWARE, CVMFSEXEC = "sw.example.org", "/gpfs/software", "/gpfs/cvmfsexec"
REPLICA = {
    "SOFTWARE_DIRECTORY": SOFTWARE,
    "CVMFS_REPOSITORIES": f"http://conditions/cvmfs/{NAME}",
    "CVMFS_CACHE": "/srv/cache",
    "CVMFS_INTERVAL": "1s",
    "CVMFSEXEC": f"{CVMFSEXEC}/cvmfsexec",
}


class Stratum(Server):
    def __init__(self, pool, name=NAME):
        super().__init__(pool.rig["conditions"].path(f"{ORIGIN_ROOT}/cvmfs"), name)
        self.pool = pool
        pool.bridge.write(f"/etc/cvmfs/keys/example.org/{name}.pub", self.public_key)

    @property
    def runs(self):
        return self.pool.bridge.path("/tmp/preloads").read_text().split()

    def reaches(self, revision):
        slots_say(self.pool, "CVMFS_sw_example_org_REVISION", revision.__eq__)


@pytest.fixture
def software(site):
    yield site
    site.ap.attempt("condor_rm", "-all")
    site.configure()
    site.bridge.run("rm", "-rf", "/srv/cache", "/srv/db", "/srv/tree", "/srv/dirtabs", "/tmp/preload.wait")
    site.bridge.run("rm", "-rf", "/etc/cvmfs")
    site.login.run("rm", "-rf", SOFTWARE, f"{ROOT}/software")


@pytest.fixture
def stratum(software):
    bridge, login = software.bridge, software.login
    shutil.copy(FAKES / "cvmfs_preload.py", bridge.path("/usr/local/bin/cvmfs_preload"))
    bridge.shell("install -d -o condor /srv/cache; install -o condor /dev/null /tmp/preloads")
    shutil.copytree(FAKES / "cvmfsexec", login.path(CVMFSEXEC))
    login.shell(f"cd {CVMFSEXEC}; install -D -t dist/usr/bin cvmfs2")
    login.write(f"{CVMFSEXEC}/dist/etc/cvmfs/default.conf", "CVMFS_CACHE_BASE=/var/lib/cvmfs\nCVMFS_SHARED_CACHE=yes\n")
    login.run("install", "-d", "-o", "hpcuser", SOFTWARE)
    yield Stratum(software)
    bridge.run("rm", "/usr/local/bin/cvmfs_preload")
    login.run("rm", "-r", CVMFSEXEC)


def problem(pool, name):
    found = services(pool)
    return found and name in found["services"] and found["services"][name]["problem"]


def checks_pass(pool, name, times):
    """Wait until the source has been found unchanged this many more times."""
    attribute, seen = f"{name}_AGE", set()

    def enough():
        seen.add(pool.ap.run("condor_status", "-af:r", attribute, "-constraint", 'CondorHooksNode == "cn1"'))
        return len(seen) > times

    wait_for("more checks", enough)


@pytest.mark.both_series(release=True)
def test_a_replica_follows_its_repository_and_jobs_see_it_as_cvmfs(stratum, software):
    site, setup = software, f"/cvmfs/{NAME}/setup"
    stratum.publish(1, {"setup": "one\n", "lib/a": "a\n"}, lacking="lib/a")
    site.configure(**REPLICA, START='CondorHooksServices == "" || CVMFS_sw_example_org_AGE < 600')
    slots_say(site, "CondorHooksServiceProblem", lambda text: "cvmfs_preload exited" in text and "404" in text)
    first = site.submit(f"cat {setup} /cvmfs/{NAME}/lib/a; id -un; cat /proc/$$/comm; kill -TERM $$")
    site.submit("[ ! -e /cvmfs ]", '+WantServices = ""').wait()
    assert refuses(site, first) and not first.count(EXECUTE)

    stratum.store("a\n")
    first.wait()
    assert (first.read(), first.read("err"), first.history()[0]["ExitSignal"]) == ("one\na\nhpcuser\njob.sh\n", "", 15)
    runs = stratum.runs
    checks_pass(site, "CVMFS_sw_example_org", 2)
    assert stratum.runs == runs

    running = Gated(site, then=f"cp {setup} seen")
    running.running()
    site.bridge.write("/tmp/preload.wait", "")
    stratum.publish(2, {"setup": "two\n", "lib/a": "a\n"})
    wait_for("a run", lambda: stratum.runs[len(runs) :] == ["start"])
    (orphan,) = site.bridge.programs("bin/cvmfs_preload")
    site.configure(**REPLICA)
    wait_for("the next daemon's run", lambda: {*site.bridge.programs("bin/cvmfs_preload")} - {orphan})
    assert orphan not in site.bridge.programs("bin/cvmfs_preload")
    site.bridge.path("/tmp/preload.wait").unlink()
    stratum.reaches(2)
    later = site.submit(f"cat {setup}", f'+WantServices = "{NAME}"')
    later.wait()
    running.finish()
    assert (running.job.read("seen"), later.read()) == ("one\n", "two\n")

    site.login.run("rm", "-r", f"{SOFTWARE}/cvmfs")
    wait_for(
        "a purged replica to be sent again", site.login.path(f"{SOFTWARE}/cvmfs/{NAME}/cvmfschecksum.{NAME}").exists
    )
    again = site.submit(f"cat /cvmfs/{NAME}/lib/a")
    again.wait(reruns=True)
    assert again.read() == "a\n"
    wait_for("the mounts to end", lambda: not any(site.rig[node].pids("cvmfsexec") for node in ("cn1", "cn2")))


def test_a_replica_under_var_is_mounted_and_jobs_wait_while_a_purge_is_repaired(stratum, software):
    site, folder = software, "/var/software"
    stratum.publish(1, {"setup": "one\n", "lib/a": "a\n"})
    for host in (site.login, site.rig["cn1"], site.rig["cn2"]):
        host.run("ln", "-sfT", SOFTWARE, folder)
    site.configure(**{**REPLICA, "SOFTWARE_DIRECTORY": folder})
    findings = site.bridge.attempt("condor-hooks", "check").stdout.splitlines()
    assert findings and not [line for line in findings if "CVMFS" in line and not line.startswith("ok")]
    stratum.reaches(1)

    site.bridge.write("/tmp/preload.wait", "")
    purged = stratum.path_in_cache("a\n")
    site.bridge.run("rm", f"/srv/cache/{NAME}/{purged}")
    site.login.run("rm", f"{SOFTWARE}/cvmfs/{NAME}/{purged}")
    slots_say(site, "CondorHooksServiceProblem", lambda text: f"{NAME}: files of its copy were purged" in text)
    job = site.submit(f"cat /cvmfs/{NAME}/lib/a", '+WantServices = "cvmfs"')
    assert refuses(site, job)
    site.bridge.path("/tmp/preload.wait").unlink()
    job.wait()
    assert job.read() == "a\n"


def test_a_repository_that_cannot_be_mounted_stops_only_the_jobs_that_need_it(stratum, software):
    for server in (stratum, Stratum(software, "bad.example.org")):
        server.publish(1, {"setup": "one\n"})
    software.login.write(f"{CVMFSEXEC}/dist/etc/cvmfs/config.d/bad.example.org.local", "echo no key >&2; exit 1\n")
    both = f"http://conditions/cvmfs/bad.example.org, {REPLICA['CVMFS_REPOSITORIES']}"
    software.configure(**{**REPLICA, "CVMFS_REPOSITORIES": both})
    wait_for("the reason", lambda: "CVMFSEXEC did not mount" in (problem(software, "bad.example.org") or ""))
    slots_say(software, "CondorHooksServices", NAME.__eq__)
    job = software.submit("cat /cvmfs/*/setup", f'+WantServices = "{NAME}"')
    job.wait()
    assert job.read() == "one\n"


def test_a_replica_can_be_partial_and_filled_through_a_mount(stratum, software, faults):
    stratum.publish(7, {"wanted/a": "a\n", "other/b": "b\n"})
    software.bridge.write(f"/srv/dirtabs/{NAME}", "/wanted\n")
    with faults.mounted() as mount:
        software.bridge.run("mkdir", f"{mount}/cvmfs", user="condor")
        knobs = {"SOFTWARE_DIRECTORY": RENDEZVOUS, "CVMFS_CACHE": f"{mount}/cvmfs", "CVMFS_CACHE_MOUNTED": "true"}
        try:
            software.configure(**{**REPLICA, **knobs}, CVMFS_DIRTABS="/srv/dirtabs")
            job = software.submit(f"cd /cvmfs/{NAME}; find . -type f")
            job.wait()
        finally:
            software.configure()
            software.login.run("rm", "-r", f"{RENDEZVOUS}/cvmfs")
    assert job.read() == "./wanted/a\n"


@pytest.mark.parametrize("contained", [False, True])
def test_a_mirrored_tree_is_bound_as_cvmfs(software, contained):
    site, knobs = software, {"MIRRORS": "tree=/srv/tree", "MIRROR_INTERVAL": "1s"}
    site.bridge.shell(MAKE_IMAGE, "/srv/tree/unpacked.example.org/busybox", "from cvmfs")
    site.bridge.write(f"/srv/tree/{NAME}/setup", "tree\n")
    if contained:
        knobs["CONTAINER_RUNTIME"] = f"{apps.install('apptainer')}/apptainer"
        knobs["DEFAULT_IMAGE"] = "/cvmfs/unpacked.example.org/busybox"
    site.configure(**knobs, CVMFS_TREE="/gpfs/nowhere")
    if contained:
        site.renew_allocations()
    slots_say(
        site, "CondorHooksServiceProblem", "cvmfs: The node has nothing in /gpfs/nowhere: check CVMFS_TREE".__eq__
    )
    site.configure(**knobs, CVMFS_TREE=f"{ROOT}/software/files/tree")
    script = (
        f"#!/bin/sh\ncat /cvmfs/{NAME}/setup $CONDOR_HOOKS_MIRROR_TREE/{NAME}/setup; true >/cvmfs/new || echo kept\n"
    )
    nested = "cat /which" if contained else "unshare -rm echo nested"
    jobs = [
        site.submit("", f'requirements = CondorHooksNode == "{node}"', files={"job.sh": script + nested})
        for node in ("cn1", "cn2")
    ]
    for job in jobs:
        job.wait()
        assert job.read() == f"tree\ntree\nkept\n{'from cvmfs' if contained else 'nested'}\n"
    assert not site.rig["cn1"].path("/cvmfs").exists()
    if contained:
        site.configure()
        site.renew_allocations()


def test_a_running_job_keeps_its_version_of_a_mirror_while_the_next_is_switched_in(software):
    site, bridge = software, software.bridge
    bridge.shell("mkdir -p /srv/db/sub; cd /srv/db; echo 1 >a; echo 1 >'sub/ b$*'; echo same >big; ln -s a link")
    bridge.write("/srv/tree/site.xml", "<site/>\n")
    site.configure(MIRRORS="db = /srv/db, Site=/srv/tree/site.xml", MIRROR_INTERVAL="1s")
    read = "cd $CONDOR_HOOKS_MIRROR_DB; cat a link sub/* $CONDOR_HOOKS_MIRROR_SITE; stat -c %i.%A big"
    running = Gated(site, then=f"({read}) >seen")
    running.running()
    (old, _) = slots_say(site, "MIRROR_db_VERSION", bool)

    bridge.shell("cd /srv/db; touch -r a /tmp/time; echo 2 | tee a sub/* >/dev/null; touch -r /tmp/time a")
    slots_say(site, "MIRROR_db_VERSION", old.__ne__)
    later = site.submit(read)
    later.wait()
    running.finish()
    before, after = running.job.read("seen").split(), later.read().split()
    assert (before[:4], after[:4]) == (["1", "1", "1", "<site/>"], ["2", "2", "2", "<site/>"])
    assert before[4] == after[4] and after[4].endswith(".-r--r--r--")
    assert site.login.run("cat", f"{ROOT}/software/files/db/a", f"{ROOT}/software/files/site") == "2\n<site/>\n"

    bridge.run("mv", "/srv/db", "/srv/tree/")
    assert wait_for("the problem", lambda: problem(site, "db")).endswith("No such file or directory; check MIRRORS")
    still = site.submit(read)
    still.wait()
    assert still.read() == later.read()
