"""Any job in the HPC account can write what the bridge reads there, so the bridge trusts none of it."""

import json
import os
import tarfile

import pytest
from forgery import archive_with, report, sealed, success
from jobs import EVICTED, HELD


def write_report(bridge, job, serial, text, node="cn1"):
    (bridge.folder / "report").write_text(text)
    (bridge.folder / "report").rename(bridge.rendezvous / "reports" / f"{job.attempt()[0]}.{node}.{serial}")


def forge_result(bridge, job, data, size=None, link=None):
    if link:
        job.archive("out").symlink_to(link)
    elif data:
        job.archive("out").write_bytes(data)
    write_report(bridge, job, 10**9, success(job.attempt()[2], data, size))


def test_an_archive_with_a_forbidden_member_is_refused(bridge):
    key = str(bridge.sshd.key)
    members = [
        (("../escaped", {}), "leaves the sandbox"),
        ((f"{bridge.folder}/escaped", {}), "leaves the sandbox"),
        (("key", {"type": tarfile.SYMTYPE, "linkname": key}), "is a link"),
        (("key", {"type": tarfile.LNKTYPE, "linkname": key}), "is a link"),
        (("disk", {"type": tarfile.BLKTYPE}), "a device"),
        ((".job.ad.out", {}), "is not the job's to change"),
    ]
    bridge.start()
    for member, reason in members:
        job = bridge.gated()
        job.running()
        forge_result(bridge, job, archive_with(member))
        assert reason in job.wait(HELD).hold_reason
        assert not [folder for folder, _, files in os.walk(bridge.folder) if "escaped" in files]


def test_output_beyond_the_limits_holds_the_job_whether_the_node_checks_or_not(bridge):
    bridge.start(OUTPUT_ALLOWANCE="10MB", MAX_OUTPUT_FILES=50)
    sparse = bridge.submit("truncate -s 1T big", RequestDisk=5 << 10)
    many = bridge.submit("touch $(seq 60)")
    within = bridge.submit("head -c 14M /dev/zero >big", RequestDisk=5 << 10)
    forged = bridge.gated()
    forged.running()
    forge_result(bridge, forged, b"", size=1 << 40)
    within.wait()
    for job, reason in ((sparse, "that request_disk allows"), (forged, "that request_disk allows"), (many, "50 files")):
        assert reason in job.wait(HELD).hold_reason


def test_malformed_reports_are_refused_with_a_reason_and_disturb_nothing(bridge):
    job = bridge.start().gated()
    job.running()
    good = report()
    reports = {
        "it is too large": "x" * (17 << 20),
        "it is not JSON": sealed("[" * 100000),
        "format version 99": "condor-hooks 99 0 00000000\n",
        "unknown field 'START'": sealed(json.dumps({**good, "START": True})),
        "out of range": sealed(json.dumps({**good, "description": {**good["description"], "cpus": 10**6}})),
    }
    for serial, text in enumerate(reports.values(), 10**9):
        write_report(bridge, job, serial, text)
    write_report(bridge, job, 1, sealed(json.dumps(good)), node="extra")
    fifo = f"reports/{job.attempt()[0]}.cn1.{7 * 10**9}"
    os.mkfifo(bridge.rendezvous / fifo)
    for reason in [*reports, "has no more nodes", f"{fifo}: it is too large, or not a plain file"]:
        bridge.wait_for_log(reason)
    job.finish()
    assert len(bridge.slots()) == 1


@pytest.mark.parametrize("either_access", ["mounted"], indirect=True)
def test_a_link_in_a_mounted_directory_is_not_followed_on_the_bridge(bridge, either_access):
    job = bridge.start().gated()
    job.running()
    data = archive_with(("stolen", {}))
    (bridge.folder / "only-on-the-bridge").write_bytes(data)
    forge_result(bridge, job, data, link=bridge.folder / "only-on-the-bridge")
    job.wait(EVICTED)
    job.finish(starts=None)
    assert not (job.folder / "stolen").exists()
