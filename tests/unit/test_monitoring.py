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
from condor_hooks.bridge.housekeeping import Housekeeping
from condor_hooks.cli import main, observe, screen
from condor_hooks.common.errors import Error
from condor_hooks.condor.daemon import log_of, start_log
from condor_hooks.data import quota
from condor_hooks.monitoring import ads, advertiser, metrics, webhook
from condor_hooks.monitoring.alarms import Board
from condor_hooks.monitoring.diagnosis import diagnose
from condor_hooks.monitoring.exporter import Exporter
from condor_hooks.ssh.link import LocalShell

GPFS = (
    "mmlsquota:user:HEADER:version:reserved:reserved:filesystemName:quotaType:id:name:blockUsage:blockQuota:blockLimit:"
    "blockInDoubt:blockGrace:filesUsage:filesQuota:filesLimit:filesInDoubt:filesGrace:remarks:fid:filesetname:\n"
    "mmlsquota:user:0:1:::gpfs:USR:2000:me:9000:0:0:0:none:90:0:100:1:none::0:root:\n"
    "mmlsquota:user:0:1:::gpfs:GRP:300:cms:700:1000:1100:50:none:5:100:200:0:none::3:projects:\n"
)
LUSTRE = """Disk quotas for grp cms (gid 300):
     Filesystem  kbytes   quota   limit   grace   files   quota   limit   grace
/lustre/a/very/long/name
                  1200*   1000    2000 6d23h59m      7       0      50       -
"""


def allocation(name="a", **changes):
    pending = {"name": name, "node_type": "CPU", "batch_id": "7", "state": "pending", "nodes": 1, "nodes_alive": 0}
    figures = {"cores": 48, "started": False, "ready_cores": 0, "claimed_cores": 0, "seconds_waited": 600}
    return {**pending, **figures, "busy": False, "seconds_left": None, "reason": "", **changes}


def running(ready=48, claimed=48):
    return allocation(state="running", started=True, nodes_alive=1, ready_cores=ready, claimed_cores=claimed)


def status(hindrance="", **changes):
    found = {
        "site": "MN",
        "bridge": "b",
        "daemon_runs": True,
        "order": "running",
        "shared_link": False,
        **dict.fromkeys(("problem", "login_problem", "link_problem", "slot_problem"), ""),
        **dict.fromkeys(("usage", "disk", "transfers", "services")),
        "seconds_ago": 1,
        "core_hours": 95,
        "budget": 0,
        "budget_period": "month",
        "node_problems": {},
        "allocations": [],
        "links": [],
        "node_types": [{"name": "CPU", "policy": "demand", "note": "the note", "hindrance": hindrance}],
    }
    return diagnose({**found, **changes}, 90)


def served(nodes, up, version=""):
    service = {"nodes_up": up, "problem": "why", "version": version, "age": None}
    return {"services": {"nodes": nodes, "services": {"db": service}, "tunnels": {}, "alarms": []}}


def disk(files):
    return {**quota.Quota(1, 0, files, 100)._asdict(), "problem": ""}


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
        ({"budget": 110, "disk": disk(89)}, "CPU", []),
    ],
)
def test_each_cause_has_its_reason_and_one_alarm(changes, reason, alarms):
    found = status(**changes)
    assert found["reason"].startswith(reason) and [*found["alarms"]] == alarms


def test_an_alarm_needs_the_delay_both_ways_and_stays_while_it_cannot_be_seen():
    board, key = Board({}), ("MN", "batch")
    bad, good, blind = status(problem="x"), status(), status(link_problem="cut")
    for now, seen in ((0, bad), (50, good), (70, bad), (120, bad)):
        assert not board.update([seen], now, 60)
    assert board.update([status(problem="y")], 130, 60) == [(key, "y")]
    for now, seen in ((140, good), (150, bad), (200, blind), (300, blind), (310, good)):
        assert key not in dict(board.update([seen], now, 60))
    assert dict(board.update([good], 370, 60)) == {key: "", ("MN", "link"): ""}


def test_a_restart_of_the_daemon_clears_no_quota_alarm_but_the_removal_of_the_site_does():
    board = Board({("MN", "disk:files"): "full"})
    assert not board.update([status()], 0, 0)
    assert board.update([], 1, 0) == [(("MN", "disk:files"), "")]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (GPFS, (750 << 10, 1000 << 10, 91, 100)),
        (LUSTRE, (1200 << 10, 1000 << 10, 7, 50)),
        ("Welcome, user 2000\n/dev/sda1 10 0 20 0 3 4 5 0\n", (10 << 10, 20 << 10, 3, 4)),
        (
            "Filesystem 1024-blocks Used Available Capacity Mounted on\ngpfs 100 30 60 34% /gpfs\n",
            (30 << 10, 90 << 10, 0, 0),
        ),
        ("12\t/gpfs/a b\n", (12 << 10, 0, 0, 0)),
        ("5 10\n", (5 << 10, 10 << 10, 0, 0)),
        ("5 10 1 2\n", (5 << 10, 10 << 10, 1, 2)),
        ("/lustre 1.2G 5G 6G - 7 0 0 -\n", None),
        ("/lustre [12] 50 60 - [7] 0 0 -\n", None),
        (GPFS.partition("\n")[2], None),
        ("", None),
    ],
)
def test_a_quota_is_read(text, expected):
    assert quota.parse(text) == expected


