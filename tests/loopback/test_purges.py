"""Files and folders vanish from the shared filesystem under live nodes."""

import shutil
import subprocess

import pytest
from jobs import EVICTED
from processes import repeatedly, wait_for

EMPTY_FOLDERS = ["-type", "d", "-empty"]


def purge(bridge, *conditions):
    subprocess.run(["find", bridge.knobs["DIRECTORY"], *conditions, "-delete"], capture_output=True)


@pytest.mark.parametrize(
    "conditions", [EMPTY_FOLDERS, ["-type", "f"], ["-mindepth", "3"]], ids=["empty folders", "files", "both"]
)
def test_a_node_repairs_what_a_purge_has_taken_and_its_job_goes_on(bridge, conditions):
    running = bridge.start().gated()
    running.running()
    allocations = bridge.allocations()
    purge(bridge, *conditions)
    running.finish()
    assert bridge.submit("echo new").wait().read() == "new\n"
    assert bridge.allocations() == allocations and len([*bridge.rendezvous.glob("*/agent.pyz")]) == 1


def test_a_site_starts_and_moves_files_under_a_purge_that_comes_again_and_again(bridge):
    (bridge.storage / "in").write_text("text")
    urls = {"TransferInput": f"{bridge.storage_url}/in", "TransferOutputRemaps": f"made = {bridge.storage_url}/made"}
    with repeatedly(lambda: purge(bridge, "-mindepth", "1", *EMPTY_FOLDERS), 2):
        bridge.start(**bridge.storage_knobs).submit("cp in made", **urls).wait()
    assert (bridge.storage / "made").read_text() == "text"


@pytest.mark.usefixtures("either_access")
def test_a_node_whose_directory_is_removed_leaves_and_its_job_reruns(bridge):
    job = bridge.start().gated()
    job.running()
    directory = bridge.knobs["DIRECTORY"]
    shutil.rmtree(directory.rename(directory.with_name("purged")))
    job.running(2)
    job.finish(starts=2)
    assert job.count(EVICTED) >= 1 and "folder has been removed" in bridge.log()


def test_a_node_outlasts_a_filesystem_that_is_away_for_a_while(bridge):
    job = bridge.start(MOUNTED_DIRECTORY=bridge.knobs["DIRECTORY"]).gated()
    job.running()
    directory = bridge.knobs["DIRECTORY"]
    with bridge.frozen_daemon():  # It would make the directory again, which it cannot do on a filesystem that is away.
        away = directory.rename(directory.with_name("away"))
        wait_for(lambda: "cannot read its orders" in next(away.glob("*/*/log")).read_text(), "the node to notice")
        away.rename(directory)
    job.finish()


def test_a_node_that_reports_but_gets_no_orders_is_given_up(bridge):
    bridge.start(HEARTBEAT_TIMEOUT="4s")
    (orders,) = bridge.rendezvous.glob("*/cn1.orders")
    orders.with_name("link").symlink_to("/dev/null")
    with bridge.frozen_node():
        shutil.rmtree(orders)
        orders.with_name("link").rename(orders)
    assert bridge.submit("echo ran").wait(reruns=True).read() == "ran\n"
    assert "none of its orders" in bridge.log()
