"""The agent acts for a job from outside its confinement, and follows the job's links no further than the job could."""

import sys
import tempfile

import pytest
from jobs import HELD
from processes import wait_for

SECRET = "the account's own\n"


@pytest.fixture
def private(bridge):
    """A folder that the account can use and jobs do not see."""
    folder = bridge.folder / "private"
    folder.mkdir()
    (folder / "key").write_text(SECRET)
    yield folder
    assert {path.name: path.read_text() for path in folder.iterdir()} == {"key": SECRET}
    assert not any(SECRET in path.read_text() for path in bridge.folder.glob("[js][ot]*/**/*") if is_output(path))


def is_output(path):
    return path.is_file() and "state" not in path.parts


def test_a_link_returns_what_the_job_could_read_through_it_and_nothing_else(bridge, private):
    bridge.start(**bridge.storage_knobs)
    links = f"ln -s {private}/key hidden; ln -s /etc/passwd public; echo mine >/tmp/file; ln -s /tmp/file own"
    unlisted = bridge.submit(f"{links}; ln -s ../../lock beside; ln -s /proc/self/environ agents; ln -s loop loop")
    through_folder = bridge.submit(f"ln -s {private} folder", TransferOutput="folder/key")
    in_folder = bridge.submit(f"mkdir folder; ln -s {private}/key folder/", TransferOutput="folder")
    to_url = bridge.submit(f"ln -s {private}/key made", TransferOutputRemaps=f"made = {bridge.storage_url}/made")
    unlisted.wait(), to_url.wait(), through_folder.wait(HELD), in_folder.wait()
    assert not [*(in_folder.folder / "folder").iterdir()]
    assert {path.name for path in unlisted.folder.iterdir()} == {"job.sh", "out", "err", "public", "own"}
    assert (unlisted.read("own"), unlisted.read("public")[:5]) == ("mine\n", "root:")


def test_a_stream_that_is_replaced_with_a_link_shows_nothing(bridge, private):
    job = bridge.start().gated(before=f"echo seen >&2; ln -sf {private}/key _condor_stdout")
    job.running()
    sandbox = wait_for(lambda: [*bridge.folder.glob("state/slots/*/execute/dir_*")], "the sandbox")[0]
    wait_for(lambda: any(path.read_text() for path in sandbox.rglob("_condor_stderr")), "the tail of stderr")
    assert not any(path.read_text() for path in sandbox.rglob("_condor_stdout"))
    job.remove()


def test_a_job_cannot_move_aside_what_is_mounted_below_its_own_tmp(bridge):
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        rename = f"{sys.executable} -c 'import os, sys; os.rename(sys.argv[1], sys.argv[1] + \"2\")'"
        script = f"for folder in $(realpath $_CONDOR_BIN/.. $_CONDOR_BIN/../..); do {rename} $folder; done"
        assert bridge.start(SCRATCH=scratch).submit(script).wait().read("err").count("resource busy") == 2


def test_staging_neither_reads_nor_writes_through_a_link(bridge, private):
    bridge.start(**bridge.storage_knobs)
    (bridge.storage / "in").write_text("planted")
    public = bridge.folder / "jobs" / "read-only"
    public.mkdir()
    bridge.configure(BINDS=f"{public}:{public}:ro")
    url = bridge.storage_url
    tries = [f"out hidden/key {url}/a", f"out file {url}/b", f"in {url}/in hidden/new", f"in {url}/in hidden/deep/new"]
    tries += [f"in {url}/in public/new", f"in {url}/in own/deep/new"]
    script = f"ln -s {private} hidden; ln -s {private}/key file; ln -s {public} public; ln -s /tmp own\n"
    job = bridge.submit(
        script + "".join(f"condor-hooks-stage {words}; echo $?\n" for words in tries) + "cat /tmp/deep/*"
    )
    assert job.wait().read().split() == ["1", "1", "1", "1", "1", "0", "planted"]
    assert not [*public.iterdir()]
