"""The services' knobs, their meter, the relay on real sockets, and a mirror's view of its source."""

import collections
import os
import socket
import socketserver
import threading
import time

import pytest
from samples import SITE, bridge, site

from condor_hooks.common.errors import Error, StoreError
from condor_hooks.protocol import tunnel
from condor_hooks.protocol.messages import TunnelEnd
from condor_hooks.services import replica
from condor_hooks.services.commands import CopyCommands
from condor_hooks.services.mirror import Mirror, survey
from condor_hooks.services.relay import Relay, RelayClient, TrafficMeter
from condor_hooks.services.scheduler import CopyScheduler
from condor_hooks.services.settings import Forward, Mirrored, Repository, Target


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("SQUIDS", "http://squid.example.org:3128/, [::1]:80", (Target("squid.example.org", 3128), Target("::1", 80))),
        ("FORWARDS", "DB = 5432:db:6543", (Forward("db", 5432, Target("db", 6543)),)),
        ("MIRRORS", '"a=/x/", b = /y/z.sif', (Mirrored("a", "/x"), Mirrored("b", "/y/z.sif"))),
        ("CVMFS_REPOSITORIES", "http://s1:8000/cvmfs/a.b/", (Repository("a.b", "http://s1:8000/cvmfs/a.b"),)),
        ("TUNNEL_VIA", "Node", "node"),
    ],
)
def test_values_are_read_as_people_type_them(name, text, value):
    assert getattr(site(**{"CVMFS_CACHE": "/c", name: text}).services, name.lower()) == value


@pytest.mark.parametrize(
    ("knobs", "problem"),
    [
        ({"SQUIDS": "squid"}, "SQUIDS = 'squid': expected a list of host:port"),
        ({"SQUIDS": "squid:99999"}, "SQUIDS = "),
        ({"SQUIDS": "a..b:80"}, "SQUIDS = "),
        ({"PROBE_URL": "https://x/"}, "PROBE_URL = "),
        ({"FORWARDS": "db=80:db:80"}, "FORWARDS = "),
        ({"SQUIDS": "s:1", "FORWARDS": "db=3129:db:80"}, "FORWARDS = .*another port on the node than 3129"),
        ({"FORWARDS": "a=2000:h:1", "MIRRORS": "A=/x"}, "MIRRORS = .*another name than a"),
        ({"MIRRORS": "cvmfs=/x"}, "MIRRORS = .*another name than cvmfs"),
        ({"MIRRORS": "a=relative"}, "MIRRORS = "),
        ({"MIRRORS": "a=/"}, "MIRRORS = "),
        ({"CVMFS_REPOSITORIES": "cms.cern.ch"}, "CVMFS_REPOSITORIES = .*a list of URLs"),
        ({"CVMFS_REPOSITORIES": "http://stratum.example.org"}, "CVMFS_REPOSITORIES = .*a list of URLs"),
        ({"CVMFS_REPOSITORIES": "http://s/cvmfs/a.b"}, "CVMFS_CACHE is not set"),
        ({"CVMFSEXEC": "/x"}, "CVMFS_REPOSITORIES is not set"),
        ({"SQUIDS": "s:1", "DEFAULT_SERVICES": "squid"}, "DEFAULT_SERVICES = .*this site's: frontier"),
        ({"SQUIDS": "s:1", "LOGIN_HOSTS": "none"}, "LOGIN_HOSTS = .*the tunnels use SSH"),
    ],
)
def test_a_wrong_knob_is_named(knobs, problem):
    with pytest.raises(Error, match=f"^{SITE}{problem}"):
        bridge(**knobs)


@pytest.mark.parametrize(("text", "needed"), [("", ["frontier", "db"]), ("None", []), ("DB", ["db"])])
def test_what_a_job_needs_unless_it_says(text, needed):
    assert site(SQUIDS="s:1", MIRRORS="db=/x", DEFAULT_SERVICES=text).services.defaults == needed


def test_the_meter_forgets_what_is_older_than_an_hour():
    meter = TrafficMeter()
    meter.add(5, 0)
    meter.add(7, 1800)
    assert [meter.last_hour(now) for now in (3599, 3600, 5400)] == [12, 7, 0]


