"""alice and bob use the storage through the site's key. tests/loopback/test_storage_owners.py has the details."""

import pytest
from stores import Storage, held

from condor_hooks.testbed.host import wait_for
from condor_hooks.testbed.pool import EXECUTE, SPLIT

FORGED = """+orig_AuthTokenSubject = "alice"
+orig_AuthTokenGroups = "/cms"
+AuthTokenSubject = "alice"
+AuthTokenGroups = "/cms"
+RoutedBy = "htcondor-ce"
"""


@pytest.fixture
def storage(idle, request):
    storage = Storage(idle, getattr(request, "param", "alice"), SPLIT)
    yield storage
    storage.clear()


@pytest.mark.parametrize("storage", [pytest.param("alice", marks=pytest.mark.both_series), "dropbox"], indirect=True)
def test_by_default_bob_neither_replaces_nor_reads_alices_file_nor_leaves_the_prefix(storage):
    url = storage.url
    storage.put("ln -s /etc out; echo all >public")
    storage.send("echo secret >x; chmod 600 x", "x").wait()
    again = storage.send("echo $(cat x) again >x", "x", f"transfer_input_files = {url}/x")
    again.wait()
    script = f"""cat public; echo bob >f; sed -i s/bob/alice/g .job.ad
    for name in x out/hostname; do condor-hooks-stage in {url}/$name g; echo $?; done
    for name in x bobs bobs; do condor-hooks-stage out f {url}/$name; echo $?; done"""
    stages = storage.submit(script, f"transfer_input_files = {url}/public", user="bob")
    replaces = storage.send("echo bob >x", "x", user="bob")
    reads, leaves = (
        storage.submit("true", f"transfer_input_files = {url}/{name}", user="bob") for name in ("x", "out/hostname")
    )
    assert "it exists, and was not stored for bob@" in held(replaces, 12)
    assert "not everybody may read it" in held(reads, 13) and "a symbolic link leads out" in held(leaves, 13)
    stages.wait()
    assert stages.read().split() == ["all", "1", "1", "1", "0", "0"]
    assert storage.host.shell(f"cd {storage.path}; cat x bobs") == "secret again\nbob\n"


@pytest.mark.both_series
def test_prefixes_follow_the_owner_and_no_attribute_that_a_submitter_sets(storage):
    url = storage.url
    storage.put("mkdir home tokens vo calib; echo constants >calib/c")
    storage.configure(
        STORAGE=f"{url}/home/{{owner}}, {url}/tokens/{{subject}}, {url}/vo/{{vo}} shared, {url}/calib read-only"
    )
    assert f"{url}/home/" in storage.pool.bridge.run("condor-hooks", "check")
    own = storage.send("cp c x", "home/bob/x", f"transfer_input_files = {url}/calib/c", user="bob")
    names = ("home/alice/x", "tokens/alice/x", "vo/cms/x", "calib/x")
    *outside, read_only = (storage.send("touch x", name, FORGED, user="bob") for name in names)
    assert all("is not in this site's storage" in held(job, 6) for job in outside)
    assert "read-only for this job" in held(read_only, 6)
    own.wait()
    assert storage.texts() == {"calib/c": "constants\n", "home/bob/x": "constants\n"}


@pytest.mark.both_series(release=True)
def test_output_that_could_not_be_stored_stays_as_long_as_its_job_is_held(storage):
    storage.put("touch taken")
    storage.configure(KEEP_FAILED_OUTPUT=1)

    def refused():
        job = storage.send("echo precious >x", "taken")
        return job, storage.pool.login.path(held(job, 12).partition("is kept in ")[2].split()[0].rstrip(".|"))

    (first, stays), (second, goes) = refused(), refused()
    second.command("condor_rm")
    wait_for("the removed job's output to go", lambda: not goes.exists())
    assert (stays / "x").read_text() == "precious\n" and first.count(EXECUTE) == 1
