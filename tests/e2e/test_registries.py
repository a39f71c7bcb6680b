"""Jobs whose images lie in a real registry, which their nodes cannot reach."""

import os
import platform
import random

import apps
import oci
import pytest
import registries
from checking import check, failures
from registries import HOST

from condor_hooks.testbed.host import wait_for
from condor_hooks.testbed.pool import EXECUTE, HELD, RENDEZVOUS

ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
SHOW = {"job.sh": f'#!/bin/sh\ncat /which; echo "$FROM_IMAGE"; [ ! -e /removed -a ! -e {RENDEZVOUS} ]\n'}
KEY = "/etc/condor/hpc/key"


@pytest.fixture(scope="module")
def registry(pool):
    with registries.running(pool) as registry:
        pool.configure(CONTAINER_RUNTIME=f"{registry.bin}/apptainer")
        pool.renew_allocations()
        yield registry
    pool.configure()
    pool.renew_allocations()


@pytest.fixture
def fetching(registry, site):
    def configure(**knobs):
        site.configure(registry.knobs, CONTAINER_RUNTIME=f"{registry.bin}/apptainer", BINDS="", **knobs)
        wait_for("the slots to offer it", lambda: [slot["HasDockerURL"] for slot in site.slots()] == [True] * 2)

    return configure


@pytest.fixture(scope="module")
def base(pool):
    links = {f"bin/{name}": oci.Link("busybox") for name in ("sh", "cat", "sleep")}
    return {"bin/": b"", "bin/busybox": pool.ap.path("/usr/bin/busybox").read_bytes(), **links, "removed": b"x"}


def image(base, text, more=None, store=None, architecture=ARCHITECTURE, **options):
    store = oci.Store() if store is None else store
    top = {"which": f"{text}\n".encode(), ".wh.removed": b"", **(more or {})}
    return store, store.image(base, top, architecture=architecture, Env=["FROM_IMAGE=a b", "PATH=/bin"], **options)


def cached(pool):
    return sorted(pool.login.path(RENDEZVOUS).glob("*/cache/*.sif"))


def shown(pool, command, jobs=1):
    job = pool.submit("", command, files=SHOW, jobs=jobs)
    job.wait(times=jobs)
    assert [ad["ExitCode"] for ad in job.history(jobs)] == [0] * jobs
    (text,) = {path.read_text() for path in job.folder.glob("out*")}
    return text


@pytest.mark.both_series
def test_an_image_is_fetched_once_for_all_jobs_and_again_when_its_tag_moves(registry, site, base, fetching):
    fetching()
    store, foreign = image(base, "foreign", architecture="ppc64le", types=oci.DOCKER)
    store, own = image(base, "first", store=store, types=oci.DOCKER)
    first = store.index(foreign, own, types=oci.DOCKER)["digest"]
    command, before = registry.push("grid/app:v1", store), len(cached(site))
    elsewhere = site.submit("", registry.push("other/app:v1", store), files=SHOW)
    assert shown(site, command, jobs=4) == "first\na b\n"
    assert site.bridge_log().count(f"({first} {ARCHITECTURE}) is in the cache") == len(cached(site)) - before == 1

    assert shown(site, registry.push("grid/app:v1", image(base, "second")[0])) == "second\na b\n"
    fetching()  # The daemon starts anew.
    assert shown(site, f"container_image = docker://{HOST}/grid/app@{first}") == "first\na b\n"
    assert site.bridge_log().count(f"({first} {ARCHITECTURE}) is in the cache") == 1

    assert elsewhere.count(EXECUTE) == 0
    assert "REGISTRIES does not include that" in site.bridge.run("condor-hooks", "why", f"{elsewhere.id}.0")


@pytest.mark.both_series(release=True)
def test_a_job_without_an_executable_runs_the_entry_point_of_its_image(registry, site, base, fetching):
    fetching()
    store, _ = image(base, "entered", Entrypoint=["/bin/cat"], Cmd=["/absent"])
    command = registry.push("grid/app:entry", store)
    assert shown(site, f"{command}\nexecutable =\narguments = /which") == "entered\n"


@pytest.mark.both_series(release=True)
def test_a_sif_file_that_apptainer_has_pushed_runs_and_is_fetched_again_after_a_purge(registry, site, fetching):
    fetching()
    site.login.shell(apps.MAKE_IMAGE, "/tmp/pushed", "pushed")
    site.login.shell(f"PATH=$PATH:{registry.bin} apptainer --silent build --force /tmp/pushed.sif /tmp/pushed")
    site.ap.path("/tmp/pushed.sif").write_bytes(site.login.path("/tmp/pushed.sif").read_bytes())
    command = registry.push_sif("grid/sif:1", "/tmp/pushed.sif")
    assert shown(site, command) == "pushed\n\n"
    site.login.shell(f"rm -r {RENDEZVOUS}/*/cache")
    assert shown(site, command) == "pushed\n\n"


