"""The transfer queue's worker and sweeper against a real sshd, with tables that can fail as on a full disk."""

import contextlib
import os

import pytest
from transfer_site import ATTEMPT, DATA, Site

from condor_hooks.common.errors import StoreError
from condor_hooks.protocol.messages import TransferRequest
from condor_hooks.ssh.sftp import EXTENDED, SftpClient


@pytest.fixture
def site(sshd, tmp_path, short_tmp_path, caplog):
    with contextlib.closing(Site(sshd, tmp_path, short_tmp_path)) as site:
        yield site
    assert not [record for record in caplog.get_records("call") if record.exc_info]


@pytest.mark.parametrize("server", ["", "ForceCommand internal-sftp"], ids=["shell", "sftp only"])
def test_files_go_both_ways_and_an_input_is_fetched_once(site, sshd, server):
    sshd.configure(server)
    assert site.turn(site.output()).size == len(DATA)
    assert {path.name: path.read_bytes() for path in (site.storage / "new").iterdir()} == {"output": DATA}
    request = site.input()
    first, second = site.turn(request, "first"), site.turn(request, "second")
    assert first.source == second.source and (site.root / first.source).read_bytes() == DATA
    assert site.told == [ATTEMPT, "first", "second"] and not site.partials
    assert (site.figures("in").done, site.figures("in").shared) == (2, 1)


@pytest.mark.parametrize(("options", "syncs"), [("", True), ("-P fsync", False)])
def test_a_server_with_only_sftp_syncs_an_output_if_it_can(site, sshd, monkeypatch, options, syncs):
    sshd.configure(f"ForceCommand internal-sftp {options}")
    asked, ask = [], SftpClient.ask
    monkeypatch.setattr(SftpClient, "ask", lambda client, *request: asked.append(request[:2]) or ask(client, *request))
    assert site.turn(site.output()).size == len(DATA)
    assert ((EXTENDED, b"fsync@openssh.com") in asked) == syncs


def test_an_input_that_has_changed_or_was_removed_by_a_node_is_fetched_again(site):
    first = site.turn(site.input(b"old"), "first")
    request = site.input(b"newer")
    second = site.turn(request, "second")
    (site.root / second.source).unlink()
    third = site.turn(request, "third")
    assert len({first.source, second.source, third.source}) == 3 and (site.root / third.source).read_bytes() == b"newer"


def test_an_input_that_is_missing_or_too_large_fails(site):
    assert "No such file" in site.turn(TransferRequest(f"{site.url}/absent", "", [])).error
    assert site.turn(site.input(DATA * 4)).error.endswith("has 3 MiB, and this site takes 2")


def test_a_lost_link_postpones_a_transfer(site, sshd):
    request = site.input()
    assert not site.turn(request, "first").error
    sshd.cut()
    assert site.turn(request) is None and site.figures("in").trouble and site.told == ["first"]


def test_an_output_that_differs_from_the_nodes_checksum_is_not_stored(site):
    request = site.output()
    (site.area / f"{ATTEMPT}.0/output").write_bytes(DATA[::-1])
    assert site.turn(request).rerun and not os.listdir(site.storage / "new")


def test_the_sweeper_keeps_only_what_is_recorded_and_measures_the_room(site):
    fetched = site.turn(site.input())
    kept = site.turn(site.output("input/below-a-file"))
    site.queue.want(ATTEMPT, {})
    (site.area / f"in.{'0' * 16}").mkdir()
    site.sweep()
    assert {*site.area.iterdir()} == {site.root / kept.source, (site.root / fetched.source).parent}
    site.now += 3 * 86400
    site.sweep()
    assert not os.listdir(site.area) and not site.kept
    space = os.statvfs(site.root)
    assert 0 < site.queue.free_space <= space.f_blocks * space.f_frsize


class TestFailingStore:
    @pytest.mark.parametrize("room", [0, 1])
    def test_an_input_waits_until_it_can_be_recorded(self, site, room):
        request, site.kept.room = site.input(), room
        assert site.turn(request) is None and site.figures("in").trouble == "the disk is full"
        assert len(os.listdir(site.area)) == room
        site.sweep()
        site.kept.room = 9
        assert (site.root / site.turn(request).source).read_bytes() == DATA and len(os.listdir(site.area)) == 1

    def test_no_temporary_file_is_made_before_it_is_recorded(self, site):
        request, site.partials.room = site.output(), 0
        assert site.turn(request) is None and not os.listdir(site.storage)
        site.partials.room = 1
        assert not site.turn(request).error and (site.storage / "new/output").read_bytes() == DATA
        site.queue.want(ATTEMPT, {})
        site.sweep()
        assert site.partials
        site.partials.room = 1
        site.sweep()
        assert not site.partials and (site.storage / "new/output").read_bytes() == DATA

    def test_no_job_is_told_that_its_output_is_kept_before_that_is_recorded(self, site):
        site.input()
        request, site.kept.room = site.output("input/below-a-file"), 0
        assert site.turn(request) is None
        site.kept.room = 1
        result = site.turn(request)
        assert "cannot write" in result.error and os.listdir(result.source) == ["output"]

    def test_an_expired_input_stays_until_its_record_is_gone(self, site):
        source = site.root / site.turn(site.input()).source
        site.queue.want(ATTEMPT, {})
        site.now, site.kept.room = site.now + 86400, 0
        site.sweep()
        assert source.exists()
        site.kept.room = 1
        site.sweep()
        assert not source.exists()

    def test_results_do_not_wait_for_the_counters_which_are_stored_later(self, site):
        site.totals.room = 0
        assert site.queue.want("forged", {"0": TransferRequest("scp://elsewhere/x", "", [])})["0"].error
        assert not site.turn(site.input()).error
        site.queue.save_totals()
        assert not site.totals and (site.figures("in").done, site.figures("in").failed) == (1, 1)
        site.totals.room = 1
        site.queue.save_totals()
        assert site.totals["in"][:2] == (1, 1)

    def test_a_record_that_is_being_written_delays_no_other_and_is_not_changed_twice(self, site, monkeypatch):
        cache, seen = site.context.cache, []
        cache.put("old", 1)
        site.now += 86400

        def while_the_sweeper_writes():
            monkeypatch.undo()
            seen.append(cache.put("other", 1).folder)
            with pytest.raises(StoreError):
                cache.find("old")

        monkeypatch.setattr(site.kept, "_spend", while_the_sweeper_writes)
        assert cache.folders([]) == {*seen} and seen and cache.find("old") is None
