"""Logins with SSH certificates, which expire and are renewed under a running daemon."""

import subprocess

import pytest
from processes import wait_for

from condor_hooks.ssh import LinkDown, certificates
from condor_hooks.ssh.link import Link
from condor_hooks.ssh.login import Access, Login

REFUSED = "Connection closed by authenticating user"


@pytest.fixture
def sign(sshd):
    """The server takes nothing but certificates. Returns a function that signs the user's key for some time."""
    authority = sshd.folder / "authority"
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", authority], check=True)
    sshd.configure("AuthorizedKeysFile none", f"TrustedUserCAKeys {authority}.pub")

    def sign_for(validity, to=None):
        argv = ["ssh-keygen", "-q", "-s", authority, "-I", "test", "-n", sshd.user, "-V", validity, f"{sshd.key}.pub"]
        subprocess.run(argv, check=True)
        made = sshd.folder / "key-cert.pub"
        return made.rename(to) if to else made

    return sign_for


def test_a_certificate_is_announced_before_it_expires_and_its_successor_needs_no_restart(bridge, sign):
    sshd, path = bridge.sshd, sign("-1d:+1h")
    knobs = {"SSH_KEY": sshd.key, "SSH_KNOWN_HOSTS": sshd.known_hosts, "SSH_OPTIONS": "-F /dev/null"}
    job = bridge.start(**knobs).gated()
    job.running()
    alarms = wait_for(lambda: bridge.status()["alarms"], "the warning")
    assert [*alarms] == ["certificate:login"] and f"{path} expires at" in alarms["certificate:login"]

    sign("-1d:-1m")
    sshd.drop()
    wait_for(lambda: {*bridge.status()["alarms"]} == {"certificate:login", "expired", "login"}, "the refusal")
    sign("-1m:+1d")
    job.finish()
    wait_for(lambda: not bridge.status()["alarms"], "the alarms to go")
    assert sshd.log.read_text().count(REFUSED) == 1 and bridge.log().count("Configuration read") == 1


@pytest.mark.parametrize("way", ["beside the key", "-i", "-o", "-F"])
def test_a_renewal_is_noticed_however_ssh_finds_the_certificate(sshd, sign, short_tmp_path, way):
    own = None if way in ("beside the key", "-i") else sshd.folder / "elsewhere"
    path, options = sign("-1d:-1m", own), [*sshd.options]
    options += {"-i": ["-i", str(path)], "-o": [f"-oCertificateFile={path}"]}.get(way, [])
    if way == "-F":
        sshd.client_config.write_text(f"CertificateFile {path}\n{sshd.client_config.read_text()}")
    link = Link("test", Login(Access("T", [sshd.host], options, 30), short_tmp_path))
    for _ in range(2):
        with pytest.raises(LinkDown, match="Permission denied"):
            link.run(["true"])
    sign("-1m:+1d", own)
    assert (link.run(["true"]).returncode, sshd.log.read_text().count(REFUSED)) == (0, 1)
    link.close()


def test_a_certificate_that_was_not_valid_yet_is_tried_again_once_it_is(sshd, sign, short_tmp_path):
    login = Login(Access("T", [sshd.host], sshd.options, 30), short_tmp_path)
    sign("+1h:+1d")
    with pytest.raises(LinkDown, match="Permission denied"):
        Link("test", login).run(["true"])
    (found,) = certificates.among([f"{sshd.key}-cert.pub"])
    assert login.need
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("time.time", lambda: found.valid_from + 1)
        assert not login.need


@pytest.mark.parametrize(
    ("validity", "times"),
    [
        ("20300101Z:20300102Z", (1893456000, 1893542400)),
        ("always:20300102Z", (0, 1893542400)),
        ("20300101Z:forever", (1893456000, None)),
        ("always:forever", (0, None)),
    ],
)
def test_each_form_of_validity_is_read_whatever_the_time_zone(sshd, sign, monkeypatch, validity, times):
    path = str(sign(validity))
    monkeypatch.setenv("TZ", "Asia/Tokyo")
    assert certificates.among([str(sshd.key), path, "/nonexistent"]) == [(path, *times)]


def test_the_certificate_for_a_jump_host_is_found(tmp_path):
    (tmp_path / "config").write_text("Host login\nProxyJump me@gate:2222\nHost gate\nIdentityFile /keys/gate\n")
    assert "/keys/gate-cert.pub" in certificates.credential_files(["me@login:22"], ["-F", str(tmp_path / "config")])
