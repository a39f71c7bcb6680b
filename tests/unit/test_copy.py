"""The copy between two folders, with storages that misbehave on cue."""

import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from condor_hooks.common.text import text_of
from condor_hooks.data import copy
from condor_hooks.data.copy import Copy, CopyItem, SessionPair
from condor_hooks.data.storage.local import LocalStorage
from condor_hooks.ssh import LinkDown
from condor_hooks.transfer import ads

DATA = bytes(range(256)) * 10


@pytest.fixture
def item(tmp_path, monkeypatch):
    monkeypatch.setattr(copy, "PIECE", 1000)
    (tmp_path / "source").write_bytes(DATA)
    return CopyItem(str(tmp_path / "source"), str(tmp_path / "far/away/target"))


class Flaky(LocalStorage):
    """Loses the link after its nth call has taken effect, and counts the bytes that it is sent."""

    def __init__(self, nth):
        self.calls, self.nth, self.written = 0, nth, 0

    def _answer(self, results):
        self.calls += 1
        if self.calls == self.nth:
            raise LinkDown("lost")
        return results

    def write_pieces(self, pieces, data):
        self.written += sum(length for _, _, length in pieces)
        return self._answer(super().write_pieces(pieces, data))

    def each(self, method, items):
        return self._answer(super().each(method, items))


@pytest.mark.parametrize("nth", range(1, 8))
def test_a_loss_at_any_call_costs_one_piece_or_at_the_renaming_the_file(item, tmp_path, nth):
    target, work = Flaky(nth), Copy([item], "adler32")
    with pytest.raises(LinkDown):
        work.advance(lambda _: SessionPair(LocalStorage(), target), 1)
    assert not item.is_done and os.path.exists(item.target) == (nth == 7)
    work.advance(lambda _: SessionPair(LocalStorage(), target), 1)
    assert item.is_done and [path.read_bytes() for path in (tmp_path / "far/away").iterdir()] == [DATA]
    assert target.written <= len(DATA) + (len(DATA) if nth == 7 else 1000)


@pytest.mark.parametrize("algorithm", ["adler32", "sha256"])
@pytest.mark.parametrize("times", [2, 3])
def test_a_piece_that_arrives_wrong_is_sent_again_but_not_for_ever(item, algorithm, times):
    class Corrupting(LocalStorage):
        left = times

        def read_pieces(self, pieces):
            for chunk in super().read_pieces(pieces):
                wrong = pieces[0][1] == 1000 and Corrupting.left > 0
                Corrupting.left -= wrong
                yield b"x" + chunk[1:] if wrong else chunk

    Copy([item], algorithm).advance(lambda _: SessionPair(Corrupting(), LocalStorage()), 1)
    assert item.is_done == os.path.exists(item.target) == (times == 2)
    assert item.error == (
        "" if times == 2 else f"cannot verify {item.target}: its {algorithm} checksum was wrong 3 times"
    )


def test_a_source_that_shrinks_is_an_error_and_not_zeros(item):
    class Shrinking(LocalStorage):
        def read_pieces(self, pieces):
            os.truncate(item.source, 1500)
            return super().read_pieces(pieces)

    Copy([item], "adler32").advance(lambda _: SessionPair(Shrinking(), LocalStorage()), 2)
    assert item.error.endswith("the file ends early") and not os.path.exists(item.target)


@pytest.mark.parametrize("name", ["../escaped", "/etc/escaped", "a/../../escaped"])
def test_a_server_cannot_name_a_file_outside_the_folder(item, name):
    class Lying(LocalStorage):
        def walk(self, path):
            return [("", -1, 0o755), (name, 0, 0o644)]

    Copy([item], "adler32").advance(lambda _: SessionPair(Lying(), LocalStorage()), 1)
    assert "lists a name outside it" in item.error and not os.path.exists(item.target)


def test_two_files_for_one_target_are_not_both_a_success(item):
    other = CopyItem(__file__, item.target)
    Copy([item, other], "adler32").advance(lambda _: SessionPair(LocalStorage(), LocalStorage()), 1)
    assert item.is_done and not other.is_done and other.error.endswith("goes there too")


@given(st.binary(min_size=1, max_size=30).filter(lambda name: b"\0" not in name).map(text_of))
def test_any_name_passes_through_an_ad(tmp_path_factory, name):
    path = str(tmp_path_factory.getbasetemp() / "ads")
    ads.write(path, [{"PluginData": 1}, {"Url": f"scp://h/{name}", "LocalFileName": name}])
    assert ads.requests(path) == [(f"scp://h/{name}", name)]


def test_an_error_is_one_bounded_line_that_keeps_its_cause():
    error = ads.result(ads.Request("scp://h/x", "x"), 'a "b"\n' + "c" * 999 + ": No space")["TransferError"]
    assert error.startswith('a "b" c') and error.endswith(": No space") and len(error) < 410


def test_a_new_copy_with_the_same_token_sends_only_what_is_missing_or_wrong(item):
    lost = SessionPair(LocalStorage(), Flaky(2))
    with pytest.raises(LinkDown):
        Copy([item], "adler32", "token").advance(lambda _: lost, 1)
    with open(copy.temporary(item.target, "token"), "r+b") as partial:
        partial.write(b"wrong")
    again, target = CopyItem(item.source, item.target), Flaky(0)
    Copy([again], "adler32", "token", resume=True).advance(lambda _: SessionPair(LocalStorage(), target), 1)
    assert again.is_done and target.written == len(DATA) - 1000
    assert Path(item.target).read_bytes() == DATA


@pytest.mark.parametrize("expected", [(len(DATA), "another"), (1, "")])
def test_a_source_that_is_not_the_expected_one_gets_no_name(item, expected):
    item.expected = expected
    Copy([item], "adler32").advance(lambda _: SessionPair(LocalStorage(), LocalStorage()), 1)
    assert item.error and item.failed_step == "read" and not os.path.exists(item.target)


def test_a_temporary_file_that_is_removed_between_two_checks_leaves_no_hole(item):
    class Purging(LocalStorage):
        def checksum(self, path, offset, length, algorithm):
            if offset == 2000 and not purged:
                purged.append(os.unlink(path))
            return super().checksum(path, offset, length, algorithm)

    purged = []
    Copy([item], "adler32").advance(lambda _: SessionPair(LocalStorage(), Purging()), 1)
    assert purged and item.is_done and Path(item.target).read_bytes() == DATA
