"""What the site's key does for one owner and not for another, on a server with a shell and on one with only SFTP."""

import contextlib
import os
import threading
import time

import pytest
from transfer_site import ALICE, BOB, Site

from condor_hooks.common.errors import StoreError
from condor_hooks.data import outputs
from condor_hooks.data.copy import temporary
from condor_hooks.data.owners import NOBODY, Owner
from condor_hooks.data.storage.scp import ScpStorage
from condor_hooks.data.storage.sftp import SftpStorage
from condor_hooks.protocol.messages import TransferRequest
from condor_hooks.ssh import LinkDown

TAKEN, PRIVATE, CLOSED = "it exists, and was not stored for", "not everybody may read it", "is closed to others"
LEADS_OUT, READ_ONLY, OUTSIDE = "a symbolic link leads out", "read-only for this job", "is not in this site's storage"
NO_FILE = "it exists, and is not a plain file"


@pytest.fixture(params=["", "ForceCommand internal-sftp"], ids=["shell", "sftp only"])
def start(request, sshd, tmp_path, short_tmp_path, caplog, monkeypatch):
    """A function that starts a site with this STORAGE, as a new daemon would."""
    sshd.configure(request.param)
    monkeypatch.setattr("condor_hooks.data.fetcher._CLOCK_SKEW", -10)  # which spares each new input a second
    umask = os.umask(0o022)
    with contextlib.ExitStack() as sites:

        def start(storage="URL"):
            sockets = short_tmp_path / str(len(os.listdir(short_tmp_path)))
            sockets.mkdir()
            return sites.enter_context(contextlib.closing(Site(sshd, tmp_path, sockets, storage)))

        yield start
    os.umask(umask)
    assert not [record for record in caplog.get_records("call") if record.exc_info]


@pytest.fixture
def site(start):
    return start()


def put(path, text="by hand", mode=0o644):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)


def texts(site):
    return {str(path.relative_to(site.storage)): path.read_text() for path in site.storage.rglob("*") if path.is_file()}


@contextlib.contextmanager
def once_at(monkeypatch, verb, before=lambda: None, after=lambda: None):
    """Act around the next batch of this kind that a server is asked for."""
    pending = [True]

    def wrapped(real):
        def each(storage, method, items):
            if method.__name__ != verb or not pending:
                return real(storage, method, items)
            pending.clear()
            before()
            results = real(storage, method, items)
            after()
            return results

        return each

    with monkeypatch.context() as patch:
        for kind in (ScpStorage, SftpStorage):
            patch.setattr(kind, "each", wrapped(kind.each))
        yield
    assert not pending


def lose_link():
    raise LinkDown("lost")


