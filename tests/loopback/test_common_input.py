"""Input files that many jobs have cross the link once."""

import random
import re

from jobs import EVICTED
from processes import wait_for

BIG = random.Random(1).randbytes(3 << 20)
SCRIPT = "wc -c <big; cat tree/a own; echo changed >tree/a"


def submit(bridge, text="a", **attributes):
    files = {"big": BIG, "tree/a": text, "own": "!"}
    return bridge.submit(SCRIPT, files=files, CommonInputFiles="big, tree", **attributes)


def archives(bridge):
    return sorted(bridge.rendezvous.glob("cache/*.tar"))


def sent(bridge):
    return [*map(int, re.findall(r"is sent: (\d+) bytes", bridge.log()))]


def test_jobs_share_one_copy_unless_their_files_or_their_owners_differ(bridge, either_access):
    bridge.start()
    for job in [submit(bridge) for _ in range(5)]:
        assert job.wait().read() == f"{len(BIG)}\na!"
    assert len(archives(bridge)) == 1
    assert submit(bridge, "b").wait().read().endswith("b!") and submit(bridge, Owner="bob").wait()
    assert len(archives(bridge)) == 3 and max(sent(bridge)) < 100000
    bridge.configure(KEEP_INPUT="1s", QUOTA_INTERVAL="1s")
    wait_for(lambda: not archives(bridge), "the copies to be removed")


def test_a_copy_that_is_purged_or_damaged_is_replaced(bridge):
    submit(bridge.start(CACHE_SIZE="5MB")).wait()
    archives(bridge)[0].unlink()
    submit(bridge).wait()
    with archives(bridge)[0].open("r+b") as file:
        file.seek(1 << 20)
        file.write(b"damage")
    job = submit(bridge).wait(reruns=True)
    assert (job.count(EVICTED), job.read()) == (1, f"{len(BIG)}\na!") and "cache" in job.vacate_reason


def test_files_for_which_the_cache_has_no_room_travel_with_the_job(bridge):
    assert submit(bridge.start(CACHE_SIZE="1MB")).wait().read() == f"{len(BIG)}\na!"
    assert not archives(bridge) and sent(bridge)[0] > len(BIG)