class TestRelay:
    class Shout(socketserver.StreamRequestHandler):
        def handle(self):
            try:
                self.wfile.write(self.rfile.read().upper())
            except ConnectionResetError:
                self.server.was_reset.set()

    @pytest.fixture
    def call(self, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)  # a socket's path must be short
        self.ends = {name: TunnelEnd("login", 2000, f"{name}'s salt") for name in tunnel.TUNNEL_NAMES}
        self.client, closed = RelayClient(self.ends.get), socket.socket()
        self.passwords = tunnel.passwords(self.client.key, self.ends["primary"].salt)
        closed.bind((tunnel.LOOPBACK, 0))
        server = socketserver.TCPServer((tunnel.LOOPBACK, 0), self.Shout)
        self.was_reset = server.was_reset = threading.Event()
        dead, live = Target(*closed.getsockname()), Target(*server.server_address)
        targets = {"shout": [dead, live], "dead": [dead]}
        relay = Relay(tmp_path.relative_to(tmp_path) / "relay", "primary", targets, {self.client.name: self.client}, 30)
        for listener in (server, relay):
            threading.Thread(target=listener.serve_forever, args=(0.01,), daemon=True).start()

        def call(service, data=b"", password=None):
            with socket.socket(socket.AF_UNIX) as connection:
                connection.connect("relay")
                connection.sendall(f"{password or self.passwords.node} {service}\n".encode() + data)
                connection.shutdown(socket.SHUT_WR)
                answer, _, rest = connection.makefile("rb").read().partition(b"\n")
                return answer.decode(), rest

        yield call
        for listener in (server, relay):
            listener.shutdown()
            listener.server_close()
        closed.close()

    def test_it_passes_over_a_dead_target_and_counts_both_ways(self, call):
        end = tunnel.frame(b"")
        assert call("shout", tunnel.frame(b"abc") + end) == (self.passwords.bridge, tunnel.frame(b"ABC") + end)
        assert self.client.meter.last_hour(0) == 6

    def test_it_serves_an_agent_of_the_first_release(self, call):
        assert call("shout", b"abc", self.client.key) == ("ok", b"ABC")

    def test_a_server_does_not_take_a_broken_tunnel_for_the_end_of_a_request(self, call):
        assert call("shout", tunnel.frame(b"abc")) == (self.passwords.bridge, b"")
        assert self.was_reset.wait(60)

    def test_it_leads_nowhere_else(self, call):
        assert call("127.0.0.1:1")[0] == "the bridge has no such service"
        assert call("dead")[0].startswith("the bridge cannot connect to 127.0.0.1:")

    def test_a_password_holds_for_one_opening_of_one_tunnel(self, call):
        backups = tunnel.passwords(self.client.key, self.ends["backup"].salt).node
        answers = [call("shout", password=word) for word in ("other", self.client.name, backups)]
        self.ends["primary"] = self.ends["primary"]._replace(salt="new")
        answers.append(call("shout"))
        del self.ends["primary"]
        assert {*answers, call("shout")} == {("the bridge does not know this node", b"")}


def test_a_source_differs_even_if_its_size_and_time_are_kept(tmp_path):
    (tmp_path / "a").write_text("1")
    before, status = survey(str(tmp_path))[0], (tmp_path / "a").stat()
    assert survey(str(tmp_path))[0] == before
    while (tmp_path / "a").stat().st_ctime_ns == status.st_ctime_ns:
        (tmp_path / "a").write_text("2")
        os.utime(tmp_path / "a", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert survey(str(tmp_path))[0] != before


def test_an_empty_folder_is_not_mirrored(tmp_path):
    with pytest.raises(Error, match="is empty"):
        survey(str(tmp_path))


def test_a_mirror_that_cannot_be_recorded_is_given_to_no_job_and_is_not_copied_twice(tmp_path):
    class Table(collections.UserDict):
        full = True

        def __setitem__(self, key, record):
            if self.full:
                raise StoreError("the disk is full")
            super().__setitem__(key, record)

    (tmp_path / "source").write_text("1")
    commands, stored = CopyCommands("T", None, None, threading.Lock()), Table()
    mirror = Mirror(Mirrored("db", str(tmp_path / "source")), str(tmp_path / "files"), 0, 60, commands)
    scheduler = CopyScheduler("T", [mirror], stored, commands, 60)
    for _ in range(2):
        scheduler.refresh("db")
        assert scheduler.errors == {"db": "the disk is full"} and not scheduler.copies()
    stored.full = False
    scheduler.refresh("db")
    assert not scheduler.errors and os.listdir(tmp_path / "files/.db") == [scheduler.copies()["db"].version]
    assert (tmp_path / "files/db").read_text() == "1"


@pytest.mark.parametrize("kind", ["mirror", "replica"])
def test_a_file_that_a_purge_has_taken_from_a_copy_comes_back(kind, tmp_path, monkeypatch):
    (tmp_path / "cache/a.b/0f").mkdir(parents=True)
    for name in ("0f/object", "cvmfschecksum.a.b"):
        (tmp_path / "cache/a.b" / name).write_text("1")
    commands, folder = CopyCommands("T", None, None, threading.Lock()), str(tmp_path / "shared")
    if kind == "mirror":
        source = Mirror(Mirrored("a.b", str(tmp_path / "cache/a.b")), folder, 0, 60, commands)
    else:
        monkeypatch.setattr(replica, "published_revision", lambda _: 7)
        knobs = site(CVMFS_REPOSITORIES="http://s/cvmfs/a.b", CVMFS_CACHE=tmp_path / "cache", CVMFS_PRELOAD="true")
        source = replica.Replica(knobs.services.cvmfs_repositories[0], knobs.services, folder, tmp_path, commands)
    scheduler, today = CopyScheduler("T", [source], {}, commands, 60), time.time()

    def copy_after(days):
        monkeypatch.setattr(time, "time", lambda: today + days * 86400)
        scheduler.refresh("a.b")
        assert not scheduler.errors
        return scheduler.copies()["a.b"]

    assert copy_after(0).version == copy_after(2).version
    (tmp_path / "shared/a.b/0f/object").unlink()
    assert os.listdir(f"{copy_after(4).path}/0f") == ["object"]
