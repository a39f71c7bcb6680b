"""The range of lifetimes that an allocation asks of Slurm."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import site
from scripted_site import JOB, Site

from condor_hooks.common.errors import Error
from condor_hooks.provision.demand import Demand, lifetime_for, longest_job


@pytest.mark.parametrize(
    ("knob", "hours", "options"),
    [("0", 1, []), ("4h", 0, ["--time-min=240"]), ("4h", 10, ["--time-min=612"]), ("24h", 0, []), ("2d", 0, [])],
)
def test_the_least_time_covers_the_job_that_brings_the_allocation(tmp_path, monkeypatch, knob, hours, options):
    monkeypatch.setattr("condor_hooks.backends.batch.BatchBackend._upload_files", lambda *_: None)
    centre, words = Site(tmp_path, BACKFILL_LIFETIME=knob), []
    centre.look = lambda *_: Demand({JOB._replace(run_time=3600 * hours): 1})
    centre.run = lambda argv: words.extend(argv) or Site.run(centre, argv)
    centre.restart()
    assert not centre.cycle()
    assert [word for word in words if word.startswith("--time")] == [*options, "--time=1440"]


def test_a_long_job_does_not_wait_for_an_allocation_that_may_be_too_short(tmp_path, monkeypatch):
    monkeypatch.setattr("condor_hooks.backends.batch.BatchBackend._upload_files", lambda *_: None)
    centre, short = Site(tmp_path, BACKFILL_LIFETIME="4h"), JOB._replace(size=JOB.size._replace(cpus=40))
    long = JOB._replace(size=JOB.size._replace(cpus=1), run_time=36000)
    for jobs in ({short: 1}, {short: 2, long: 1}):
        centre.look = lambda *_, jobs=jobs: Demand(jobs)
        centre.cycle(3)
    assert [allocation.least_lifetime for allocation in centre.allocations.values()] == [14400, 36661]


@given(st.integers(1, 10**6))
def test_a_job_fits_the_lifetime_that_is_asked_for_it(seconds):
    assert longest_job(lifetime_for(seconds)) >= seconds


@pytest.mark.parametrize(("knobs", "expected"), [({}, "at least 14400 s"), ({"BATCH_SYSTEM": "pbs"}, "0, since only")])
def test_a_range_that_cannot_work_is_refused(knobs, expected):
    with pytest.raises(Error, match=f"BACKFILL_LIFETIME = '3h': expected {expected}"):
        site(BACKFILL_LIFETIME="3h", **knobs)
