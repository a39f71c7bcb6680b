from pathlib import Path

import pytest
from samples import SITE, bridge

import condor_hooks
from condor_hooks import Error
from condor_hooks.bridge import settings
from condor_hooks.condor import config, knobs

DROP_IN = Path(condor_hooks.__file__).parent / "share/etc/condor/config.d/50-condor-hooks-bridge.conf"


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("LIFETIME", "48h", 172800),
        ("LIFETIME", "172800", 172800),
        ("LIFETIME", '"2 Days"', 172800),
        ("MEMORY", "96GB", 96 << 30),
        ("MEMORY", "98304", 96 << 30),
        ("CCB", "False", False),
        ("LOGIN_HOSTS", "a, u@b:22  c", ("a", "u@b:22", "c")),
        ("LOGIN_HOSTS", '"a", "b"', ("a", "b")),
        ("SUBMIT_OPTIONS", "-A x --comment='a b'", ("-A", "x", "--comment=a b")),
        ("SLOT_ATTRS", 'A = "x = y"\nB=1 + 1', (("A", '"x = y"'), ("B", "1 + 1"))),
        ("ALLOCATIONS", "", 1),
    ],
)
def test_values_are_read_as_people_type_them(name, text, value):
    assert getattr(bridge(**{name: text}).hpc_sites["MN"], name.lower()) == value


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("ALLOCATIONS", "many", "a whole number from 0 to 10000"),
        ("NODES", "0", "a whole number from 1"),
        ("LIFETIME", "48:00:00", "a time"),
        ("MEMORY", "-1", "a size"),
        ("CCB", "maybe", "true or false"),
        ("DIRECTORY", "scratch/x", "an absolute path"),
        ("LOGIN_HOSTS", "-oProxyCommand=x", r"a list of [user@]host[:port]"),
        ("START", "Owner ==", "a ClassAd expression"),
        ("START", "true) || (true", "a ClassAd expression"),
        ("START", "true; x = 1", "a ClassAd expression"),
        ("SLOT_ATTRS", "GLIDEIN_CMSSite", "lines such as"),
        ("SUBMIT_OPTIONS", "--comment='open", "words"),
        ("SUBMIT_OPTIONS", "--clusters=a", "words, quoted as in a shell, without --clusters"),
    ],
)
def test_a_wrong_value_is_refused_with_its_name_its_value_and_what_is_expected(name, text, expected):
    with pytest.raises(Error) as refusal:
        bridge(**{name: text})
    assert str(refusal.value).startswith(f"{SITE}{name} = {text!r}: expected {expected}")


def test_all_mistakes_are_reported_at_once():
    with pytest.raises(Error) as refusal:
        bridge({"CONDOR_HOOKS_SITE_THETA_NODES": "8"}, DIRECTORY="", LOGIN_HOST="x", MAX_NODES="2")
    lines = str(refusal.value).splitlines()
    assert lines[:3] == [
        f"{SITE}DIRECTORY is not set: expected an absolute path",
        "CONDOR_HOOKS_SITE_THETA_NODES = '8': expected the site THETA in CONDOR_HOOKS_SITES",
        f"{SITE}LOGIN_HOST = 'x': no such knob; did you mean {SITE}LOGIN_HOSTS?",
    ]
    assert lines[3].startswith(f"{SITE}MAX_NODES = '2': no such knob")


def test_a_timeout_shorter_than_a_few_heartbeats_is_refused():
    with pytest.raises(Error, match="HEARTBEAT_TIMEOUT = 30: expected at least three heartbeat intervals, 60 s"):
        bridge(HEARTBEAT_TIMEOUT="30")


def test_the_drop_in_documents_every_knob_as_it_is_declared():
    text = DROP_IN.read_text()
    for declared, prefix in ((settings.Bridge, settings.PREFIX), (settings.Site, settings.site_prefix("<SITE>"))):
        reference = knobs.reference(declared, prefix)
        assert reference in text, f"the drop-in should say:\n{reference}"


def test_a_dump_of_the_configuration_is_read_with_its_blocks():
    dump = "# comment\nA_b = x = y\nBLOCK @=end\n   one\n   TWO = 2\n@end\nEMPTY = \nSTARTD.C = 1\n"
    assert config.parse(dump) == {"A_B": "x = y", "BLOCK": "one\nTWO = 2", "EMPTY": "", "STARTD.C": "1"}