class TestReplacing:
    def test_only_the_owner_replaces_a_file_by_any_spelling_and_after_a_restart(self, start):
        site = start()
        assert site.store(ALICE, "a/x", "first") == ""
        (site.storage / "alias").symlink_to("a")
        site = start(f"{site.url.replace('scp', 'SFTP', 1)}/./a, URL")
        for owner in (BOB, NOBODY, Owner("alice@elsewhere.example", "alice")):
            for name in ("a/x", "./a//x", "alias/x"):
                assert TAKEN in site.store(owner, name, "other")
        assert texts(site) == {"a/x": "first"}
        assert site.store(ALICE, "alias/x", "second") == site.store(ALICE, "a/x", "third") == ""
        assert site.store(BOB, "a/y", "beside") == "" and texts(site) == {"a/x": "third", "a/y": "beside"}

    def test_a_refused_output_stores_nothing_and_is_kept(self, site):
        put(site.storage / "x", mode=0o666)
        result = site.turn(*site.stage({"new": "1", "x": "2"}))
        assert TAKEN in result.error and texts(site) == {"x": "by hand"} and len(os.listdir(result.source)) == 2

    def test_a_held_jobs_output_outlasts_the_loss_of_the_bridges_state(self, start):
        site = start()
        put(site.storage / "x")
        kept = site.turn(*site.stage({"x": "precious"})).source
        site = start()
        site.held, site.kept.room = {"ap#1.0#1"}, 0
        for _ in ("while the disk is full", "afterwards"):
            site.sweep()
            assert os.listdir(kept) == ["0"]
            site.kept.room = 9
        site.held, site.now = set(), site.now + 3601
        site.sweep()
        assert not os.path.exists(kept)

    @pytest.mark.parametrize("storage", ["URL", "URL shared"])
    def test_neither_a_link_nor_a_folder_is_replaced_nor_a_file_by_a_folder(self, start, storage):
        site = start(storage)
        site.store(ALICE, "x")
        (site.storage / "link").symlink_to("x")
        (site.storage / "folder").mkdir()
        assert NO_FILE in site.store(ALICE, "link") and NO_FILE in site.store(ALICE, "folder")
        assert "not a folder" in site.store(BOB, "x", None) and "Not a directory" in site.store(BOB, "x/y")
        assert site.store(BOB, "folder", None) == "" and (site.storage / "link").is_symlink()

    def test_a_file_that_was_changed_by_other_means_is_nobodys_even_within_the_second(self, site):
        site.store(BOB, "x", "bob's")
        stored = (site.storage / "x").stat().st_mtime_ns
        put(site.storage / "x", "other", 0o600)
        os.utime(site.storage / "x", ns=(stored, stored ^ 1))
        assert PRIVATE in site.fetch(BOB, "x") and TAKEN in site.store(BOB, "x")

    def test_a_name_is_free_again_once_its_file_is_removed(self, site):
        site.store(ALICE, "x", "same", 0o600)
        (site.storage / "x").unlink()
        assert site.store(BOB, "x", "same", 0o600) == ""
        assert TAKEN in site.store(ALICE, "x") and PRIVATE in site.fetch(ALICE, "x")

    def test_without_the_records_no_file_is_anybodys(self, start, tmp_path):
        start().store(ALICE, "x", mode=0o600)
        for path in tmp_path.glob("owners.sqlite*"):
            path.unlink()
        site = start()
        for owner in (ALICE, BOB):
            assert TAKEN in site.store(owner, "x") and PRIVATE in site.fetch(owner, "x")

    @pytest.mark.parametrize("moment", ["before", "after"])
    def test_a_crash_around_the_rename_leaves_the_file_its_owners(self, start, monkeypatch, moment):
        site = start()
        site.store(ALICE, "old", "first", 0o600)
        with once_at(monkeypatch, "commit", **{moment: lose_link}):
            assert site.turn(*site.stage({"old": "second", "new": "second"}, 0o600)) is None
        site = start()
        assert site.fetch(ALICE, "old") == {"before": "first", "after": "second"}[moment]
        assert TAKEN in site.store(BOB, "old")
        assert site.turn(*site.stage({"old": "rerun", "new": "rerun"})).error == ""
        assert site.fetch(BOB, "") == {"old": "rerun", "new": "rerun"}

    def test_no_file_gets_its_name_before_its_owner_is_recorded(self, site, monkeypatch):
        def fail(versions):
            raise StoreError("the disk is full")

        request = site.stage({"x": "text"})
        with monkeypatch.context() as patch:
            patch.setattr(site.owners, "replace", fail)
            assert site.turn(*request) is None and "x" not in texts(site)
        assert site.turn(*request).error == "" and texts(site) == {"x": "text"}

    @pytest.mark.parametrize("second", [BOB, ALICE], ids=["two owners", "one owner"])
    def test_of_two_that_race_for_a_name_the_first_owns_it(self, start, monkeypatch, second):
        site, other, errors, waits = start(), start(), [], threading.Event()
        racer = threading.Thread(target=lambda: errors.append(other.store(second, "x", "second")))
        wait = outputs._renamed.wait
        monkeypatch.setattr(outputs._renamed, "wait", lambda *seconds: waits.set() or wait(*seconds))
        with once_at(monkeypatch, "commit", lambda: racer.start() or waits.wait(60)):
            assert site.store(ALICE, "x", "first") == ""
        racer.join()
        assert waits.is_set() and (TAKEN in errors[0] if second == BOB else errors == [""])
        assert texts(site) == {"x": "first" if second == BOB else "second"} and site.store(ALICE, "x") == ""

    def test_a_file_that_appears_at_the_last_moment_is_not_replaced(self, site, monkeypatch):
        with once_at(monkeypatch, "commit", lambda: put(site.storage / "x")):
            assert "cannot write" in site.store(BOB, "x")
        assert texts(site) == {"x": "by hand"}

    def test_an_attempt_of_the_release_goes_on_with_the_files_that_it_has_stored(self, site):
        early = Owner("alice", "alice", began_unrecorded=True)
        put(site.storage / "x", "stored")
        assert TAKEN in site.store(early, "x", "others") and TAKEN in site.store(ALICE, "x", "stored")
        assert site.store(early, "x", "stored") == site.store(ALICE, "x", "later") == ""


