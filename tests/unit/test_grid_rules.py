"""URLs, credentials, checksums and bandwidth for grid storage."""

import base64
import json
import random
import zlib

import classad2
import pytest
from samples import Clock, site

from condor_hooks.common.errors import Error
from condor_hooks.condor.file_lists import MAY_READ, READ_PROBLEM
from condor_hooks.condor.jobad import Ad
from condor_hooks.data import copy, prefixes
from condor_hooks.data.bandwidth import Bandwidth
from condor_hooks.data.credentials import Credential
from condor_hooks.data.owners import Owner
from condor_hooks.data.transfer_queue import TransferQueue
from condor_hooks.hook import credentials
from condor_hooks.protocol.messages import TransferRequest

STORAGE = "root://se//data davs://se/data https://web/{subject} scp://se/other"
JWT = f"e30.{base64.urlsafe_b64encode(json.dumps({'sub': 'a'}).encode()).decode()}.x"


@pytest.mark.parametrize(
    ("url", "admitted"),
    [
        ("root://SE:1094//data//./f", "root://se//data/f"),
        ("roots://se/data/f", "root://se//data/f"),
        ("demo.out+https://se:443/data/a%20b", "davs://se/data/a%20b"),
        ("https://web/a%252Fb/f", "https://web/a%252Fb/f"),
        ("https://web/a/b/f", None),
        ("davs://se/data/%2E%2E/etc", None),
        ("davs://se/data/a%00", None),
        ("root://se//data/f?xrd.gsiusrpxy=/etc/key", None),
        ("root://other@se//data/f", None),
        ("root://se:1095//data/f", None),
        ("root://se//other/f", None),
        ("scp://se/data/f", None),
        ("demo+scp://se/other/f", None),
    ],
)
def test_a_url_is_admitted_only_below_a_prefix_of_its_own_protocol(url, admitted):
    allowed = prefixes.for_owner(prefixes.parse(STORAGE), Owner("alice", subject="a/b"))
    if admitted:
        assert str(prefixes.admit(url, allowed)) == admitted
    else:
        with pytest.raises(Error):
            prefixes.admit(url, allowed)


@pytest.mark.parametrize(
    ("storage", "schemes", "servers"),
    [
        ("sftp://se/d", "scp sftp", []),
        ("davs://se/d", "davs", []),
        ("https://se/d", "davs https", []),
        ("roots://SE root://se2:2094//d root://10.0.0.1//d root://se3:900//d", "root roots", ["se2:2094", "se:1094"]),
    ],
)
def test_a_slot_offers_only_the_protocols_that_the_site_has(storage, schemes, servers):
    staging = site(STORAGE=storage).staging
    assert (staging.schemes(), staging.xrootd_servers) == (schemes.split(), servers)


@pytest.mark.parametrize(
    ("attributes", "files", "usual"),
    [
        ("", {}, None),
        ("", {".condor_creds/box.use": "opaque"}, Credential()),
        (
            "",
            {".condor_creds/box.use": "opaque", ".condor_creds/vo.use": f'{{"access_token": "{JWT}"}}'},
            Credential(JWT),
        ),
        ("", {".condor_creds/a.use": JWT, ".condor_creds/b.use": JWT}, Credential()),
        ("", {".condor_creds/a.use": JWT, ".condor_creds/scitokens.use": "usual\r\n"}, Credential("usual")),
        (
            'ScitokensFile = "/run/user/bt"\nx509userproxy = "/tmp/p"',
            {"bt": "named", "p": "PEM"},
            Credential("named", "PEM"),
        ),
        ('Environment = "BEARER_TOKEN_FILE=./mine"', {"mine": "t\n", ".condor_creds/a.use": JWT}, Credential("t")),
        ('Environment = "BEARER_TOKEN_FILE=mine"', {"mine": "t\r\nInjected: header"}, None),
        ('Environment = "BEARER_TOKEN=t"', {}, Credential("t")),
    ],
)
def test_a_jobs_credential_is_found_where_its_own_clients_would_look(tmp_path, attributes, files, usual):
    (tmp_path / ".condor_creds").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    found = credentials.of_job(Ad(attributes.encode()), str(tmp_path))
    assert (found and found.usual) == usual and JWT not in repr(found)


@pytest.mark.parametrize("size", [0, 1, 999, 1000, 1001, 200_000])
def test_the_adler32_of_a_file_follows_from_those_of_its_pieces(size, monkeypatch):
    monkeypatch.setattr(copy, "PIECE", 1000)
    data = random.Random(size).randbytes(size)
    digests = [f"{zlib.adler32(data[at : at + 1000]):08x}" for at in range(0, max(size, 1), 1000)]
    assert copy.whole_adler32(digests, size) == f"{zlib.adler32(data):08x}"


@pytest.mark.parametrize(
    ("streams", "rates"),
    [("in " * 9 + "out", {"in": 700, "out": 300}), ("in in", {"in": 1000}), ("out", {"out": 1000})],
)
def test_each_direction_has_its_share_and_may_use_an_idle_one(streams, rates):
    now, moved, ways = 0.0, dict.fromkeys(rates, 0), streams.split()
    bandwidth, due = Bandwidth(1000, {"out": 30, "in": 70}, lambda: now), [0.0] * len(ways)
    while (now := min(due)) < 1000:
        number = due.index(now)
        moved[ways[number]] += 50
        due[number] = now + 0.001 + bandwidth.delay(ways[number], 50)
    assert {way: size / 1000 for way, size in moved.items()} == pytest.approx(rates, rel=0.01)


def test_a_read_backlog_keeps_away_only_the_jobs_that_read():
    queue = TransferQueue(site(STORAGE=STORAGE, MAX_BACKLOG=2).staging, {})
    jobs = ['XrootdInputs = ""', 'TransferInput = "a, ROOT://se//data/f"', 'TransferInput = "a"', "A = 1"]
    for count, matching in ((1, [True] * 4), (2, [False, False, True, True])):
        queue.want(str(count), {"0": TransferRequest("root://se//data/f", "", [])})
        slot = classad2.ClassAd({READ_PROBLEM: queue.read_problem, "Requirements": classad2.ExprTree(MAY_READ)})
        assert [classad2.parseOne(job).matches(slot) for job in jobs] == matching and not queue.problem


def test_a_backlog_lasts_through_the_further_tries_of_a_transfer_until_it_moves():
    clock = Clock()
    queue = TransferQueue(site(STORAGE=STORAGE, MAX_READ_BACKLOG=1).staging, {}, clock)
    queue.want("job", {"0": TransferRequest("root://se//data/f", "", [])})
    transfer = queue.take()
    assert not queue.read_problem
    queue.postpone(transfer, "the server is down")
    clock.now += 60
    assert queue.take() is transfer and queue.read_problem
    queue.reached(transfer, 1)
    assert not queue.read_problem
