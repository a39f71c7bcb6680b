"""The transfer worker with servers that redirect, lie or fail. test_grid_storage.py has a real xrootd server."""

import base64
import contextlib
import itertools
import json
import os
import secrets
import socket
import struct
import threading
import zlib
from urllib.parse import quote

import pytest
from transfer_site import ALICE, BOB, DATA, Site
from web_storage import WebStorage, make_authority

from condor_hooks.agent.xrootd import wire
from condor_hooks.common.disk import PIECE
from condor_hooks.data.credentials import Credential, JobCredentials
from condor_hooks.protocol import layout
from condor_hooks.protocol.messages import TransferRequest


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return make_authority(tmp_path_factory.mktemp("authority"))


@pytest.fixture
def servers(tmp_path, authority):
    """Three for one folder, of which the last has no TLS."""
    (tmp_path / "storage").mkdir()
    with contextlib.ExitStack() as opened:
        contexts = authority[1], authority[1], None
        yield [opened.enter_context(contextlib.closing(WebStorage(tmp_path / "storage", tls))) for tls in contexts]


@pytest.fixture
def door(servers):
    return servers[0]


@pytest.fixture
def make_site(sshd, tmp_path, short_tmp_path, authority, door):
    with contextlib.ExitStack() as opened:

        def make_site(url=f"davs://{door.host}/", **knobs):
            site = Site(sshd, tmp_path, short_tmp_path, url, **{"STORAGE_CA": authority[0], **knobs})
            site.url = url.rstrip("/")
            return opened.enter_context(contextlib.closing(site))

        yield make_site


def own(token):
    return JobCredentials(Credential(token), {})


def jwt(**claims):
    return f"e30.{base64.urlsafe_b64encode(json.dumps(claims).encode()).decode().rstrip('=')}.x"


def to_the_end(site, request, **options):
    return next(filter(None, (site.turn(request, **options) for _ in range(100))))


def redirect(door, target):
    door.answer = lambda verb, path, _: (307, {"Location": target + quote(path)}) if verb in ("GET", "PUT") else None


@pytest.mark.parametrize("is_tls", [True, False])
def test_a_redirect_to_a_listed_host_is_followed_and_only_tls_carries_the_token(make_site, servers, door, is_tls):
    disk = servers[1 if is_tls else 2]
    site = make_site(STORAGE_REDIRECTS=disk.host if is_tls else "127.0.0.0/8")
    redirect(door, disk.url)
    assert site.turn(site.output("a b/%2541"), credentials=own("mine")).error == ""
    assert (site.storage / "a b/%41").read_bytes() == DATA
    fetched = site.turn(TransferRequest(f"{site.url}/a%20b/%2541", "", []), credentials=own("mine"))
    assert (site.root / fetched.source).read_bytes() == DATA
    assert {(method, token) for method, _, token in disk.requests} == {(m, "mine" * is_tls) for m in ("GET", "PUT")}


@pytest.mark.parametrize("target", ["{url}", "https://x@{host}", "file://{host}", "https://{door}@{host}"])
def test_a_redirect_elsewhere_is_refused_before_any_connection(make_site, servers, door, target):
    site, other = make_site(STORAGE_REDIRECTS="*.example, ::/0, 10.0.0.0/8"), servers[1]
    redirect(door, target.format(url=other.url, host=other.host, door=door.host))
    for request in (site.output(), site.input()):
        assert "the server redirects to" in site.turn(request, credentials=own("mine")).error
    assert other.requests == [] and [path.name for path in site.storage.rglob("*") if path.is_file()] == ["input"]


@contextlib.contextmanager
def xrootd_redirector(port, text):
    """It sends each request for a file on, and calls /folder a folder. Yields its host."""

    def serve(client):
        with client, client.makefile("rb") as reader, contextlib.suppress(OSError, struct.error):
            reader.read(len(wire.HANDSHAKE))
            version = struct.pack("!II", wire.VERSION, 2)
            client.sendall(wire.RESPONSE.pack(b"", 0, 8) + version)
            while True:
                stream, verb, _, length = wire.REQUEST.unpack(reader.read(wire.REQUEST.size))
                usual = {wire.PROTOCOL: (0, version), wire.LOGIN: (0, bytes(16))}
                if reader.read(length) == b"/folder":
                    usual[wire.STAT] = 0, wire.status(0, True, 1)
                status, body = usual.get(verb, (4004, struct.pack("!i", port) + text.encode()))
                client.sendall(wire.RESPONSE.pack(stream, status, len(body)) + body)

    def accept():
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=serve, args=listener.accept()[:1], daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}"
        listener.shutdown(socket.SHUT_RDWR)