class TestReading:
    def test_a_private_file_goes_only_to_its_owner_although_the_cache_has_it(self, site):
        site.store(ALICE, "d/private", "secret", 0o640)
        site.store(ALICE, "d/public", "open")
        assert site.fetch(ALICE, "d/private") == "secret"
        assert site.fetch(ALICE, "d") == {"private": "secret", "public": "open"}
        (site.storage / "link").symlink_to("d/private")
        assert all(PRIVATE in site.fetch(BOB, name) for name in ("d/private", "d", "link"))
        assert site.fetch(BOB, "d/public") == site.fetch(ALICE, "d/public") == "open"
        assert site.figures("in").shared == 1
        (site.storage / "d/public").chmod(0o600)
        assert PRIVATE in site.fetch(BOB, "d/public") and site.fetch(ALICE, "d/public") == "open"

    def test_a_private_file_that_came_by_other_means_goes_to_nobody(self, site):
        put(site.storage / "x", mode=0o600)
        assert PRIVATE in site.fetch(ALICE, "x")

    def test_a_closed_folder_shows_each_owner_only_her_own_files(self, site):
        site.store(ALICE, "d/closed/sub/x", "hers")
        site.store(ALICE, "d/closed/empty", None)
        for folder in ("", "d/closed"):  # The mode of the prefix itself does not count.
            (site.storage / folder).chmod(0o750)
        assert site.fetch(ALICE, "d/closed/sub/x") == "hers" and site.fetch(ALICE, "d") == {"closed/sub/x": "hers"}
        names = ("d/closed/sub/x", "d/closed/absent", "d/closed/empty", "d/closed", "d")
        (answer,) = {site.fetch(BOB, name).partition(": ")[2] for name in names}
        assert CLOSED in answer and "sub" not in answer
        (site.storage / "d/closed").chmod(0o711)
        assert site.fetch(BOB, "d/closed/sub/x") == "hers" and CLOSED in site.fetch(BOB, "d/closed")

    def test_a_file_that_turns_private_in_mid_copy_does_not_arrive(self, site, monkeypatch):
        put(site.storage / "x", "public")
        request = TransferRequest(f"{site.url}/x", "", [])
        with once_at(monkeypatch, "checksum", lambda: put(site.storage / "x", "secret", 0o600)):
            assert site.turn(request, owner=BOB) is None
        assert PRIVATE in site.turn(request, owner=BOB).error

    def test_an_input_that_never_holds_still_fails_in_the_end(self, site, monkeypatch):
        put(site.storage / "x", "")
        request, results = TransferRequest(f"{site.url}/x", "", []), []
        for size in (1, 2, 3):
            with once_at(monkeypatch, "commit", lambda size=size: put(site.storage / "x", "x" * size)):
                results.append(site.turn(request))
        assert results[:2] == [None, None] and "has changed during each of 3 copies" in results[2].error

    def test_a_change_in_the_second_of_the_last_one_is_not_hidden_by_the_cache(self, site, monkeypatch):
        monkeypatch.undo()
        assert site.fetch(ALICE, "") == {}  # which opens the links
        time.sleep(1.02 - time.time() % 1)  # the start of a second
        for text in ("old", "new"):
            put(site.storage / "x", text)
            assert site.fetch(ALICE, "x") == text

    def test_temporary_files_are_neither_read_nor_written_nor_part_of_a_folder(self, site):
        name = temporary("d/x", "token")
        put(site.storage / name)
        assert "reserved for temporary" in site.fetch(BOB, name) and site.fetch(BOB, "d") == {}
        assert "reserved for temporary" in site.store(BOB, temporary("d/y", "token"))


