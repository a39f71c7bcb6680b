"""The storage contract for each protocol, the SFTP client and the session pool, against a real sshd."""

import contextlib
import hashlib
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from processes import wait_for

from condor_hooks.common.disk import FOLDER, Problem
from condor_hooks.data.rendezvous import SMALL, Rendezvous
from condor_hooks.data.sessions import EndpointPool
from condor_hooks.data.storage import SCHEMES
from condor_hooks.data.storage.base import endpoint_for
from condor_hooks.data.storage.local import LocalStorage
from condor_hooks.data.storage.mounted import MountedStorage
from condor_hooks.data.storage.scp import ScpStorage
from condor_hooks.data.storage.sftp import SftpStorage
from condor_hooks.ssh import LinkDown
from condor_hooks.ssh.link import Link
from condor_hooks.ssh.login import Access, Login

DATA = random.Random(1).randbytes(3_000_001)
ODD_NAME = "a b\n'$(c)\udcff"


@pytest.fixture
def login(sshd, short_tmp_path):
    return Login(Access("T", [sshd.host], sshd.options, 30), short_tmp_path)


@pytest.fixture
def link(login):
    with contextlib.closing(Link("link", login)) as link:
        yield link


@pytest.fixture
def sftp(link, tmp_path):
    with contextlib.closing(SftpStorage(link, str(tmp_path))) as storage:
        yield storage


@pytest.fixture
def endpoint(login):
    with contextlib.closing(endpoint_for("scp", "scp", login, 2)) as endpoint:
        yield endpoint


def downloaded(storage, path, offset, length):
    chunks = []
    storage.download(path, offset, length, chunks.append)
    return b"".join(chunks)


class TestContract:
    @pytest.fixture(params=[*SCHEMES, "local", "mounted"])
    def storage(self, request, tmp_path):
        """`self.root` is how that storage names tmp_path."""
        self.root = "" if request.param == "mounted" else f"{tmp_path}/"
        if request.param not in SCHEMES:
            yield LocalStorage() if self.root else MountedStorage(str(tmp_path.parent), str(tmp_path))
            return
        endpoint = endpoint_for(request.param, "link", request.getfixturevalue("login"), 5)
        with contextlib.closing(endpoint), contextlib.closing(endpoint.open(0)) as storage:
            yield storage

    def test_a_file_is_written_aside_checked_and_committed(self, storage, tmp_path):
        aside, final = f"{self.root}new/folder/aside", f"{self.root}new/folder/{ODD_NAME}"
        pieces = [(aside, 1000, len(DATA) - 1000), (aside, 0, 1000)]
        assert storage.write_pieces(pieces, iter([DATA[1000:], DATA[:1000]])) == [None, None]
        assert storage.each(storage.checksum, [(aside, 5, 2_000_000, "sha256")]) == [
            hashlib.sha256(DATA[5:2_000_005]).hexdigest()
        ]
        wrong, right = storage.each(storage.commit, [(aside, final, 1, 0o640), (aside, final, len(DATA), 0o640)])
        assert (wrong.text, right) == ("the copy has the wrong size", None)
        assert (tmp_path / "new/folder" / ODD_NAME).read_bytes() == DATA
        (entries,) = storage.each(storage.walk, [(f"{self.root}new",)])
        assert [tuple(entry[:2]) for entry in entries] == [
            ("", FOLDER),
            ("folder", FOLDER),
            (f"folder/{ODD_NAME}", len(DATA)),
        ]
        assert entries[-1][2] == 0o640
        assert b"".join(storage.read_pieces([(final, 7, 600_000), (final, 0, 3)])) == DATA[7:600_007] + DATA[:3]
        storage.remove([f"{self.root}absent", final])
        assert not os.listdir(tmp_path / "new/folder")

    def test_a_problem_with_one_file_spares_the_rest_of_its_batch(self, storage, tmp_path):
        (tmp_path / "file").write_bytes(b"abc")
        pieces = [(f"{self.root}file/below", 0, 2), (f"{self.root}other", 0, 2)]
        failed, written = storage.write_pieces(pieces, iter([b"no", b"ok"]))
        assert isinstance(failed, Problem) and written is None and (tmp_path / "other").read_bytes() == b"ok"
        pieces = [(f"{self.root}absent", 0, 2), (f"{self.root}file", 1, 4), (f"{self.root}other", 0, 2)]
        assert b"".join(storage.read_pieces(pieces)) == b"\0\0bc\0\0ok"
        absent, short, whole = storage.each(storage.checksum, [(*piece, "adler32") for piece in pieces])
        assert "No such file" in absent.text and short.text == "the file ends early" and whole == "014b00db"


