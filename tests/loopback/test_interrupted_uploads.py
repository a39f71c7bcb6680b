"""Large uploads that go wrong half-way, by the scp plugin and by the transfer queue, to both kinds of server."""

import contextlib
import os
import signal

import processes
import pytest
from storage_host import BIG

pytestmark = pytest.mark.parametrize(
    "upload",
    [
        ("plugin", "shell"),
        ("plugin", "sftp"),
        ("queue", "shell"),
        pytest.param(("queue", "sftp"), marks=pytest.mark.release),
    ],
    ids="-".join,
    indirect=True,
)


@pytest.fixture
def upload(request, storage, big_file):
    """A function that sends the big file, and returns the error if there is one."""
    sender, server = request.param
    if server == "sftp":
        storage.sshd.configure("ForceCommand internal-sftp")

    def send(streams=4, **knobs):
        if sender == "plugin":
            return storage.upload_by_plugin(big_file.path, "big", STREAMS=streams, **knobs)
        return storage.upload_by_queue(big_file.path, "big", **knobs)

    return send


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stalled"])
def test_a_link_that_is_lost_in_mid_file_resumes(storage, big_file, upload, number):
    seen = []

    def strike():
        if not seen and storage.relay.uploaded > 0.6 * BIG:
            seen.append(storage.files())
            processes.send(storage.sshd.pids(), number)

    storage.relay.on_upload = strike
    assert upload(streams=1, STALL_TIMEOUT=5 if number == signal.SIGSTOP else 120) == ""
    (files,) = seen
    assert files and "big" not in files
    assert storage.has_only("big", big_file.digest)
    assert BIG < storage.relay.uploaded < 1.35 * BIG


@pytest.mark.parametrize("always", [False, True], ids=["once", "always"])
def test_corrupted_bytes_never_get_the_final_name(storage, big_file, upload, always):
    strikes = []

    def corrupt():
        if storage.relay.uploaded > 0.9 * BIG and (always or not strikes):
            for path in storage.folder.glob(".*.partial"):
                with contextlib.suppress(FileNotFoundError), path.open("r+b", buffering=0) as partial:
                    strikes.append(os.pwrite(partial.fileno(), b"corrupted", 1000))

    storage.relay.on_upload = corrupt
    error = upload()
    assert strikes
    if always:
        assert "its adler32 checksum was wrong 3 times" in error
        assert storage.files() == {}
    else:
        assert error == "" and storage.has_only("big", big_file.digest)
