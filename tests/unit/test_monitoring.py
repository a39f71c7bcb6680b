import logging
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import classad2
import pytest
from samples import bridge

import condor_hooks
from condor_hooks.cli import main, observe
from condor_hooks.common.errors import Error
from condor_hooks.condor.daemon_log import log_of, start_log
from condor_hooks.monitoring import ads, advertiser, metrics, webhook
from condor_hooks.monitoring.alarms import AlarmTracker
from condor_hooks.monitoring.exporter import Exporter
from condor_hooks.status.diagnosis import diagnose
from condor_hooks.status.records import AllocationStatus, LinkStatus, NodeTypeStatus, SiteStatus
from condor_hooks.status.statistics import DiskUsage, ServiceStatistics, SiteServicesStatistics, SiteStatistics
from condor_hooks.status.text import lines


def allocation(name="a", **changes):
    return AllocationStatus(name, "CPU", "7", "pending", 1, 0, 48, False, 0, 0, False, 600, None, "")._replace(
        **changes
    )


def running(ready=48, claimed=48):
    return allocation(state="running", started=True, nodes_alive=1, ready_cores=ready, claimed_cores=claimed)


def status(hindrance="", **changes):
    statistics = SiteStatistics(**{name: changes.pop(name) for name in SiteStatistics._fields if name in changes})
    node_types = [NodeTypeStatus("CPU", "demand", "the note", hindrance)]
    healthy = SiteStatus("MN", "b", True, "running", "", "", False, 1, 95, 0, "month", node_types, [], [], statistics)
    return diagnose(healthy._replace(**changes), 90)


def served(nodes, up, version=""):
    return {"services": SiteServicesStatistics(nodes, {"db": ServiceStatistics(up, "why", version, None)}, {}, [], {})}


def disk(files):
    return DiskUsage(1, 0, files, 100)


@pytest.mark.parametrize(
    ("changes", "reason", "alarms"),
    [
        ({}, "CPU: the note", []),
        ({"daemon_runs": False, "problem": "x"}, "the bridge daemon is not running", ["daemon"]),
        ({"login_problem": "log in", "link_problem": "x", "problem": "x", "hindrance": "x"}, "log in", ["login"]),
        ({"link_problem": "cut", "slot_problem": "cut", "allocations": [running(48, 0)]}, "cut", ["link"]),
        ({"slot_problem": "full", "hindrance": "full"}, "full", ["slots"]),
        ({"problem": "squeue fails"}, "squeue fails", ["batch"]),
        ({"problem": "squeue fails", "allocations": [running(48, 8)]}, "40 of 48 cores are free; squeue", ["batch"]),
        ({"allocations": [running(48, 47), allocation()]}, "1 of 48 cores are free; 1 allocation waits", []),
        (served(2, 0), "jobs that need db start nowhere: why", ["service:db"]),
        (served(2, 1), "jobs that need db start on 1 of 2 nodes only: why", ["service:db"]),
        (served(0, 0), "jobs that need db start nowhere: why", ["service:db"]),
        (served(2, 2), "CPU", ["service:db"]),
        (served(0, 0, "old"), "CPU", ["service:db"]),
        ({"hindrance": "they fail"}, "CPU: they fail", ["allocations:CPU"]),
        ({"order": "paused"}, "the site is paused", []),
        ({"order": "draining", "allocations": [running(48, 8)]}, "the site is draining", []),
        ({"allocations": [allocation()] * 2}, "2 allocations wait in the batch queue, for up to 10 min; CPU", []),
        ({"allocations": [allocation(started=True)]}, "1 allocation has started, with no node that reports", []),
        ({"allocations": [running()]}, "all 48 cores that take jobs are claimed; CPU: the note", []),
        ({"allocations": [running(0, 0)], "node_problems": {"it rests": 1}}, "1 node takes no jobs: it rests", []),
        ({"allocations": [running(0, 0)]}, "no node takes jobs", []),
        ({"budget": 100, "disk": disk(90)}, "CPU", ["budget", "disk:files"]),
        ({"store_problem": "disk full"}, "CPU", ["store"]),
        ({"store_problem": "disk full", "link_problem": "cut"}, "cut", ["store", "link"]),
        ({"budget": 110, "disk": disk(89)}, "CPU", []),
    ],
)
def test_each_cause_has_its_reason_and_one_alarm(changes, reason, alarms):
    found = status(**changes)
    assert found.reason.startswith(reason) and [*found.alarms] == alarms


