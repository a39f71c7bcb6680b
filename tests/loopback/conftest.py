"""The middle level of tests: real programs on loopback, with no HTCondor, no batch system and no root."""

import contextlib
import tempfile
from pathlib import Path

import pytest
from openssh import Sshd


@pytest.fixture
def short_tmp_path():
    """A folder for sockets, whose paths may have only 107 bytes."""
    with tempfile.TemporaryDirectory(prefix="lb") as folder:
        yield Path(folder)


@pytest.fixture
def sshd(tmp_path_factory):
    with contextlib.closing(Sshd(tmp_path_factory.mktemp("sshd"))) as server:
        yield server
