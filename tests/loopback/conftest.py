"""The middle level of tests: real programs on loopback, with no HTCondor, no batch system and no root."""

import contextlib
import tempfile
import types
from pathlib import Path

import pytest
from disks import SmallDisks
from harness import Bridge
from openssh import Sshd
from storage_host import BIG, StorageHost, write_random


@pytest.fixture
def short_tmp_path():
    """A folder for sockets, whose paths may have only 107 bytes."""
    with tempfile.TemporaryDirectory(prefix="lb") as folder:
        yield Path(folder)


@pytest.fixture
def sshd(tmp_path_factory):
    with contextlib.closing(Sshd(tmp_path_factory.mktemp("sshd"))) as server:
        yield server


@pytest.fixture
def small_disks():
    """With this, the bridge's STATE_DIR, the shared filesystem and the first node's scratch space can be filled."""
    with contextlib.closing(SmallDisks()) as disks:
        yield disks


@pytest.fixture
def bridge(request, short_tmp_path, sshd):
    """A bridge whose daemon the test has yet to `start`."""
    disks = request.getfixturevalue("small_disks") if "small_disks" in request.fixturenames else None
    with contextlib.closing(Bridge(short_tmp_path, sshd, disks)) as bridge:
        yield bridge


@pytest.fixture
def storage(bridge, tmp_path_factory):
    with contextlib.closing(StorageHost(bridge, tmp_path_factory.mktemp("storage"))) as host:
        yield host


@pytest.fixture(scope="module")
def big_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("big") / "big"
    yield types.SimpleNamespace(path=path, digest=write_random(path, BIG))
    path.unlink()


@pytest.fixture(params=["sftp", "mounted"])
def either_access(request, bridge):
    """The bridge reaches the site's directory by SFTP, or as a folder of its own host."""
    if request.param == "mounted":
        bridge.knobs["MOUNTED_DIRECTORY"] = bridge.knobs["DIRECTORY"]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    bridge = (getattr(item, "funcargs", None) or {}).get("bridge")
    if report.failed and report.when == "call" and isinstance(bridge, Bridge):
        report.sections.append(("logs", bridge.evidence()))
    return report