def test_xrootd_follows_a_redirect_only_to_a_listed_host_and_never_to_a_file(make_site, tmp_path):
    (tmp_path / "secret").write_text("the bridge's own")
    with xrootd_redirector(-1, f"file://localhost{tmp_path}/secret") as second:
        with xrootd_redirector(int(second.partition(":")[2]), "127.0.0.1") as first:
            errors = [make_site(f"root://{first}//", STORAGE_REDIRECTS=more).fetch(ALICE, "x") for more in ("", second)]
        assert f"redirects to {second}, which is not in" in errors[0] and "redirects to no xrootd URL" in errors[1]


def test_a_folder_behind_a_redirector_is_refused_and_not_fetched_in_part(make_site):
    with xrootd_redirector(1094, "elsewhere.example") as host:
        assert "only one server's part" in make_site(f"root://{host}//").fetch(ALICE, "folder")


def test_a_wrong_checksum_gives_no_file_its_name_and_no_job_its_input(make_site, door):
    site, door.checksum = make_site(), lambda data: "00000001"
    assert "checksum was wrong 3 times" in site.turn(site.output("output")).error
    assert not [*site.storage.iterdir()]
    assert "failed its checksum" in to_the_end(site, site.input()).error


def test_a_plain_web_server_is_read_twice_for_want_of_a_checksum(make_site, door):
    site, door.checksum = make_site(), lambda data: None
    door.answer = lambda method, *_: (501, {}) if method == "PROPFIND" else None
    assert (site.root / site.turn(site.input()).source).read_bytes() == DATA
    assert [method for method, *_ in door.requests].count("GET") == 1 + 2  # The first asks whether it may be read.


def test_an_input_goes_on_after_its_last_whole_piece(make_site, door):
    site, data = make_site(MAX_INPUT_SIZE="1GB"), os.urandom(2 * PIECE + 5)

    def reads():
        return [method for method, *_ in door.requests].count("GET")

    door.answer = lambda method, *_: (503, {}) if method == "GET" and reads() == 4 else None
    assert site.turn(site.input(data)) is None
    assert (site.root / site.turn(TransferRequest(f"{site.url}/input", "", [])).source).read_bytes() == data
    assert reads() == 4 + 2


def test_the_sites_token_gives_a_file_only_to_its_owner_unless_anybody_may_read_it(make_site, door, tmp_path):
    (tmp_path / "token").write_text("of-the-site\n")
    site = make_site(STORAGE_TOKEN=tmp_path / "token")
    door.answer = lambda method, path, token: (401, {}) if "public" not in path and token != "of-the-site" else None
    assert [site.store(ALICE, name) for name in ("hers", "public", "folder/hers")] == [""] * 3
    assert [site.fetch(ALICE, "hers"), site.fetch(BOB, "public")] == ["text"] * 2
    assert "was not stored for bob" in site.fetch(BOB, "hers") and "was not stored for bob" in site.store(BOB, "public")
    assert "hers" not in site.fetch(BOB, "folder") and site.fetch(ALICE, "folder") == {"hers": "text"}
    (site.storage / "hers").write_text("else")
    assert "was not stored for alice" in site.fetch(ALICE, "hers")
    refused = site.turn(TransferRequest(f"{site.url}/folder/hers", "", []), credentials=own("wrong"))
    assert "with the job's own credential" in refused.error


def test_an_expired_token_waits_for_its_renewal_but_not_for_ever(make_site, door):
    site, expired = make_site(), own(jwt(exp=1))
    request = site.input()
    assert site.turn(request, credentials=expired) is None
    assert site.turn(request, credentials=own("new")).error == ""
    error = to_the_end(site, request, requester=secrets.token_hex(12), credentials=expired).error
    assert "token has expired" in error and "10m" in error.replace(" ", "").replace("min", "m")
    assert {token for *_, token in door.requests} == {"new"}


def test_a_file_that_outlasts_its_token_is_named_with_the_next_one(make_site, door):
    site, seen = make_site(), []
    request = site.output("output")

    def expire_during_the_upload(method, _, token):
        if token == "first" and seen:
            return 401, {}
        if method == "PUT":
            seen.append(site.queue.want("a" * 24, {"0": request}, ALICE, 0, own("second")))
        return None

    door.answer = expire_during_the_upload
    site.queue.want("a" * 24, {"0": request}, ALICE, 0, own("first"))
    site.worker.attempt(site.queue.take(), site.told.append)
    assert (site.storage / "output").read_bytes() == DATA and len(seen) == 1