def test_a_long_wait_is_an_alarm_with_the_batch_systems_words():
    held = allocation(wait_reason="Priority", expected_start=86400)
    said = "Priority, expected start 1970-01-02 00:00 UTC"
    for limit, alarms in ((0, []), (601, []), (600, ["wait:CPU"])):
        found = status(node_types=[NodeTypeStatus("CPU", "demand", "", "", limit)], allocations=[held, running()])
        assert [*found.alarms] == alarms and said in found.reason and lines(found, None)[-2].endswith(said)
    assert found.alarms["wait:CPU"] == f"CPU: 1 allocation waits in the batch queue, for up to 10 min ({said})"


def test_an_alarm_needs_the_delay_both_ways_and_stays_while_it_cannot_be_seen():
    alarms, key = AlarmTracker({}), ("MN", "batch")
    bad, good, blind = status(problem="x"), status(), status(link_problem="cut")
    for now, seen in ((0, bad), (50, good), (70, bad), (120, bad)):
        assert not alarms.update([seen], now, 60)
    assert alarms.update([status(problem="y")], 130, 60) == [(key, "y")]
    for now, seen in ((140, good), (150, bad), (200, blind), (300, blind), (310, good)):
        assert key not in dict(alarms.update([seen], now, 60))
    assert dict(alarms.update([good], 370, 60)) == {key: "", ("MN", "link"): ""}


def test_a_restart_of_the_daemon_clears_no_quota_alarm_but_the_removal_of_the_site_does():
    alarms = AlarmTracker({("MN", "disk:files"): "full"})
    assert not alarms.update([status()], 0, 0)
    assert alarms.update([], 1, 0) == [(("MN", "disk:files"), "")]


def test_a_quota_command_that_fails_raises_an_alarm():
    assert status(disk=DiskUsage(None, None, None, None, "it exited 127")).alarms == {"quota_command": "it exited 127"}


def test_a_jobs_words_stay_text():
    words = 'x"\nMyType = "Machine"\n\n\\ \x1b[2J <!channel> `@all`'
    found = status(problem=words, allocations=[allocation(state=words, reason=words)])
    parsed = [classad2.parseOne(ads.text(ad), classad2.ParserType.Old) for ad in ads.site_ads(found)]
    assert [ad["MyType"] for ad in parsed] == ["CondorHooksSite", "CondorHooksAllocation"]
    assert all(line.isprintable() for line in lines(found, None))
    assert "Machine" not in str(metrics.families([found], 0))
    text = webhook._message("b", "MN", "batch", "raised", words)["text"]
    assert "<" not in text and text.count("`") == 2


def test_ctrl_c_is_the_usual_end_of_a_watch(monkeypatch, capsys):
    def interrupt(_seconds):
        raise KeyboardInterrupt

    monkeypatch.setattr("condor_hooks.condor.config.read", lambda: {"CONDOR_HOOKS_STATE_DIR": "/nonexistent"})
    monkeypatch.setattr("time.sleep", interrupt)
    assert main(["status", "--watch", "--json"]) == 0 and capsys.readouterr() == ("[]\n", "")


@pytest.mark.parametrize("text", ["0", "soon", "99999999999999d"])
def test_an_interval_that_cannot_be_waited_is_refused(text, capsys):
    with pytest.raises(SystemExit):
        main(["status", "--watch", "--interval", text])
    assert "expected a time from 0.1 s to a day" in capsys.readouterr().err


def test_a_terminal_that_has_no_size_shows_the_status(monkeypatch):
    with monkeypatch.context() as patch:  # pytest asks too, when it reports this test
        patch.setattr("shutil.get_terminal_size", lambda: os.terminal_size((0, 0)))
        assert "MN: running" in observe._fit_to_terminal([status()], False)


def test_hundreds_of_allocations_fit_the_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("LINES", "24")
    sites = [status(site=name, allocations=[allocation(f"{n:08}") for n in range(300)]) for name in "AB"]
    rows = observe._fit_to_terminal(sites, False).split("\n")
    assert len(rows) <= 24 and max(map(len, rows)) <= 80
    assert sum(bool(re.search(r"--all lists: 29\d pending", row)) for row in rows) == 2


@pytest.mark.parametrize(
    ("knobs", "expected"),
    [
        ({}, {""}),
        ({"ADVERTISE": "joined"}, {""}),
        ({"COLLECTOR": "own"}, {""}),
        ({"COLLECTOR": "far"}, {"", "far"}),
        ({"COLLECTOR": "far", "ADVERTISE": "Own"}, {""}),
        ({"COLLECTOR": "far", "ADVERTISE": "joined"}, {"far"}),
        ({"ADVERTISE": "none"}, set()),
    ],
)
def test_the_pools_that_get_a_sites_ads(knobs, expected):
    loaded = bridge({"COLLECTOR_HOST": "own"}, **knobs)
    assert {pool.collector for pool in advertiser.pools(loaded, loaded.hpc_sites["MN"])} == expected


