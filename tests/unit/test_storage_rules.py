"""The entries of STORAGE, who a job's owner is, the record of owners, and how long unstored output stays."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import SITE, Clock, bridge, site

from condor_hooks.bridge.file_owners import FileOwners
from condor_hooks.common.errors import Error
from condor_hooks.data import prefixes
from condor_hooks.data.input_cache import InputCache
from condor_hooks.data.kept_output import KeptOutput, Run
from condor_hooks.data.owners import Owner, StoredFile
from condor_hooks.data.prefixes import Prefix

ALICE = Owner("alice@ap.example", "alice", "https://iam.example/cms/", "1f-2e", "/cms/higgs,/atlas")


def entries(text, owner=ALICE):
    return prefixes.for_owner(site(STORAGE=text).staging.storage, owner)


@pytest.mark.parametrize(
    "text",
    [
        "scp://a/x read-only, scp://a/{owner} shared(alice, /cms)",
        "scp://a/x, Read_Only scp://a/{Owner}, SHARED ( alice /cms ),",
        '"scp://a/x readonly", "scp://a/{OWNER}" shared("alice","/cms")',
        "scp://a/x read only, scp://a/{owner} shared(alice,/cms)",
        "scp://a/x ro scp://a/{owner} shared(alice,/cms)",
        "scp://a/x ro scp://a/{owner} shared(alice) shared(/cms)",
    ],
)
def test_each_way_of_typing_gives_the_same_entries(text):
    expected = Prefix("scp://a/x", read_only=True), Prefix("scp://a/{owner}", shared=True, members=("alice", "/cms"))
    assert site(STORAGE=text).staging.storage == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("read-only scp://a/x", "read-only belongs after a URL"),
        ("scp://a/x writable", "writable is not such a URL"),
        ("scp://a/x shared(alice", r"shared\(alice is not such a URL"),
        ("scp://a/x shared()", "must list accounts"),
        ("scp://a/x shared(*)", "must list accounts"),
        ("scp://{owner}@a/x", "is not such a URL"),
        ("scp://a/{onwer}", "{onwer} may have only one of {owner}, "),
        ("scp://a/{owner", "may have only one of"),
        ("scp://a/{vo}-{owner}", "may have only one of"),
        ("scp://a/${owner}", "takes no sign"),
        ("scp://a/d/{owner}, sftp://me@A/d/{vo}/ shared", "could be the same folder"),
        ("scp://a/x shared(alice), sftp://a/x/ shared(bob)", "is listed twice with different words"),
        ("scp://a/, scp://a/x:ro", "needs a space before ro"),
        ("scp://a/x(read-only)", "needs a space before read-only"),
        ("scp://a/x;shared(alice)", "needs a space before shared"),
        ("scp://a/$USER shared", "write the field as {user}"),
        ("scp://a/$$(Owner)/out", "write the field as {owner}"),
        ("scp://a/<vo>", "write the field as {vo}"),
    ],
)
def test_a_mistake_is_named(text, cause):
    with pytest.raises(Error, match=f"{SITE}STORAGE = .*; .*{cause}"):
        bridge(STORAGE=text)


def test_folders_that_only_look_like_words_or_fields_are_plain_prefixes():
    urls = ["scp://a/ro", "scp://a/x/shared", "scp://a/x:root", "scp://a/user", "scp://a/$volume", "scp://a/ro"]
    assert entries(", ".join(urls)) == [*map(Prefix, urls)]


def test_fields_are_filled_in_and_an_entry_without_its_value_is_left_out():
    text = "scp://a/o/u_{owner}/out, scp://a/u/{user}, scp://a/v/{vo}, scp://a/s/{issuer}/{subject}"
    paths = ["o/u_alice/out", "u/alice@ap.example", "v/cms", "s/iam.example%2Fcms/1f-2e"]
    assert [prefix.url for prefix in entries(text)] == [f"scp://a/{path}" for path in paths]
    assert entries(text, Owner()) == []


@given(st.text(min_size=1) | st.sampled_from([".", "..", "../x", "/", "{vo}", "a shared", "%2E", ".ssh"]), st.text())
def test_any_subject_is_one_plain_name_of_its_own(subject, other):
    (prefix,) = own = prefixes.for_owner([Prefix("scp://a/d/{subject}")], Owner(subject=subject))
    name = prefix.url.removeprefix("scp://a/d/")
    assert name and "/" not in name and name[0] != "." and prefixes.parse(str(prefix)) == (prefix,)
    assert (prefixes.for_owner([Prefix("scp://a/d/{subject}")], Owner(subject=other)) == own) == (other == subject)


def test_attributes_that_a_submitter_can_choose_do_not_count():
    forged = dict.fromkeys(["orig_AuthTokenSubject", "orig_AuthTokenGroups", "x509UserProxyVOName", "AcctGroup"], "cms")
    assert Owner.of({"User": "bob@ap", "Owner": "bob", "RoutedBy": "htcondor-ce", **forged}) == Owner("bob@ap", "bob")


@pytest.mark.parametrize("member", ["alice", "alice@ap.example", "/cms", "/cms/higgs/", "/atlas"])
def test_a_member_shares_a_folder(member):
    assert entries(f"scp://a/x shared(bob, {member})") == [Prefix("scp://a/x", shared=True)]


@pytest.mark.parametrize("member", ["ali", "alice@other.example", "cms", "/cm", "/cms/higgs/admin"])
def test_anyone_else_only_reads_it(member):
    assert entries(f"scp://a/x shared({member})") == [Prefix("scp://a/x", read_only=True)]


def test_an_output_gets_an_account_that_may_write_there():
    allowed = entries("scp://reader@a/d read-only, scp://writer@a/d/out, scp://writer@a/d/out/frozen read-only")
    assert prefixes.admit("scp://a/d/out/x", allowed, is_output=True).host == "writer@a"
    for url in ("scp://a/d/x", "scp://a/d/out/frozen/x", "scp://reader@a/d/out/x"):
        with pytest.raises(Error, match="read-only for this job"):
            prefixes.admit(url, allowed, is_output=True)


def test_an_owners_oldest_records_make_room_and_no_others(tmp_path):
    records, version = FileOwners(tmp_path / "owners", max_files=200), StoredFile("alice", 1, 2, "adler32", "3")
    records.replace({"hers": [version]})
    for number in range(0, 1000, 10):
        records.replace({f"/{'x' * 4000}{at}": [version._replace(owner="bob")] for at in range(number, number + 10)})
    kept = [number for number in range(1000) if records.find(f"/{'x' * 4000}{number}")]
    assert kept == [*range(800, 1000)] and records.find("hers") == [version]
    assert (tmp_path / "owners").stat().st_size < 200 * 500


class TestKeptOutput:
    @pytest.fixture(autouse=True)
    def kept(self):
        self.clock, self.held, self.asked = Clock(), {"ap#1.0#7"}, []
        self.jobs = {"first": "ap#1.0#7", "second": "ap#1.0#7", "other": "ap#2.0#7", "odd": "-pool#1.0#7"}
        self.cache = InputCache(site().staging, {}, self.clock)
        self.ended = {"first": self.clock() - 20, "second": self.clock() - 10}
        self.kept = KeptOutput(self.cache, self.run_of, self.held_jobs, self.clock())

    def run_of(self, attempt):
        if self.jobs is None:
            raise Error("the ledger is damaged")
        return Run(self.jobs.get(attempt, ""), self.ended.get(attempt, self.clock()))

    def held_jobs(self, schedd):
        self.asked.append(schedd)
        if self.held is None:
            raise Error("no answer")
        return self.held

    def after(self, seconds, removed=(), unrecorded=()):
        self.clock.now += seconds
        present = {*self.cache.outputs(), *unrecorded} - {*removed}
        return self.kept.review(present, present) | self.cache.folders([])

    def test_it_stays_as_long_as_its_job_is_held(self):
        for folder in ("first.0", "first.1", "other.0", "odd.0", "unknown.0"):
            self.cache.keep_output(folder)
        assert len(self.after(86400)) == 5 and self.asked == []
        assert self.after(86401) == self.after(60) == {"first.0", "first.1"} and self.asked == ["ap"]
        assert self.after(100 * 86400) == {"first.0", "first.1"}
        self.held = set()
        assert self.after(3601) == set()

    def test_it_stays_while_the_schedd_does_not_answer_unless_it_was_rescued(self):
        self.cache.keep_output("other.0")
        self.held = None
        assert self.after(3 * 86400) == {"other.0"} and self.after(3601, removed=["other.0"]) == set()

    def test_a_job_that_is_held_again_keeps_only_its_last_output(self):
        self.cache.keep_output("first.0")
        assert self.after(3 * 86400) == {"first.0"}
        self.cache.keep_output("second.0")
        assert self.after(3601) == self.after(3 * 86400) == {"second.0"}

    def test_a_held_jobs_last_output_is_found_again_after_a_backup_was_restored(self):
        self.cache.keep_output("first.0")
        assert self.after(0, unrecorded=["second.0", "in.0"]) == {"first.0", "second.0"}
        assert self.after(3 * 86400) == {"second.0"}

    def test_what_this_daemon_has_stored_goes_without_a_question_to_the_schedd(self):
        self.held = None
        assert self.after(60, unrecorded=["other.0"]) == set() and self.asked == []

    def test_output_without_a_record_stays_while_the_ledger_cannot_be_read(self):
        self.jobs = None
        assert self.after(0, unrecorded=["first.0", "in.0"]) == {"first.0"}

    def test_none_is_found_again_at_a_site_that_keeps_none(self):
        cache = InputCache(site(KEEP_FAILED_OUTPUT="0").staging, {}, self.clock)
        assert not KeptOutput(cache, self.run_of, self.held_jobs, self.clock()).review(["first.0"], ["first.0"])