@pytest.mark.parametrize("restarts", [False, True])
def test_no_interruption_leaves_a_whole_file_aside_where_the_token_may_remove_none(make_site, door, restarts):
    site = make_site()
    for step in itertools.count(1):
        files = {f"{step}/{name}": name for name in "ab"}
        request, attempt = site.stage(files)

        def answer(method, *_, step=step):
            if len(door.requests) == step:
                return 503, {}
            return (403, {}) if method == "DELETE" else None

        door.requests, door.answer = [], answer
        if site.turn(request, attempt, credentials=own("create")):
            break
        if restarts:
            site.queue.want(attempt, {})
        assert site.turn(request, attempt, credentials=own("create")).error == ""
        assert {f"{step}/{path.name}": path.read_text() for path in (site.storage / str(step)).iterdir()} == files
    assert step > 15


def test_a_file_is_replaced_by_another_with_the_same_size_and_adler32(make_site, door):
    site = make_site()
    assert zlib.adler32(b"131\n") == zlib.adler32(b"212\n")
    assert [site.store(ALICE, "count", text) for text in ("131\n", "212\n", "212\n")] == [""] * 3
    assert (site.storage / "count").read_text() == "212\n"
    assert [method for method, *_ in door.requests].count("PUT") == 2


def test_a_token_that_the_server_ignores_replaces_no_other_owners_file(make_site):
    site = make_site()
    assert site.store(ALICE, "hers") == ""
    assert "was not stored for bob" in site.turn(*site.stage({"hers": "his"}), BOB, own("junk")).error


def test_a_folder_in_which_only_names_have_changed_is_another_version(make_site):
    site, versions = make_site(), set()
    assert site.store(ALICE, "folder/a") == ""
    for name in "ba":
        next((site.storage / "folder").iterdir()).rename(site.storage / "folder" / name)
        result = site.turn(TransferRequest(f"{site.url}/folder", "", []), secrets.token_hex(12))
        versions.add((result.checksum, layout.input_version(result.source)))
    assert len(versions) == 2


def test_a_server_that_stays_down_ends_in_an_error_and_the_output_is_kept(make_site, door):
    site, door.answer = make_site(MAX_TRANSFER_WAIT="30m"), lambda *_: (503, {})
    result = to_the_end(site, site.output())
    assert "HTTP 503" in result.error and 1800 <= site.now < 2000 and os.listdir(result.source) == ["output"]


def test_an_unknown_authority_fails_at_once(make_site, tmp_path):
    (tmp_path / "none").mkdir()
    assert "CERTIFICATE_VERIFY_FAILED" in make_site(STORAGE_CA=tmp_path / "none").fetch(ALICE, "x")


class TestTheCache:
    def fill(self, site, names):
        """Fetch each file for a job that then ends. Returns the names of those in the cache."""
        for name in names:
            if not (site.storage / name).exists():
                (site.storage / name).write_text(name * 400_000)
            assert site.turn(TransferRequest(f"{site.url}/{name}", "", [])).error == ""
            site.queue.want("a" * 24, {})
        return "".join(sorted(path.read_text()[0] for path in site.area.glob("in.*/data")))

    def test_it_gives_up_the_least_recently_used_but_none_in_use(self, make_site):
        site = make_site(INPUT_CACHE_SIZE="1MB")
        assert self.fill(site, "abac") == "ac"
        site.in_use.update(str(path.relative_to(site.root)) for path in site.area.glob("in.*/data"))
        (site.storage / "d").write_text("d" * 400_000)
        waited = to_the_end(site, TransferRequest(f"{site.url}/d", "", []), requester="b" * 24)
        assert waited.rerun and "INPUT_CACHE_SIZE" in waited.error and self.fill(site, "") == "ac"
        site.in_use.clear()
        assert self.fill(site, "d") == "cd" and site.context.cache.size == 800_000

    def test_it_makes_way_on_a_full_filesystem(self, make_site):
        site = make_site()
        self.fill(site, "ab")
        site.queue.free_space = 700_000
        assert self.fill(site, "c") == "bc"

    def test_an_input_that_can_never_fit_fails_at_once(self, make_site):
        small, limited = make_site(INPUT_CACHE_SIZE="0.5MB"), make_site()
        limited.quota = 500_000
        for site, words in ((small, "INPUT_CACHE_SIZE"), (limited, "quota")):
            result = site.turn(site.input())
            assert words in result.error and not result.rerun