@pytest.mark.parametrize(("text", "limit"), [("5\t10\n", 10), ("5\tscratch/cms\n", 0), ("5\t.\n", 0)])
def test_a_script_may_print_tabs_and_du_may_name_a_folder_in_the_home(text, limit):
    assert quota.parse(text) == quota.Quota(5 << 10, limit << 10)


def test_a_stated_quota_completes_a_command_and_a_failure_is_no_figure(tmp_path):
    def measured(**knobs):
        caretaker = Housekeeping(bridge(**knobs).hpc_sites["MN"], LocalShell(), str(tmp_path), tmp_path, str)
        caretaker.measure()
        return caretaker.disk

    assert measured(QUOTA_COMMAND=f"du -sk {tmp_path}", QUOTA="2TB")["limit_bytes"] == 2 << 40
    failed = measured(QUOTA_COMMAND="no-such-program", QUOTA="2TB")
    assert (
        failed["limit_bytes"] is None and "QUOTA_COMMAND exited 127" in status(disk=failed)["alarms"]["quota_command"]
    )


def test_a_jobs_words_stay_text():
    words = 'x"\nMyType = "Machine"\n\n\\ \x1b[2J <!channel> `@all`'
    found = status(problem=words, allocations=[allocation(state=words, reason=words)])
    parsed = [classad2.parseOne(ads.text(ad), classad2.ParserType.Old) for ad in ads.of(found)]
    assert [ad["MyType"] for ad in parsed] == ["CondorHooksSite", "CondorHooksAllocation"]
    assert all(line.isprintable() for line in screen.site(found, None))
    assert "Machine" not in str(metrics.families([found], 0))
    text = webhook._message("b", "MN", "batch", "raised", words)["text"]
    assert "<" not in text and text.count("`") == 2


def test_ctrl_c_is_the_usual_end_of_a_watch(monkeypatch, capsys):
    def interrupt(_seconds):
        raise KeyboardInterrupt

    monkeypatch.setattr("condor_hooks.admin.operator.sites", lambda _name: [])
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
        assert "MN: running" in observe._fitted([status()], False)


def test_hundreds_of_allocations_fit_the_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("LINES", "24")
    sites = [status(site=name, allocations=[allocation(f"{n:08}") for n in range(300)]) for name in "AB"]
    rows = observe._fitted(sites, False).split("\n")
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


def test_a_taken_port_names_its_knob_and_leaves_the_file(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(Error, match="METRICS_PORT"):
        Exporter(tmp_path / "record").export(([status()], taken.getsockname()[1], str(tmp_path / "a.prom")))
    assert 'condor_hooks_daemon_up{site="MN"} 1.0' in (tmp_path / "a.prom").read_text()


@pytest.mark.parametrize("restart", [False, True])
def test_the_metrics_file_goes_when_its_knob_changes(tmp_path, restart):
    exporter = Exporter(tmp_path / "record")
    for name, left in (("a.prom", {"a.prom", "record"}), ("b.prom", {"b.prom", "record"}), ("", set())):
        exporter = Exporter(tmp_path / "record") if restart else exporter
        exporter.export(([status()], 0, name and str(tmp_path / name)))
        assert {path.name for path in tmp_path.iterdir()} == left


def test_a_dead_webhook_and_an_open_secret_lose_no_alarm_and_show_no_url(tmp_path):
    hook, secret = webhook.Webhook(tmp_path / "record"), tmp_path / "url"
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        secret.write_text(f"http://127.0.0.1:{deaf.getsockname()[1]}/hush")
        for mode, complaint in ((0o644, "others may read"), (0o600, "cannot be reached")):
            secret.chmod(mode)
            with pytest.raises(Error, match=complaint) as raised:
                hook.tell((str(secret), "b", {("MN", "batch"): "x"}))
            assert "hush" not in str(raised.value) and not hook.told


@pytest.mark.parametrize("content", [b"", b"hooks.example/hush", "https://hooks.example/hush".encode("utf-16")])
def test_a_webhooks_file_must_hold_a_url(tmp_path, content):
    secret = tmp_path / "url"
    secret.touch(0o600)
    secret.write_text("https://hooks.example/hush\r\n", "utf-8-sig")
    assert webhook.read_url(str(secret)) == "https://hooks.example/hush"
    secret.write_bytes(content)
    with pytest.raises(Error, match=r"url must hold one http or https URL, and nothing else$"):
        webhook.read_url(str(secret))


def test_no_library_is_imported_for_an_outlet_that_is_off():
    script = "import sys, condor_hooks.monitoring.daemon; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"prometheus_client", "requests", "paramiko"} & {*loaded}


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
    assert {one.name for one in tmp_path.iterdir() if one.stat().st_size <= 1000} == {"Log", "Log.1", "Log.2"}
    assert {one.stat().st_mode & 0o777 for one in tmp_path.iterdir()} == {0o600}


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