class TestRendezvousDirectory:
    @pytest.fixture(params=["sftp", "mounted"])
    def directory(self, request, tmp_path):
        if request.param == "sftp":
            return request.getfixturevalue("sftp")
        return MountedStorage(str(tmp_path.parent), str(tmp_path))

    def test_more_files_than_one_batch_are_written_listed_read_and_removed(self, directory, tmp_path):
        files = {f"{number}{ODD_NAME}": DATA[: number * 500] for number in range(450)}
        assert [*directory.write_files({**files, "absent/file": b"x"})] == ["absent/file"]
        sizes = directory.list("", 1000)
        assert sizes == {name: len(content) for name, content in files.items()}
        assert 10 <= len(directory.list("", 10)) < len(files)
        assert directory.read_files({**sizes, "absent": 1}) == files
        directory.remove([*files])
        assert not os.listdir(tmp_path)

    def test_an_upload_is_confirmed_in_steps_and_goes_on_from_an_offset(self, directory):
        confirmed = []
        directory.write_range("file", 0, [DATA[:10]], confirmed.append)
        chunks = [DATA[at : at + 100_000] for at in range(10, len(DATA), 100_000)]
        directory.write_range("file", 10, chunks, confirmed.append)
        assert confirmed == sorted(confirmed) and len(confirmed) > 3 and confirmed[-1] == len(DATA)
        assert downloaded(directory, "file", 3, len(DATA) - 3) == DATA[3:]
        with pytest.raises(OSError, match="ends early"):
            downloaded(directory, "file", 3, len(DATA))

    @pytest.mark.parametrize("make", [os.mkfifo, os.mkdir, lambda path: os.symlink(__file__, path)])
    def test_only_a_plain_file_has_a_size_or_is_downloaded(self, directory, tmp_path, make):
        make(tmp_path / "odd")
        assert directory.list("", 10) == {"odd": -1}
        with pytest.raises(OSError):
            downloaded(directory, "odd", 0, 1)


def test_no_link_is_followed_in_a_mounted_directory(tmp_path):
    for name in ("root", "outside"):
        (tmp_path / name).mkdir()
    (tmp_path / "outside/file").write_text("kept")
    (tmp_path / "root/folder").symlink_to(tmp_path / "outside")
    (tmp_path / "root/new.partial").symlink_to(tmp_path / "outside/file")
    directory = MountedStorage(str(tmp_path), str(tmp_path / "root"))
    assert directory.read_files({"folder/file": 4, "new.partial": 4}) == {}
    assert [*directory.write_files({"folder/file": b"x", "new": b"x"})] == ["folder/file", "new"]
    directory.remove(["folder/file"])
    assert {path.name: path.read_text() for path in (tmp_path / "outside").iterdir()} == {"file": "kept"}


def test_a_mount_that_has_died_is_a_lost_link_and_not_an_empty_folder(tmp_path):
    with pytest.raises(LinkDown, match="Is it mounted"):
        MountedStorage(str(tmp_path), str(tmp_path / "root")).list("", 1)


def test_a_batch_of_small_files_costs_two_round_trips(sftp):
    client, events = sftp.connect(), []
    ask, wait = client.ask, client.wait
    client.ask = lambda *request: events.append("ask") or ask(*request)
    client.wait = lambda reply: events.append(reply) or wait(reply)
    assert sftp.write_files({str(number): b"x" for number in range(50)}) == {}
    # All files are opened before the first answer is awaited, and all are renamed before a write's answer is.
    assert events[:50] == ["ask"] * 50 and events[-150:].count("ask") == 0
    assert sftp.operations == events.count("ask") == 4 * 50


def test_what_the_accounts_shell_prints_is_skipped(sshd, sftp, tmp_path):
    sshd.configure("ForceCommand echo Welcome; exec /usr/lib/openssh/sftp-server")
    (tmp_path / "file").write_text("abc")
    assert sftp.list("", 10) == {"file": 3}


@pytest.mark.parametrize("answer", [r"\0\0\0\5\145\0\0\0\0", r"\377\377\377\377\145\0\0\0\0", r"\0\0\0\5\145\7\7\7\7"])
def test_an_answer_that_makes_no_sense_is_a_lost_link(sshd, sftp, answer):
    (sshd.bin / "server").write_text(rf"printf '\0\0\0\5\2\0\0\0\3'; head -c 10 >/dev/null; printf '{answer}'; cat")
    sshd.configure(f"ForceCommand sh {sshd.bin}/server")
    with pytest.raises(LinkDown):
        sftp.list("", 10)


