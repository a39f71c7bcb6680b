"""What `condor-hooks status` shows of a running daemon."""

import os

from processes import wait_for

from condor_hooks import __version__


def test_the_status_counts_the_nodes_by_their_agents_version(bridge):
    bridge.start(ALLOCATIONS=2)
    wait_for(lambda: f"  Agents: 2 of version {__version__}\n" in bridge.run("status"), "both agents in the status")


def test_a_full_state_disk_raises_an_alarm_until_there_is_room(small_disks, bridge):
    bridge.start()
    with bridge.full_disk("state"):
        bridge.wait_for_log("No space left on device")
        os.utime(bridge.state / "statistics.json", (0, 0))  # as if the disk had been full for long
        wait_for(lambda: "store" in bridge.status()["alarms"], "the alarm")
    wait_for(lambda: not bridge.status()["alarms"], "the alarm to go")
