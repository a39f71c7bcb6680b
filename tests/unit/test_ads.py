"""Reading ads: as HTCondor's own parser does, but without its leak in the bindings of HTCondor 23."""

import itertools
import resource
import subprocess
import sys
from pathlib import Path

import classad2
import pytest
import samples
from hypothesis import given, settings
from hypothesis import strategies as st

from condor_hooks.condor.ads import parse_ad, parse_ads
from condor_hooks.condor.pool import Pool
from condor_hooks.gpu import inventory
from condor_hooks.provision.queues import DemandQuery, ScheddQueues
from condor_hooks.provision.records import Allocation
from condor_hooks.reporting.record import Record

TEXT = st.text("a\\\"'= ;#/*[]\t\r\x85\xe9n0", max_size=8)
SLOT = 'Arch = "X86_64"\nTotalSlotCpus = 24\nTotalSlotGPUs = 1\nGPUs_GPU_1 = [ Capability = 8.0 ]\n'
SLOT += "".join(f'Attribute{number} = "{number}"\n' for number in range(200))
JOB = """JobCount = 1
DESIRED_Sites = "MN"
RequestCpus = 1
RequestMemory = ifThenElse(MemoryUsage =!= undefined, MemoryUsage, {})
RequireGPUs = Capability > 7
Requirements = TARGET.Arch == "X86_64" && countMatches(MY.RequireGPUs, TARGET.AvailableGPUs) >= 1
"""
NUMBERS = itertools.count()


def same_as_htcondor(text):
    ours, theirs = parse_ad(text), classad2.parseOne(text, classad2.ParserType.Old)
    assert {name: repr(ours.lookup(name)) for name in ours} == {name: repr(theirs.lookup(name)) for name in theirs}
    return ours


@settings(max_examples=300)
@given(TEXT, TEXT, TEXT)
def test_any_strings_that_htcondor_prints_are_read_as_htcondor_reads_them(first, second, third):
    second, third = second + ".", third + "."  # The long form cannot hold a final backslash within a line.
    printed = classad2.ClassAd({"A": first, "B": [second, 1.5], "C": {"D": third}}).printOld()
    assert len(same_as_htcondor(printed)) == 3


@pytest.mark.parametrize(
    "text",
    [
        "",
        "# x = 1\na=1\n \n  b  =  2  \r\n",
        "a = 1\nA = 2",
        "a = 1\nb = +\nc = 2",
        "a = 1\n*** Offset = 0\nb = 2",
        "a = 1 // comment\nb = 2;\nc = 3",
        "error = 1\nx.y = 2",
        "a = 'b\\'c' + 'd\\e'",
        'a = "x\nb = 1',
        SLOT,
        JOB.format(1),
    ],
)
def test_comments_odd_names_and_damage_are_read_as_htcondor_reads_them(text):
    same_as_htcondor(text)


def test_a_name_in_quotes_does_not_end_the_ad():
    assert sorted(parse_ad("a = 1\n'b c' = 2\nd = 3")) == ["a", "d"]


def test_one_line_cannot_set_another_attribute():
    assert [*parse_ad("a = 1\nb = 2; c = 3")] == ["a"]


class RecordedPool(Pool):
    """Stands in for condor_q and condor_status. Its 1,000 kinds of job are new at each call."""

    def _read(self, tool, *_):
        return SLOT if tool == "condor_status" else "\n".join(JOB.format(f"1.{next(NUMBERS)}") for _ in range(1000))


def polling():
    query = DemandQuery(RecordedPool(""), ["ap"], "true", 0, 1)
    queues = ScheddQueues("MN", samples.site().types, query, False, dict)
    running = {"0" * 8: Allocation("DEFAULT", "MN", False, 1, 48, 86400, 7200, 0.0)}
    for now in itertools.count(1000, 1000):
        assert sum(queues.look(now, set(), running).jobs.values()) == 1000
        assert all(queues.slots()["DEFAULT"].cpus == 24 for _ in range(50))
        yield


def reporting():
    while True:
        for number in itertools.islice(NUMBERS, 2000):
            assert Record(b'Owner = "a"\nClusterId = %d' % number).evaluate(b"strcat(Owner, ClusterId)") == f"a{number}"
        yield


def counting_gpus():
    while True:
        assert inventory.rows(parse_ads("\n".join([SLOT] * 50)))
        yield


def growth_kb(work):
    pages = [int(Path("/proc/self/statm").read_text().split()[1]) for _ in itertools.islice(work(), 10)]
    return (min(pages[-2:]) - min(pages[2:4])) * resource.getpagesize() // 1024


@pytest.mark.parametrize("work", [polling, reporting, counting_gpus])
def test_memory_stays_flat(work):
    """In a new process, which has no freed memory for a leak to hide in."""
    script = f"import test_ads; print(test_ads.growth_kb(test_ads.{work.__name__}))"
    assert int(subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parent)) < 2000
