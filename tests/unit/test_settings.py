import dataclasses
from pathlib import Path

import pytest
from samples import SITE, bridge, site

import condor_hooks
from condor_hooks.common.errors import Error
from condor_hooks.condor import config, knobs
from condor_hooks.config import settings
from condor_hooks.data.settings import TransferSettings
from condor_hooks.install import declarations
from condor_hooks.provision.settings import Limits, NodeType
from condor_hooks.services.settings import ServiceSettings
from condor_hooks.transfer import settings as transfer

DROP_IN = Path(condor_hooks.__file__).parent / "share/etc/condor/config.d/50-condor-hooks-bridge.conf"


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("LIFETIME", "48h", 172800),
        ("LIFETIME", "172800", 172800),
        ("LIFETIME", '"2 Days"', 172800),
        ("LIFETIME", "48 hrs", 172800),
        ("LIFETIME", "47h 60min", 172800),
        ("LIFETIME", "48:00:00", 172800),
        ("LIFETIME", "2-00:00:00", 172800),
        ("DIRECTORY", '" /gpfs/my #1 project/ "', "/gpfs/my #1 project"),
        ("LOGIN_HOSTS", "None", ("none",)),
        ("SUBMIT_OPTIONS", "-A\N{NO-BREAK SPACE}x --comment='a #1'", ("-A", "x", "--comment=a #1")),
        ("SETUP", '"module load python"', "module load python"),
        ("SETUP", '"/my apps/setup"', '"/my apps/setup"'),
        ("PROLOGUE", "'module load gcc'", "module load gcc"),
        ("PROLOGUE", "module load gcc  # for ROOT", "module load gcc  # for ROOT"),
        ("MEMORY", "96GB", 96 << 30),
        ("MEMORY", "98304", 96 << 30),
        ("CCB", "False", False),
        ("LOGIN_HOSTS", "a, u@b:22  c", ("a", "u@b:22", "c")),
        ("LOGIN_HOSTS", '"a", "b"', ("a", "b")),
        ("SUBMIT_OPTIONS", "-A x --comment='a b'", ("-A", "x", "--comment=a b")),
        ("SLOT_ATTRS", 'A = "x = y"\nB=1 + 1', (("A", '"x = y"'), ("B", "1 + 1"))),
        ("NODES", "", 1),
        ("POLICY", "Vacuum", "vacuum"),
        ("NODE_ARCH", "x86_64", "X86_64"),
        ("SUBMIT_OPTIONS", "-M me@example.org", ("-M", "me@example.org")),
    ],
)
def test_values_are_read_as_people_type_them(name, text, value):
    found = site(**{name: text})
    assert {**vars(found), **vars(found.types["DEFAULT"])}[name.lower()] == value


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("ALLOCATIONS", "many", "a whole number from 0 to 10000"),
        ("NODES", "0", "a whole number from 1"),
        ("LIFETIME", "48:00", "a time"),
        ("LIFETIME", "4h30", "a time"),
        ("MEMORY", "96,5GB", "a size"),
        ("DIRECTORY", "/gpfs/x # ours", "an absolute path; HTCondor takes a comment for part of the value"),
        (
            "SUBMIT_OPTIONS",
            "\N{EN DASH}account=x",
            "words, quoted as in a shell, with any clusters left to CLUSTERS; it",
        ),
        ("START", '"RequestCpus > 1"', "a ClassAd expression"),
        ("MEMORY", "-1", "a size"),
        ("CCB", "maybe", "true or false"),
        ("DIRECTORY", "scratch/x", "an absolute path"),
        ("LOGIN_HOSTS", "-oProxyCommand=x", r"a list of [user@]host[:port]"),
        ("START", "Owner ==", "a ClassAd expression"),
        ("START", "true) || (true", "a ClassAd expression"),
        ("START", "true; x = 1", "a ClassAd expression"),
        ("SLOT_ATTRS", "GLIDEIN_CMSSite", "lines such as"),
        ("SUBMIT_OPTIONS", "--comment='open", "words"),
        ("SUBMIT_OPTIONS", "--clusters=a", "words, quoted as in a shell, with any clusters left to CLUSTERS"),
        ("SUBMIT_OPTIONS", "-M alpha", "words, quoted as in a shell, with any clusters left to CLUSTERS"),
        ("NODE_ARCH", "arm64", "X86_64, aarch64 or ppc64le"),
        ("NODE_MEMORY", "0", "a size above 0"),
        ("BATCH_SYSTEM", "lsf", "slurm, pbs, cobalt, local or kubernetes"),
        ("BUDGET_PERIOD", "30d", "day, week, month, quarter or year"),
        ("HEARTBEAT_TIMEOUT", "30", "at least three heartbeat intervals, 60 s"),
        ("DRAIN_PERIOD", "24h", "less than 86340 s for this LIFETIME"),
        ("MAX_CORES", "40", "room for one allocation of DEFAULT, 48 cores"),
        ("LOGIN_HOSTS", "none, login1", "either hosts or none"),
    ],
)
def test_a_wrong_value_is_refused_with_its_name_its_value_and_what_is_expected(name, text, expected):
    with pytest.raises(Error) as refusal:
        bridge(**{name: text})
    assert str(refusal.value).startswith(f"{SITE}{name} = {text!r}: expected {expected}")


