"""An archive that is damaged or late on the shared filesystem never gives a false success, or a hold."""

import contextlib
import os

import pytest
from jobs import EVICTED
from processes import wait_for

pytestmark = pytest.mark.usefixtures("either_access")


@contextlib.contextmanager
def hold_back(bridge, job, which):
    """Release the job, and keep its input or output archive from being read. Yields the archive's path."""
    if which == "input":
        with bridge.frozen_node():
            job.release(despite_problem=True)
            bridge.wait_for_log(" is sent")
            yield job.archive("in")
    else:
        job.release()
        job.running()
        with bridge.frozen_daemon():
            job.open()
            wait_for(job.archive("out").exists, "the output")
            yield job.archive("out")


@pytest.mark.parametrize("which", ["input", "output"])
@pytest.mark.parametrize("damage", ["truncated", "altered", "missing"])
def test_a_damaged_archive_is_never_a_success_and_the_job_reruns(bridge, which, damage):
    job = bridge.start(HEARTBEAT_INTERVAL="0.5s").gated(hold=True)
    with hold_back(bridge, job, which) as path:
        data = path.read_bytes()
        if damage == "missing":
            path.unlink()
        else:
            path.write_bytes(data[:-1500] if damage == "truncated" else data.replace(b"done on", b"DONE on"))
    job.finish(starts=None)
    assert job.count(EVICTED) == 1


@pytest.mark.parametrize("which", ["input", "output"])
def test_an_archive_that_appears_late_is_waited_for(bridge, small_disks, which):
    """A tmpfs notes when a file is read, as the host's own disk may not."""
    job = bridge.start(HEARTBEAT_INTERVAL="3s").gated(hold=True)
    with hold_back(bridge, job, which) as path:
        whole = path.read_bytes()
        path.write_bytes(whole[:600])
        os.utime(path, (0, path.stat().st_mtime))
    wait_for(lambda: path.stat().st_atime, "the damaged archive to be read")
    path.write_bytes(whole)
    job.finish()
