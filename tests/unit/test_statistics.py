import json

import pytest

from condor_hooks.status import statistics
from condor_hooks.status.statistics import SiteStatistics

DIRECTION = {
    "pending": 8,
    "active": 1,
    "done": 61,
    "failed": 1,
    "shared": 3,
    "bytes_per_second": 21000000,
    "waiting_seconds": 248.0,
    "active_seconds": 124.5,
    "longest_wait": 37.0,
    "trouble": "ssh failed",
}
# A site in format 1, without the fields that are optional.
SITE = {
    "ticks": 12,
    "tick_seconds": 0.5,
    "operations": 40,
    "link_problem": "",
    "slot_problem": "",
    "node_problems": {"it rests": 1},
    "usage": {"claimed_core_seconds": 90.0, "used_core_seconds": 45.5, "jobs": {"running": 2, "finishing": 0}},
    "disk": {"used_bytes": 95 << 30, "limit_bytes": 100 << 30, "used_files": 7, "limit_files": 50, "problem": ""},
    "transfers": {"problem": "", "free_bytes": None, "out": DIRECTION, "in": {**DIRECTION, "trouble": ""}},
    "services": {
        "nodes": 2,
        "services": {"db": {"nodes_up": 1, "problem": "why", "version": "v1", "age": 30}},
        "tunnels": {"primary": {"nodes_up": 1, "bytes": 2500000, "problem": "closed"}},
        "alarms": ["too much"],
        "planned_attributes": {"CondorHooksServices": '"db"'},
    },
}
BARE = {name: value for name, value in SITE.items() if name not in ("transfers", "services")} | {"disk": None}


def stored(site):
    return {"format": 1, "time": 5.0, "sites": {"MN": site}}


@pytest.mark.parametrize("site", [SITE, BARE])
def test_format_1_is_read_and_written_whole(tmp_path, site):
    path = tmp_path / "statistics.json"
    path.write_text(json.dumps(stored(site)))
    statistics.write(path, {"MN": statistics.read(path, "MN")}, 5.0)
    added = {name: value for name, value in statistics.SiteStatistics()._asdict().items() if value is not None}
    if "transfers" in site:
        site = {**site, "transfers": {**site["transfers"], "read_problem": "", "cached_bytes": 0}}
    assert json.loads(path.read_text()) == stored({**added, **site})


@pytest.mark.parametrize(
    "content",
    [
        None,
        b"",
        b"\xff\x00",
        b"[]",
        json.dumps(stored(SITE))[:-9].encode(),
        json.dumps({**stored(SITE), "format": 2}).encode(),
        json.dumps({**stored(SITE), "sites": {}}).encode(),
        *(json.dumps(stored(site)).encode() for site in (3, {**SITE, "usage": "x"}, {**SITE, "transfers": [1]})),
    ],
    ids=lambda content: str(len(content or "")),
)
def test_a_missing_or_damaged_file_says_nothing(tmp_path, content):
    path = tmp_path / "statistics.json"
    if content is not None:
        path.write_bytes(content)
    assert statistics.read(path, "MN") == SiteStatistics()


def test_a_figure_out_of_range_does_not_hide_the_others(tmp_path):
    path = tmp_path / "statistics.json"
    path.write_text(json.dumps(stored({**SITE, "tick_seconds": -0.5, "disk": {**SITE["disk"], "limit_bytes": 2**70}})))
    site = statistics.read(path, "MN")
    assert (site.tick_seconds, site.disk.limit_bytes, site.disk.used_files) == (0, 2**62, 7)