class TestLinks:
    def test_none_is_followed_out_of_the_prefix(self, site, tmp_path):
        outside = tmp_path / "storage2"
        put(outside / "x")
        (site.storage / "d").mkdir()
        links = {"folder": outside, "up": "..", "file": "../storage2/x", "chain": "file", "d/x": outside / "x"}
        links |= {"dangling": outside / "new", "detour": "absent/../../storage2"}
        for name, target in links.items():
            (site.storage / name).symlink_to(target)
        for name in ("folder", "folder/x", "folder/absent", "up/storage2/x", "file", "chain", "d", "detour/x"):
            assert LEADS_OUT in site.fetch(ALICE, name)
        for name in ("folder/x", "folder/new/y", "up/y", "dangling/y", "detour/y"):
            assert LEADS_OUT in site.store(ALICE, name) and LEADS_OUT in site.store(ALICE, name, None)
        assert NO_FILE in site.store(ALICE, "file") and NO_FILE in site.store(ALICE, "dangling")
        assert [(path.name, path.read_text()) for path in outside.iterdir()] == [("x", "by hand")]

    def test_those_within_it_are_followed_and_so_is_the_prefix_itself(self, start, tmp_path):
        put(tmp_path / "disk/run7/x")
        (tmp_path / "storage").symlink_to("disk")
        site = start()
        (site.storage / "d").mkdir()
        (site.storage / "d/latest").symlink_to(site.storage / "run7")
        assert site.store(ALICE, "d/latest/y") == ""
        assert site.fetch(BOB, "d") == {"latest/x": "by hand", "latest/y": "text"}

    def test_one_that_is_listed_as_a_prefix_may_lead_anywhere(self, start, tmp_path):
        site = start("URL, URL/d/tape")
        put(tmp_path / "outside/x")
        (site.storage / "d").mkdir()
        (site.storage / "d/tape").symlink_to(tmp_path / "outside")
        assert site.store(ALICE, "d/tape/y") == "" and site.fetch(BOB, "d/tape") == {"x": "by hand", "y": "text"}

    def test_a_loop_is_an_error(self, site):
        (site.storage / "d").mkdir()
        for name, target in {"self": "self", "d/up": "."}.items():
            (site.storage / name).symlink_to(target)
        assert "Too many levels" in site.fetch(ALICE, "self/x") and "Too many levels" in site.store(ALICE, "self/x")
        assert "a folder that it lies in" in site.fetch(ALICE, "d")

    def test_a_folder_that_has_become_a_link_in_mid_copy_gets_no_file(self, site, monkeypatch, tmp_path):
        def swap():
            (site.storage / "d").rename(tmp_path / "outside")
            (site.storage / "d").symlink_to(tmp_path / "outside")

        with once_at(monkeypatch, "checksum", swap):
            assert "cannot write" in site.store(ALICE, "d/x")
        assert not os.listdir(tmp_path / "outside")


