"""No problem with the shared filesystem may lose a job, complete it twice, report a false success or hold it."""

import contextlib
import os
import shutil

import processes
import pytest

pytestmark = pytest.mark.usefixtures("either_access")


def test_a_purged_folder_is_made_again(bridge):
    job = bridge.start().gated()
    job.running()
    shutil.rmtree((bridge.rendezvous / "reports").rename(bridge.rendezvous.with_name("purged")))
    job.finish()


def test_a_full_shared_filesystem_pauses_the_site_and_loses_nothing(bridge, small_disks):
    bridge.start().configure(HEARTBEAT_TIMEOUT="5s")  # An agent may need longer to start.
    running, ending = bridge.gated(), bridge.gated("head -c 5M /dev/zero >big")
    running.running(), ending.running()
    with bridge.full_disk("shared"):
        bridge.wait_for_problem("full")
        ending.open()
        bridge.outlast(6)
    ending.finish()
    running.finish()
    assert (ending.folder / "big").stat().st_size == 5 << 20


@pytest.mark.parametrize("pattern", ["*/*.orders/*[0-9]", "reports/*.cn1.*[0-9]"], ids=["orders", "reports"])
def test_truncated_orders_and_reports_are_made_up_for(bridge, pattern):
    hit = []

    def truncate():
        with contextlib.suppress(OSError):
            for path in bridge.rendezvous.glob(pattern):
                if len(hit) < 3 and path.name not in hit and path.stat().st_size:
                    os.truncate(path, path.stat().st_size // 2)
                    hit.append(path.name)

    bridge.start()
    with processes.repeatedly(truncate, 0.002):
        for _ in range(20):  # the reader may be quicker than the damage
            bridge.gated().finish()
            if len(hit) == 3:
                break
    assert len(hit) == 3