def _reading(kind, text):
    problems, one = [], dataclasses.make_dataclass("One", [("knob", object, knobs.knob(kind, "", ""))])
    return knobs.load(one, "", {"KNOB": text}, problems), problems


def test_every_knob_reads_its_default_in_quotes_and_refuses_a_comment_behind_it():
    declared = [one for group in declarations.groups() for one in knobs.declared(group.settings)]
    plain = [one for one in declared if one.default and not one.kind.verbatim]
    assert len(plain) > 50
    for name, kind, default, _ in plain:
        expected = {"knob": kind.parse(default)}, []
        for text in (f'"{default}"', f"'{default}'", f" {default}\r"):
            assert _reading(kind, text) == expected, name
        assert _reading(kind, f"{default} # as advised")[1][0].startswith("KNOB = "), name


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


@pytest.mark.parametrize(
    ("knobs", "complaint"),
    [
        ({"CONNECTED": "true"}, "SIGNING_KEY is not set: expected a key that is kept for connected allocations alone"),
        ({"CONNECTED": "true", "SIGNING_KEY": "/etc/condor/passwords.d/POOL"}, "POOL': expected a key that is kept"),
        ({"CONNECTED": "true", "SIGNING_KEY": "/k", "COLLECTOR": "cm"}, "TRUST_DOMAIN is not set"),
        ({"BATCH_SYSTEM": "local", "LOGIN_HOSTS": "none"}, "expected one host for the batch system local"),
        ({"BATCH_SYSTEM": "pbs", "CLUSTERS": "a"}, "CLUSTERS = 'a': expected Slurm"),
        ({"TOTP_SECRET": "/s", "ATTENDED_LOGIN": "true"}, "expected only one of"),
        ({"ALLOCATIONS": "11"}, "MAX_ALLOCATIONS is not set: expected at least"),
        ({"TYPE_GPU_NODES": "2"}, "TYPE_GPU_NODES = '2': expected the node type GPU in"),
        ({"NODE_TYPES": "GPU", "TYPE_GPU_NODE_GPU": "2"}, "did you mean CONDOR_HOOKS_SITE_MN_TYPE_GPU_NODE_GPUS"),
        ({"NODE_TYPES": "GPU", "TYPE_GPU_LIFETIME": "1h"}, "MN_DRAIN_PERIOD is not set: expected less than 3540 s"),
    ],
)
def test_knobs_that_do_not_go_together_are_refused(knobs, complaint):
    with pytest.raises(Error, match=complaint):
        bridge(**knobs)


def test_a_node_type_has_the_sites_values_unless_it_has_its_own():
    found = site(NODE_TYPES="cpu, Gpu", PARTITION="main", TYPE_GPU_PARTITION="", TYPE_GPU_MAX_ALLOCATIONS=2)
    shown = [(one.id, one.partition, one.node_cpus, one.max_allocations, one.site_name) for one in found.types.values()]
    assert shown == [("CPU", "main", 48, 10, "MN"), ("GPU", "", 48, 2, "MN")]
    assert found.limits.max_allocations == 10


def test_the_drop_in_documents_every_knob_as_it_is_declared():
    text = DROP_IN.read_text()
    of_a_site = dict.fromkeys(
        (settings.Site, Limits, NodeType, TransferSettings, ServiceSettings), settings.site_prefix("<SITE>")
    )
    for declared, prefix in {settings.Bridge: settings.PREFIX, **of_a_site}.items():
        reference = knobs.reference(declared, prefix)
        assert reference in text, f"the drop-in should say:\n{reference}"


def test_so_does_the_plugins():
    reference = knobs.reference(transfer.Settings, transfer.PREFIX)
    assert reference in DROP_IN.with_name("50-condor-hooks-scp.conf").read_text(), f"it should say:\n{reference}"


def test_a_dump_of_the_configuration_is_read_with_its_blocks():
    dump = "# comment\nA_b = x = y\nBLOCK @=end\n   one\n   TWO = 2\n@end\nEMPTY = \nSTARTD.C = 1\n"
    assert config.parse(dump) == {"A_B": "x = y", "BLOCK": "one\nTWO = 2", "EMPTY": "", "STARTD.C": "1"}


@pytest.mark.parametrize(("knobs", "most"), [({}, 1), ({"CPUS": "4"}, 10), ({"MAX_ALLOCATIONS": "3"}, 3)])
def test_a_login_host_is_offered_to_jobs_only_once_unless_the_knobs_divide_it(knobs, most):
    assert bridge(BATCH_SYSTEM="local", **knobs).hpc_sites["MN"].limits.max_allocations == most


@pytest.mark.parametrize(("knobs", "most"), [({}, 1), ({"TYPE_B_ALLOCATIONS": "2"}, 2), ({"TYPE_B_CPUS": "4"}, 10)])
def test_a_node_types_own_cap_holds_on_a_login_host_and_does_not_lift_that_of_another(knobs, most):
    found = bridge(BATCH_SYSTEM="local", NODE_TYPES="A, B", TYPE_A_MAX_ALLOCATIONS="3", **knobs).hpc_sites["MN"]
    assert [min(kind.max_allocations, found.limits.max_allocations) for kind in found.types.values()] == [3, most]