class TestRoundTrips:
    @pytest.fixture
    def batches(self, monkeypatch):
        """The batches in which the rules ask a server about paths."""
        asked = []

        def lstat(storage, path):
            raise AssertionError(f"{path} has a round trip of its own")

        def wrapped(real):
            def each(storage, method, items):
                asked.extend({method.__name__} & {"lstat", "read_link"})
                return real(storage, method, items)

            return each

        for kind in (ScpStorage, SftpStorage):
            monkeypatch.setattr(kind, "each", wrapped(kind.each))
        monkeypatch.setattr(SftpStorage, "lstat", lstat)
        return asked

    def test_a_file_costs_one_look_before_its_copy_and_one_after(self, site, batches):
        assert site.store(ALICE, "a/b/x") == "" and len(batches) == 2
        assert site.fetch(BOB, "a/b/x") == "text" and len(batches) == 4
        assert site.fetch(ALICE, "a/b/x") == "text" and len(batches) == 5

    def test_their_number_does_not_grow_with_the_files_behind_links(self, start, tmp_path, batches):
        (tmp_path / "disk").mkdir()
        (tmp_path / "storage").symlink_to("disk")
        site, counts = start(), []
        for size in (1, 10):
            names = [f"{size}-{number}" for number in range(size)]
            assert site.turn(*site.stage(dict.fromkeys(names, "text"))).error == ""
            (site.storage / str(size)).mkdir()
            for name in names:
                (site.storage / str(size) / name).symlink_to(f"../{name}")
            assert site.fetch(BOB, str(size)) == dict.fromkeys(names, "text")
            counts.append(len(batches) - sum(counts))
        assert counts[0] == counts[1]


class TestPrefixes:
    def test_a_read_only_folder_stays_so_below_a_writable_one_and_through_links(self, start):
        site = start("URL, URL/calib read-only")
        put(site.storage / "calib/x")
        (site.storage / "way").symlink_to("calib")
        assert READ_ONLY in site.store(ALICE, "calib/new") and READ_ONLY in site.store(ALICE, "way/new")
        assert site.fetch(ALICE, "calib/x") == "by hand" and site.store(ALICE, "beside") == ""

    def test_it_stays_so_through_another_account(self, start, sshd):
        site = start()
        site = start(f"{site.url.replace(sshd.user + '@', 'other@')}/calib read-only, URL")
        assert READ_ONLY in site.store(ALICE, "calib/new")

    def test_each_owner_has_a_folder_of_her_own(self, start):
        site = start("URL/home/{owner}")
        assert site.store(ALICE, "home/alice/x") == ""
        assert OUTSIDE in site.store(BOB, "home/alice/y") and OUTSIDE in site.fetch(BOB, "home/alice/x")
        (site.storage / "home/bob").symlink_to("alice")
        assert LEADS_OUT in site.fetch(BOB, "home/bob/x")

    def test_a_wider_prefix_lets_nobody_write_in_anothers_folder(self, start):
        site = start("URL, URL/home/{owner}, URL/home/common")
        assert READ_ONLY in site.store(BOB, "home/alice") and READ_ONLY in site.store(BOB, "home/alice/x")
        assert site.store(ALICE, "home/alice/x") == site.store(BOB, "home/common/x") == ""
        assert site.fetch(BOB, "home/alice/x") == "text"

    def test_a_group_shares_all_files_in_its_folder_and_others_only_read_the_public_ones(self, start):
        site, carol = start("URL, URL/higgs shared(alice, /cms/higgs)"), Owner("c@x", "c", groups="/cms,/cms/higgs")
        put(site.storage / "higgs/closed/old", mode=0o600)
        put(site.storage / "higgs/public")
        (site.storage / "higgs/closed").chmod(0o700)
        assert site.fetch(carol, "higgs/closed") == {"old": "by hand"}
        assert site.store(ALICE, "higgs/closed/old", "1", 0o600) == site.store(carol, "higgs/closed/old", "2") == ""
        assert READ_ONLY in site.store(BOB, "higgs/new") and CLOSED in site.fetch(BOB, "higgs/closed/old")
        assert site.fetch(BOB, "higgs/public") == "by hand"
        site.store(BOB, "bobs", mode=0o600)
        (site.storage / "higgs/link").symlink_to("../bobs")
        assert PRIVATE in site.fetch(ALICE, "higgs/link")
