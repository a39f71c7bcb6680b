"""Small files that people name: each reader takes one from Windows, and refuses one that has no end."""

import os

import pytest
import samples

from condor_hooks.common import inputs
from condor_hooks.common.errors import Error
from condor_hooks.monitoring import webhook
from condor_hooks.provision import slot
from condor_hooks.ssh import totp
from condor_hooks.xrootd import region


def startd_config(path):
    return slot.own_include(samples.site(STARTD_CONFIG=path).types["DEFAULT"]).strip()


READERS = [
    (lambda path: totp.read(path).secret, "JBSWY3DPEHPK3PXP" * 2),
    (webhook.read_url, "https://chat.example.org/hook"),
    (lambda path: region._extra_config(path).removesuffix("\n"), "xrd.trace all\nxrd.port 1094"),
]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize(("read", "text"), [*READERS, (startd_config, "A = 1\nB = 2")])
def test_a_file_from_windows_reads_as_one_from_unix(tmp_path, encoding, read, text):
    mark = "\N{BYTE ORDER MARK}" * encoding.endswith("be")
    (tmp_path / "file").write_bytes(f"{mark}{text}\n".replace("\n", "\r\n").encode(encoding))
    (tmp_path / "file").chmod(0o600)
    assert read(str(tmp_path / "file")) == text


@pytest.mark.parametrize("read", [read for read, _ in READERS])
def test_a_file_without_end_is_refused_at_the_limit(tmp_path, monkeypatch, read):
    with pytest.raises(Error, match="longer than the limit of 1 MiB"):
        read("/dev/zero")
    monkeypatch.setattr(inputs, "PATIENCE", 0)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(Error, match="has not ended within the limit"):
        read(str(tmp_path / "pipe"))


def test_no_cut_between_blocks_changes_the_text():
    data = "\N{BYTE ORDER MARK}a\r\n\N{BYTE ORDER MARK}ï»\r\r\n\r\nb\rc\N{BYTE ORDER MARK}\r\n".encode()
    results = {b"".join(inputs.normalised([data[:cut], data[cut:]])).decode() for cut in range(len(data))}
    assert results == {"a\nï»\n\nb\rc\N{BYTE ORDER MARK}\n"}