@pytest.mark.both_series
def test_an_image_that_cannot_be_had_or_started_holds_its_job_and_costs_no_node(registry, site, base, fetching, series):
    fetching(MAX_NODE_FAILURES=1, CACHE_SIZE="5MB")
    large = {"large": random.Random(1).randbytes(6 << 20)}
    reasons = {
        f"container_image = docker://{HOST}/grid/app:absent": "there is no such image",
        f"container_image = docker://{HOST}/grid/private": "or it is not public",
        f"container_image = docker://{HOST}/grid/../other/app": "a name in lower case",
        registry.push("grid/app:power", image(base, "", architecture="ppc64le")[0]): "it is made for linux/ppc64le",
        registry.push("grid/app:large", image(base, "", large)[0]): "CACHE_SIZE is 5 MiB",
        registry.push("grid/app:empty", image({}, "")[0]): "Cannot start a container from",
    }
    for job, reason in [(site.submit("", command, files=SHOW), reason) for command, reason in reasons.items()]:
        job.wait(HELD)
        ad = job.held()
        assert reason in ad["HoldReason"]
        assert (ad["HoldReasonCode"], ad["HoldReasonSubCode"]) == ((21, 45) if series == 23 else (45, 0))
    site.settle()


def test_an_image_runs_nothing_and_changes_nothing_on_the_bridge(registry, site, base, fetching):
    """Apptainer writes files of its own into an image that it has unpacked."""
    fetching()
    folder, canary = "/var/lib/condor-hooks/bridge", f"touch /var/lib/condor-hooks/bridge/ran.{os.getpid()}"

    def state():
        key = site.bridge.path(KEY)
        return key.read_bytes(), key.stat().st_mode, {*site.bridge.path(folder).glob("[re][an]*")}

    scripts = {f".singularity.d/{name}": f"#!/bin/sh\n{canary}\n".encode() for name in ("test", "env/99-x.sh")}
    links = {"etc/hosts": oci.Link(KEY), "etc/resolv.conf": oci.Link(KEY), ".singularity.d": oci.Link(folder)}
    before = state()
    for tag, files in (("scripts", scripts), ("links", links)):
        store, _ = image(base, tag, files, Entrypoint=["sh", "-c", canary])
        job = site.submit("", registry.push(f"grid/app:{tag}", store), files=SHOW)
        wait_for("the job's end", lambda job=job: job.count(HELD) or job.count(5))
    assert state() == before and "grid/app:scripts (sha256" in site.bridge_log()


def test_the_cache_gives_up_its_oldest_image_but_none_that_a_job_uses(registry, site, base, fetching):
    fetching(CACHE_SIZE="8MB")
    filled = [image(base, str(n), {"filler": random.Random(n).randbytes(2 << 20)})[0] for n in range(3)]
    commands = [registry.push(f"grid/app:{number}", store) for number, store in enumerate(filled)]
    lasting = site.submit("", commands[0], files={"job.sh": "#!/bin/sh\necho up; sleep 600\n"})
    wait_for("the job", lambda: lasting.count(EXECUTE) and lasting.tail() == "up\n")
    oldest = max(cached(site), key=lambda path: path.stat().st_mtime)
    assert [shown(site, command) for command in commands[1:]] == ["1\na b\n", "2\na b\n"]
    wait_for("the removals", lambda: len(cached(site)) == 2)
    assert oldest in cached(site) and sum(path.stat().st_size for path in cached(site)) <= 8 << 20


def test_check_tries_the_registries_and_the_converter(registry, site, fetching):
    fetching()
    lines = [line for line in check(site) if " registries " in line]
    assert [line.split()[0] for line in lines] == ["ok", "ok"] and "converts their images" in lines[1]
    wrong = failures(check(site, registries="conditions.testbed.test:5001", CONDOR_HOOKS_APPTAINER="/bin/false"))
    assert len(wrong) == 2 and "Connection refused" in wrong[0] and "CONDOR_HOOKS_APPTAINER" in wrong[1]
    assert "expected Apptainer" in failures(check(site, "--knobs", CONDOR_HOOKS_APPTAINER="absent"))[0]