@pytest.mark.parametrize(("knobs", "told"), [({}, {""}), ({"ADVERTISE": "joined"}, {"far"})])
def test_another_pool_is_told_no_host_and_no_message_unless_it_is_chosen(knobs, told):
    loaded = bridge({"COLLECTOR_HOST": "own"}, COLLECTOR="far", **knobs)
    links = [LinkStatus("control", "secret@login1", "down", "secret error")]
    now = status(link_problem="secret", links=links, allocations=[allocation(reason="secret")], **served(2, 0))
    site = loaded.hpc_sites["MN"]
    sent = {pool.collector: advertiser.ads_for(pool, site, now) for pool in advertiser.pools(loaded, site)}
    assert {name for name in sent if re.search("secret|why", str(sent[name]))} == told
    assert [ad["State"] for ad in sent["far"] if "State" in ad] == ["pending", "down"]


def test_a_taken_port_names_its_knob_and_leaves_the_file(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(Error, match="METRICS_PORT"):
        Exporter(tmp_path / "record").export([status()], taken.getsockname()[1], str(tmp_path / "a.prom"))
    assert 'condor_hooks_daemon_up{site="MN"} 1.0' in (tmp_path / "a.prom").read_text()


@pytest.mark.parametrize("restart", [False, True])
def test_the_metrics_file_goes_when_its_knob_changes(tmp_path, restart):
    exporter = Exporter(tmp_path / "record")
    for name, left in (("a.prom", {"a.prom", "record"}), ("b.prom", {"b.prom", "record"}), ("", set())):
        exporter = Exporter(tmp_path / "record") if restart else exporter
        exporter.export([status()], 0, name and str(tmp_path / name))
        assert {path.name for path in tmp_path.iterdir()} == left


def test_a_dead_webhook_and_an_open_secret_lose_no_alarm_and_show_no_url(tmp_path):
    hook, secret = webhook.Webhook(tmp_path / "record"), tmp_path / "url"
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        secret.write_text(f"http://127.0.0.1:{deaf.getsockname()[1]}/hush")
        for mode, problem in ((0o644, "others may read"), (0o600, "cannot be reached")):
            secret.chmod(mode)
            with pytest.raises(Error, match=problem) as raised:
                hook.update(str(secret), "b", {("MN", "batch"): "x"})
            assert "hush" not in str(raised.value) and not hook.posted


@pytest.mark.parametrize("content", [b"", b"hooks.example/hush", b"https://hooks.example/hush now"])
def test_a_webhooks_file_must_hold_a_url(tmp_path, content):
    secret = tmp_path / "url"
    secret.touch(0o600)
    for encoding in ("utf-8-sig", "utf-16"):
        secret.write_text("https://hooks.example/hush\r\n", encoding)
        assert webhook.read_url(str(secret)) == "https://hooks.example/hush"
    secret.write_bytes(content)
    with pytest.raises(Error, match=r"url must hold one http or https URL, and nothing else$"):
        webhook.read_url(str(secret))


def test_no_library_is_imported_for_metrics_or_a_webhook_that_are_off():
    script = "import sys, condor_hooks.monitoring.daemon; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"prometheus_client", "requests"} & {*loaded}


def test_a_log_rotates_by_htcondors_knobs_and_stays_private(tmp_path, monkeypatch):
    assert log_of({"LOG": "/a", "MAX_DEFAULT_LOG": "2 Mb"}, "X", "Log") == ("/a/Log", 2 << 20, 1)
    assert log_of({"X_LOG": "/b", "MAX_X_LOG": "1 d"}, "X", "Log") == ("/b", 10 << 20, 1)
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logging.root, "level", logging.root.level)
    (tmp_path / "Log").touch(0o600)
    start_log({"LOG": str(tmp_path), "MAX_X_LOG": "1000", "MAX_NUM_X_LOG": "2"}, "X", "Log")
    for number in range(200):
        logging.warning("line %d", number)
    logging.root.handlers[0].close()
    assert {path.name for path in tmp_path.iterdir() if path.stat().st_size <= 1000} == {"Log", "Log.1", "Log.2"}
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o600}


def test_a_shipped_file_is_found_or_the_choices_are_named(capsys):
    assert main(["monitor", "path", "sites.cpf"]) == 0 and Path(capsys.readouterr().out.strip()).is_file()
    assert main(["monitor", "path", "../x"]) == 1 and "alerts.yml" in capsys.readouterr().err


def test_the_manual_has_every_metric():
    manual = (Path(condor_hooks.__file__).parent.parent / "docs/monitoring.md").read_text()
    assert not [name for name in metrics.HELP if f"`{name}`" not in manual]


def test_a_closed_pipe_ends_a_command_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as output:
        command = [sys.executable, "-m", "condor_hooks", "monitor", "path"]
        done = subprocess.run(command, stdout=output, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (141, b"")
