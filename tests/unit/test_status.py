"""`condor-hooks status`, the ads and the metrics, from the daemon's files.

The folder status-0.1.0 has such files in the formats of version 0.1.0, and all that this version made of them.
"""

import dataclasses
import http.server
import json
import os
import shutil
import threading
from pathlib import Path

import pytest
from samples import KNOBS, SITE

from condor_hooks import cli
from condor_hooks.admin import load_sites
from condor_hooks.admin.site_status import read_status
from condor_hooks.condor import config
from condor_hooks.monitoring import ads, metrics
from condor_hooks.monitoring.webhook import Webhook
from condor_hooks.status import statistics
from condor_hooks.status.statistics import SiteStatistics

SAMPLES = Path(__file__).with_name("status-0.1.0")
EXPECTED = json.loads((SAMPLES / "output.json").read_text())
NOW = json.loads((SAMPLES / "statistics.json").read_text())["time"]


@pytest.fixture
def bridge(tmp_path, monkeypatch):
    """A bridge whose daemon has just written its files."""
    knobs = {**KNOBS, "CONDOR_HOOKS_STATE_DIR": str(tmp_path), SITE + "BUDGET": "100"}
    monkeypatch.setattr(config, "read", lambda: knobs)
    monkeypatch.setattr("time.time", lambda: NOW)
    bridge, _ = load_sites(None)
    shutil.copytree(SAMPLES, bridge.daemon_dir)
    bridge.slot_list.touch()
    for path in (bridge.slot_list, bridge.statistics):
        os.utime(path, (NOW, NOW))
    return bridge


@pytest.fixture
def show(bridge, capsys):
    def run(*options):
        assert cli.main(["status", *options]) == 0
        return capsys.readouterr().out

    return run


def status_of(bridge):
    return read_status(bridge, bridge.hpc_sites["MN"])


def rewrite_statistics(bridge, age=0, **figures):
    statistics.write(bridge.statistics, {"MN": SiteStatistics(**figures)}, NOW - age)
    os.utime(bridge.statistics, (NOW - age, NOW - age))


def test_the_json_keeps_every_key(show):
    def without_new_keys(found, old):
        if isinstance(old, list):
            return [without_new_keys(*pair) for pair in zip(found, old)] + found[len(old) :]
        return {key: without_new_keys(found[key], old[key]) for key in old} if isinstance(old, dict) and old else found

    (site,) = json.loads(show("--json"))
    assert without_new_keys(site, EXPECTED["json"]) == EXPECTED["json"]


def test_the_text_keeps_every_line(show):
    assert show().splitlines() == EXPECTED["text"]


def test_the_ads_keep_every_attribute(bridge):
    found = {ad["Name"]: ad for ad in ads.site_ads(status_of(bridge))}
    assert [{name: found[ad["Name"]][name] for name in ad} for ad in EXPECTED["ads"]] == EXPECTED["ads"]


def test_the_metrics_keep_every_name_and_label(bridge):
    found = {
        f"{family.type} {name} {' '.join(f'{key}={labels[key]}' for key in sorted(labels))} {value}"
        for family in metrics.families([status_of(bridge)], NOW)
        for name, labels, value, *_ in family.samples
    }
    assert found >= {*EXPECTED["metrics"]}


@pytest.fixture
def receiver():
    """The URL of a webhook on loopback, and the list of the messages that it gets."""
    messages = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            messages.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}/", messages
        server.shutdown()


def test_the_alarm_file_keeps_its_format(tmp_path, receiver):
    record, (url, posted) = tmp_path / "alarms.json", receiver
    record.write_text('{"format": 1, "raised": [["MN", "batch", "x"], ["MN", "link", "cut"]]}')
    Webhook(record).update(url, "b", {("MN", "batch"): "x", ("MN", "store"): "full"})
    assert [(message["alarm"], message["state"]) for message in posted] == [("store", "raised"), ("link", "cleared")]
    assert json.loads(record.read_text()) == {"format": 1, "raised": [["MN", "batch", "x"], ["MN", "store", "full"]]}


def test_a_state_dir_too_long_for_a_socket_has_a_status(bridge):
    assert status_of(dataclasses.replace(bridge, state_dir="/long" * 30)).links[0].state == "down"


@pytest.mark.parametrize("content", [None, "", '{"format": 1, "sites": {"MN": {"usage": 3, "disk": []}}}'])
def test_allocations_are_shown_even_without_statistics(bridge, show, content):
    bridge.statistics.unlink()
    if content is not None:
        bridge.statistics.write_text(content)
    assert "aa476ecf" in show()
    assert json.loads(show("--json"))[0]["usage"] is None


def test_agents_and_a_problem_with_the_store_are_shown(bridge, show):
    rewrite_statistics(bridge, agents={"0.2.0": 1, "0.1.0": 3}, store_problem="the disk is full")
    assert {"  Agents: 3 of version 0.1.0, 1 of version 0.2.0", "  ALARM: the disk is full"} <= {*show().splitlines()}


@pytest.mark.parametrize(("age", "raised"), [(7, False), (60, True)])
def test_a_daemon_that_cannot_write_its_statistics_raises_an_alarm(bridge, age, raised):
    rewrite_statistics(bridge, age)
    assert ("is its disk full?" in status_of(bridge).alarms.get("store", "")) == raised