def test_the_call_after_a_loss_connects_again(sshd, link, sftp):
    assert sftp.list("", 1) == {}
    sshd.drop()
    wait_for(lambda: sftp.is_lost and not link.is_up, "the end of the session and of its link")
    with pytest.raises(LinkDown):
        sftp.list("", 1)
    assert sftp.list("", 1) == {} and sshd.logins() == 2


def test_a_silent_server_is_a_lost_link(sshd, sftp):
    sftp.connect().channel.socket.settimeout(0.2)
    sshd.freeze()
    with pytest.raises(LinkDown, match="nothing has moved"):
        sftp.list("", 1)


def test_scp_runs_its_program_where_it_can_and_else_uses_sftp(sshd, endpoint):
    assert type(endpoint.open(0)) is ScpStorage
    sshd.configure("ForceCommand internal-sftp")
    endpoint.disconnect()
    assert type(endpoint.open(0)) is SftpStorage


def test_an_account_with_neither_is_a_permanent_failure(sshd, endpoint):
    sshd.configure("ForceCommand echo This account is closed")
    with pytest.raises(LinkDown) as raised:
        endpoint.open(0)
    assert "This account is closed" in endpoint.permanent_cause(raised.value)


class TestSessionPool:
    def test_sessions_are_kept_and_spread_over_links(self, sshd, endpoint):
        sshd.configure("MaxSessions 2")
        pool = EndpointPool(endpoint, 5)
        with contextlib.ExitStack() as taken:
            sessions = {taken.enter_context(pool.take()) for _ in range(5)}
            pool.disconnect_if_idle(0)
            assert len(sessions) == 5 and not any(session.is_lost for session in sessions)
        with pool.take() as session:
            assert session in sessions and sshd.logins() == 3
        pool.disconnect_if_idle(0)
        wait_for(lambda: not sshd.pids(), "the links' end")

    def test_a_session_that_was_lost_or_interrupted_is_replaced(self, sshd, login, endpoint, tmp_path):
        pool = EndpointPool(endpoint, 1)
        with pytest.raises(KeyError), pool.take() as first:
            raise KeyError
        with pool.take() as second:
            assert first.is_lost and second is not first
        sshd.drop()
        # ssh ends its sessions first, and removes the link's socket a moment later.
        wait_for(lambda: second.is_lost and not (login.folder / "scp.0").exists(), "the link's end")
        with pool.take() as third:
            assert third.each(third.make_folder, [(f"{tmp_path}/made",)]) == [None]

    def test_a_file_that_is_late_does_not_cost_the_rendezvous_its_session(self, link, tmp_path):
        rendezvous = Rendezvous(link, link, str(tmp_path), "")
        with pytest.raises(FileNotFoundError), rendezvous.session() as first:
            first.download("late", 0, 1, print)
        with rendezvous.session() as second:
            assert second is first and second.write_files({"late": b"x"}) == {}

    def test_small_archives_never_wait_behind_large_ones(self, link, tmp_path):
        rendezvous, began = Rendezvous(link, link, str(tmp_path), ""), threading.Event()

        def third_large():
            began.set()
            with rendezvous.session(SMALL + 1) as session:
                return session

        with ThreadPoolExecutor(1) as threads:
            with rendezvous.session(SMALL + 1) as first, rendezvous.session(SMALL + 1) as second:
                waiting = threads.submit(third_large)
                began.wait()
                with rendezvous.session(SMALL) as small:
                    assert small.write_files({"file": b"x"}) == {}
                assert not waiting.done()
            assert waiting.result() in (first, second)

    def test_a_crowd_stays_within_sshds_limit_and_every_operation_is_counted(self, sshd, link, tmp_path):
        sshd.configure("MaxSessions 6")
        rendezvous = Rendezvous(link, link, str(tmp_path), "")

        def write(number):
            with rendezvous.session(number % 2 * (SMALL + 1)) as session:
                return session.write_files({str(number): b"x"})

        with ThreadPoolExecutor(30) as threads:
            assert [*threads.map(write, range(60))] == [{}] * 60
        with pytest.raises(OSError), rendezvous.session() as session:
            session.stat("absent")
        assert rendezvous.operations == 4 * 60 + 1 and sshd.logins() == 1
