"""Which of a site's cached files stay, and who makes one."""

import pytest
from samples import NODE, Clock, allocate, site_state

from condor_hooks.bridge.cache_index import COMMON_INPUT, IMAGE
from condor_hooks.condor.jobad import Ad
from condor_hooks.hook import cached
from condor_hooks.hook.calls import Request
from condor_hooks.protocol.layout import NodeId
from condor_hooks.protocol.messages import Report

CN1, UID, GB = NodeId("0123abcd", "cn1"), 1900000000, 1 << 30


class Site:
    """Its jobs are numbered from 0, and its cache has 100 GB."""

    def __init__(self, folder):
        self.folder, self.clock = folder, Clock()
        self.state = site_state(folder, self.clock)
        allocate(self.state, CN1.allocation)
        self.state.nodes.apply_report(CN1, Report(NODE, 0, {}))

    def take(self, job, key, kind=IMAGE):
        self.clock.now += 1
        self.state.attempts.begin(str(CN1), UID + job, Request("begin", str(job) * 24))
        return self.state.cache.take(UID + job, str(job) * 24, key, kind)

    def make(self, job, key, size, kind=IMAGE):
        place = self.take(job, key, kind)
        assert place.size is None and self.state.cache.reserve(place.name, size)
        self.state.cache.complete(place.name)
        return place._replace(size=size)

    def end(self, *jobs):
        for job in jobs:
            self.state.attempts.end(UID + job, str(job) * 24)

    def removed(self):
        return [path for path in self.state.outbox.take()[1] if path.startswith("cache/")]


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


def test_one_job_makes_a_file_and_another_begins_anew_if_that_one_is_gone(site):
    first = site.take(0, "a")
    assert first.size is None and site.take(0, "a") == first and site.take(1, "a") is None
    site.end(0)
    second = site.make(1, "a", 5)
    assert second.name != first.name and site.take(2, "a") == second
    site.state.cache.expire([first.name, second.name])
    assert site.removed() == [first.path]


def test_room_is_made_from_the_least_recently_used_of_what_no_job_uses(site):
    used, old, recent = (site.make(job, key, 30 * GB) for job, key in enumerate("abc"))
    assert not site.state.cache.reserve(site.take(3, "d").name, 11 * GB)
    site.end(1, 2)
    site.state = site_state(site.folder, site.clock, 2)
    assert not site.state.cache.reserve(site.take(3, "d").name, 71 * GB) and site.removed() == []
    site.make(3, "d", 11 * GB)
    assert site.removed() == [old.path] and (site.take(1, "a"), site.take(2, "c")) == (used, recent)


def test_common_input_goes_sooner_than_an_image_and_a_file_without_a_record_at_once(site):
    image, unused, used = site.make(0, "a", 1), site.make(1, "b", 1, COMMON_INPUT), site.make(2, "c", 1, COMMON_INPUT)
    site.end(0, 1)
    site.clock.now += 3700
    site.state.cache.expire([image.name, "stray"])
    assert site.removed() == ["cache/stray", unused.path]
    site.end(2)
    site.state.cache.expire([])
    assert site.removed() == []
    site.clock.now += 31 * 86400
    site.state.cache.expire([])
    assert site.removed() == [image.path, used.path]


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ('CommonInputFiles = "/a/big, top/tree"', "big tree"),
        ('CommonInputFiles = "top/tree"\nPreserveRelativePaths = true', "top tree"),
        ('CommonInputCatalogs = "x, y"\n_x_catalog_x = "big"\n_x_catalog_y = "absent"', "big"),
        ('CommonInputFiles = "data/"\nTransferInput = "own, data/, top/x"\nCmd = "/home/job.sh"', "big tree"),
        ('CommonInputFiles = "data/, big"\nTransferInput = "run7/"', "big"),
    ],
)
def test_the_common_files_are_found_under_their_names_in_the_sandbox(attributes, expected):
    ad = Ad(attributes.encode())
    present = ["big", "tree", "top", "own", "job.sh"]
    assert cached.common_names(ad, cached.common_entries(ad), present) == {*expected.split()}
