"""One busy site, as the collector, a real Prometheus, a webhook and the operator's screen see it."""

import json
import re
import urllib.parse
from pathlib import Path

import pytest
from gated import ROOT, Gated
from tunnelled import all_up

from condor_hooks.monitoring import ads, metrics
from condor_hooks.testbed.host import wait_for
from condor_hooks.testbed.services import TUNNELS, let_nodes_log_in

HERE = Path(__file__).parent
FOLDER = "/tmp/watched"
MONITOR_LOG = "/var/log/condor/CondorHooksMonitorLog"
QUOTA = "/gpfs/home/hpcuser/lfs-quota"
OTHER = ["env", "CONDOR_CONFIG=/etc/other-pool/condor_config"]
KNOBS = f"""
CONDOR_HOOKS_MONITOR_INTERVAL = 1s
CONDOR_HOOKS_ALARM_DELAY = 0
CONDOR_HOOKS_METRICS_PORT = 9118
CONDOR_HOOKS_METRICS_FILE = {FOLDER}/condor_hooks.prom
CONDOR_HOOKS_WEBHOOK = {FOLDER}/url
MAX_CONDOR_HOOKS_BRIDGE_LOG = 1 Mb
CONDOR_HOOKS_SITES = DEMO, FAR
CONDOR_HOOKS_SITE_FAR_LOGIN_HOSTS = hpcuser@login
CONDOR_HOOKS_SITE_FAR_SSH_KEY = /etc/condor/hpc/key
CONDOR_HOOKS_SITE_FAR_SSH_KNOWN_HOSTS = /etc/condor/hpc/known_hosts
CONDOR_HOOKS_SITE_FAR_DIRECTORY = /gpfs/home/hpcuser/far
CONDOR_HOOKS_SITE_FAR_NODE_CPUS = 8
CONDOR_HOOKS_SITE_FAR_NODE_MEMORY = 8000
CONDOR_HOOKS_SITE_FAR_BATCH_POLL_INTERVAL = 2s
CONDOR_HOOKS_SITE_FAR_COLLECTOR = ap.testbed.test:9630
CONDOR_HOOKS_SITE_FAR_TOKEN_DIRECTORY = {FOLDER}/tokens
"""
PROMETHEUS = """global: {scrape_interval: 1s, evaluation_interval: 1s}
rule_files: [alerts.yml]
scrape_configs: [{job_name: condor-hooks, static_configs: [{targets: ['127.0.0.1:9118']}]}]
"""
both_series = pytest.mark.both_series


def shipped(host, name):
    return host.run("condor-hooks", "monitor", "path", name).strip()


def set_quota(pool, files):
    pool.login.write(f"{QUOTA}.new", f"/gpfs 1048576 4194304 5242880 - {files} 1000 2000 -\n")
    pool.login.path(f"{QUOTA}.new").rename(pool.login.path(QUOTA))


def get(pool, url):
    done = pool.bridge.attempt("busybox", "wget", "-qO-", url)
    return "" if done.returncode else done.stdout


def ask(pool, path, **query):
    said = get(pool, f"http://127.0.0.1:9090/api/v1/{path}?{urllib.parse.urlencode(query)}")
    return json.loads(said)["data"] if said else None


def values(pool, expression):
    return [float(sample["value"][1]) for sample in (ask(pool, "query", query=expression) or {"result": []})["result"]]


def advertised(pool, *prefix):
    listed = pool.ap.run(*prefix, "condor_status", "-any", "-constraint", "AdFormat == 1", "-af", "MyType", "Site")
    return {tuple(line.split()) for line in listed.splitlines()}


def messages(pool, alarm):
    path = pool.bridge.path(f"{FOLDER}/messages")
    return [message for message in map(json.loads, path.read_text().splitlines()) if message["alarm"] == alarm]


@pytest.fixture(scope="module")
def watched(pool):
    bridge = pool.bridge
    pool.settle()
    let_nodes_log_in(pool.login)
    set_quota(pool, 100)
    pool.ap.shell((HERE / "other-pool.sh").read_text())
    bridge.run("install", "-d", "-o", "condor", FOLDER)
    bridge.run("install", "-d", "-m", "700", f"{FOLDER}/tokens")
    token = pool.ap.run(*OTHER, "condor_token_create", "-identity", "condor@other.test", "-lifetime", "86400")
    bridge.write(f"{FOLDER}/tokens/t", token, 0o600)
    bridge.write(f"{FOLDER}/url", "http://127.0.0.1:9099/secret-path\n", 0o600)
    bridge.run("chown", "condor", f"{FOLDER}/url")
    bridge.write(f"{FOLDER}/messages", "")
    bridge.write(f"{FOLDER}/prometheus.yml", PROMETHEUS)
    bridge.write(f"{FOLDER}/sink.py", (HERE / "webhook-sink.py").read_text())
    bridge.run("cp", shipped(bridge, "alerts.yml"), FOLDER)
    servers = bridge.shell(
        f"cd {FOLDER}; python3 sink.py &>sink.log & echo $!\n"
        "prometheus --config.file=prometheus.yml --storage.tsdb.path=data --web.listen-address=127.0.0.1:9090"
        " &>prometheus.log & echo $!"
    )
    try:
        site = {"QUOTA_COMMAND": f"cat {QUOTA}", "QUOTA_INTERVAL": "1s", "BUDGET": 10**6, "MIRRORS": "hosts=/etc/hosts"}
        pool.configure(KNOBS, **site, **TUNNELS, MIRROR_INTERVAL="1s")
        all_up(pool, "frontier,hosts")
        busy = "timeout 2 sh -c 'while :; do :; done'"
        pool.gated = Gated(pool, "request_cpus = 3", before=busy)
        pool.gated.running()
        yield pool
    finally:
        pool.ap.attempt("condor_rm", "-all")
        pool.configure()
        bridge.kill("KILL", servers.split())
        pool.ap.attempt(*OTHER, "condor_off", "-master")
        wait_for("the metrics to be turned off", lambda: not get(pool, "http://127.0.0.1:9118/metrics"))
        wait_for("their file to go", lambda: not bridge.path(f"{FOLDER}/condor_hooks.prom").exists())
        bridge.run("rm", "-rf", FOLDER)
        pool.login.shell(f"rm -rf {QUOTA} /gpfs/home/hpcuser/far {ROOT}/software {ROOT}/*/log.old")


@both_series
@pytest.mark.parametrize(
    ("name", "kind", "row"),
    [
        ("sites", "Site", r"DEMO +bridge.testbed.test +running +2 +0 +16 +3 +1 +\d+ +- +13 of 16 cores are free"),
        ("allocations", "Allocation", r"DEMO +[0-9a-f]{8} +DEFAULT +\d+ +running +1/1 +8 +3 +[\d:]+ +\d:\d\d:\d\d"),
        ("links", "Link", r"DEMO +control +hpcuser@login +up"),
        ("tunnels", "Tunnel", r"DEMO +backup +2/2 +\d+\.\d"),
        ("services", "Service", r"DEMO +hosts +2/2 +\w+-\w+ +[\d:]+"),
        ("transfers", "Transfers", r"DEMO +out +0 +0 +\d+ +\d+ +\d+\.\d +0"),
    ],
    ids=lambda value: value if value.islower() else "",
)
def test_condor_status_shows(watched, name, kind, row):
    argv = ["condor_status", "-subsystem", f"CondorHooks{kind}", "-print-format", shipped(watched.ap, f"{name}.cpf")]
    wait_for(row, lambda: re.search(row, watched.ap.run(*argv, user="alice")))
    assert not re.search("undefined|error", watched.ap.run(*argv))


@both_series
def test_condor_q_shows_the_node_and_the_phase(watched):
    idle = watched.submit("true", site="NOWHERE")
    argv = ["condor_q", "-print-format", shipped(watched.ap, "jobs.cpf")]
    row = rf"\b{watched.gated.job.id}\.0 +alice +\S+ +R +3 +cn1 +running +job.sh"
    shown = wait_for(row, lambda: re.search(row, watched.ap.run(*argv, user="alice"))).string
    assert re.search(rf"\b{idle.id}\.0 +alice +\S+ +I +1 +- +- +job.sh", shown)


@pytest.mark.both_series(release=True)
def test_a_site_whose_slots_join_another_pool_is_in_both(watched):
    far = {("CondorHooksSite", "FAR"), ("CondorHooksLink", "FAR")}
    wait_for("its ads there", lambda: advertised(watched, *OTHER) == far)
    wait_for("all ads here", lambda: advertised(watched) == far | {(kind, "DEMO") for kind in ads.TYPES})
    query = ["condor_status", "-subsystem", "CondorHooksSite", "-af", "AuthenticatedIdentity", "ClassAdLifetime"]
    assert watched.ap.run(*OTHER, *query) == "condor@other.test 63\n"


def test_the_status_fits_one_screen(watched):
    wait_for("the job's cores", lambda: watched.status()["cores"]["claimed"] == 3 and watched.status()["disk"])
    shown = watched.bridge.run("condor-hooks", "status")
    for line in ("New jobs: 13 of 16 cores are free", "Jobs: 1 running", "Disk: 1.0 of 4.0 GiB, 100 of 1000 files"):
        assert line in shown
    assert "New jobs: DEFAULT: 0 idle jobs match" in shown.partition("FAR: running")[2]
    # head ends the command, which must go quietly.
    done = watched.bridge.attempt("sh", "-c", "condor-hooks status FAR --watch --json --interval 0.1 | head -3")
    assert [json.loads(line)[0]["site"] for line in done.stdout.splitlines()] == ["FAR"] * 3 and not done.stderr


def test_the_rules_pass_their_unit_tests(watched):
    tests = (HERE / "alerts-test.yml").read_text()
    watched.bridge.write(f"{FOLDER}/alerts-test.yml", tests)
    watched.bridge.shell(f"cd {FOLDER}; promtool check rules alerts.yml; promtool test rules alerts-test.yml")
    rules = watched.bridge.path(f"{FOLDER}/alerts.yml").read_text()
    assert {*re.findall(r"alert: (\w+)", rules)} == {*re.findall(r"alertname: (\w+)", tests)}


def test_the_metrics_are_on_loopback_and_in_the_file_and_promtool_accepts_both(watched):
    served = wait_for("metrics", lambda: get(watched, "http://127.0.0.1:9118/metrics"))
    written = watched.bridge.run("cat", f"{FOLDER}/condor_hooks.prom", user="daemon")
    for text in (served, written):
        assert 'condor_hooks_allocated_cores{site="DEMO"} 16.0' in text
        watched.bridge.run("promtool", "check", "metrics", stdin=text)
    assert not get(watched, "http://bridge.testbed.test:9118/metrics")


def test_prometheus_has_the_figures(watched):
    for expression, expected in {
        'condor_hooks_allocations{site="DEMO",state="running"}': 2,
        'condor_hooks_claimed_cores{site="DEMO"}': 3,
        'condor_hooks_jobs{site="DEMO",phase="running"}': 1,
        'condor_hooks_tunnel_nodes_up{lane="primary"}': 2,
        "condor_hooks_budget_limit_core_seconds": 3600e6,
        'condor_hooks_budget_amount_seconds{unit="core"}': 3600e6,
        'condor_hooks_disk_limit_bytes{site="DEMO"}': 4 << 30,
        'condor_hooks_disk_limit_bytes{site="FAR"} > bool 0': 1,
        'increase(condor_hooks_claimed_core_seconds_total{site="DEMO"}[5m]) > bool 0': 1,
        'condor_hooks_used_core_seconds_total{site="DEMO"} > bool 0': 1,
    }.items():
        wait_for(expression, lambda: values(watched, expression) == [expected])  # noqa: B023


def test_an_alarm_outlasts_a_hung_webhook_and_a_restart_and_is_told_once_each_way(watched):
    bridge = watched.bridge
    bridge.write(f"{FOLDER}/hang", "")
    set_quota(watched, 950)
    wait_for("the webhook to be called", bridge.path(f"{FOLDER}/hanging").exists)
    (then,) = wait_for("a scrape", lambda: values(watched, "condor_hooks_snapshot_timestamp_seconds"))
    wait_for("later metrics", lambda: values(watched, f"condor_hooks_snapshot_timestamp_seconds > {then + 1}"))
    wait_for("the alert", lambda: values(watched, 'ALERTS{alertname="CondorHooksDiskNearlyFull",site="DEMO"}'))
    assert "ALARM: 95% of the files" in bridge.run("condor-hooks", "status")
    bridge.path(f"{FOLDER}/hang").unlink()
    (raised,) = wait_for("the alarm", lambda: messages(watched, "disk:files"))
    assert (raised["site"], raised["state"]) == ("DEMO", "raised") and "95% of the files" in raised["text"]

    record = bridge.path("/var/lib/condor-hooks/bridge/alarms.json")
    wait_for("its record", lambda: record.exists() and "disk:files" in record.read_text())
    starts = bridge.path(MONITOR_LOG).read_text().count("Configuration read")
    bridge.kill("KILL", bridge.pids("condor_hooks monitor daemon"))
    wait_for("a new monitor", lambda: bridge.path(MONITOR_LOG).read_text().count("Configuration read") > starts)
    set_quota(watched, 100)
    wait_for("its end", lambda: messages(watched, "disk:files")[-1]["state"] == "cleared")
    assert [message["state"] for message in messages(watched, "disk:files")] == ["raised", "cleared"]
    logged = bridge.path(MONITOR_LOG).read_text()
    assert "ERROR: CONDOR_HOOKS_WEBHOOK" in logged and "secret-path" not in logged


def test_prometheus_has_every_metric_that_rules_and_dashboard_name_and_every_panel_has_data(watched):
    dashboard = watched.bridge.path(shipped(watched.bridge, "dashboard.json")).read_text()
    rules = [rule for group in ask(watched, "rules")["groups"] for rule in group["rules"]]
    assert rules and {rule["health"] for rule in rules} == {"ok"}
    set_quota(watched, 950)
    try:
        wait_for("an alarm", lambda: values(watched, "condor_hooks_alarm"))
        stored = {name for name in ask(watched, "label/__name__/values") if name.startswith(metrics.PREFIX)}
        assert stored == {metrics.PREFIX + name for name in metrics.HELP}
        assert {*re.findall(rf"{metrics.PREFIX}\w+", dashboard + str(rules))} <= stored
        for panel in json.loads(dashboard)["panels"]:
            for expression in (target["expr"].replace("$site", "DEMO") for target in panel["targets"]):
                wait_for(expression, lambda: values(watched, expression.removesuffix(" > 0")))  # noqa: B023
    finally:
        set_quota(watched, 100)


def test_an_allocations_log_and_a_links_are_rotated_under_their_writers(watched):
    allocation = watched.login.path(f"{ROOT}/{watched.gated.attempt()[0].allocation}/log")
    link = watched.bridge.path("/var/lib/condor-hooks/bridge/links/DEMO.control.log")
    for log in (allocation, link):
        with log.open("a") as writer:
            writer.write("chatter\n" * 140000 + "last words\n")
    for log in (allocation, link):
        wait_for(f"{log} to shrink", lambda: log.stat().st_blocks < 100)  # noqa: B023
        assert log.with_name(f"{log.name}.old").read_text().endswith("last words\n")


@pytest.mark.both_series(release=True)
def test_ads_go_when_the_daemon_or_the_monitor_stops(watched):
    bridge = watched.bridge
    for daemon in ("CONDOR_HOOKS_BRIDGE", "CONDOR_HOOKS_MONITOR"):
        wait_for("the ads", lambda: advertised(watched) and advertised(watched, *OTHER))
        bridge.run("condor_off", "-fast", "-daemon", daemon)
        try:
            wait_for("the ads to go", lambda: not (advertised(watched) or advertised(watched, *OTHER)))
            if daemon == "CONDOR_HOOKS_BRIDGE":
                wait_for("the alarm", lambda: {post["site"] for post in messages(watched, "daemon")} == {"DEMO", "FAR"})
                assert "New jobs: the bridge daemon is not running" in bridge.run("condor-hooks", "status")
                assert 'condor_hooks_daemon_up{site="DEMO"} 0.0' in get(watched, "http://127.0.0.1:9118/metrics")
        finally:
            bridge.run("condor_on", "-daemon", daemon)
    wait_for("the ads", lambda: advertised(watched))
    watched.gated.finish()


def test_the_metrics_file_goes_even_if_its_knob_is_dropped_while_the_monitor_is_off(watched):
    bridge, file = watched.bridge, watched.bridge.path(f"{FOLDER}/condor_hooks.prom")
    wait_for("the file", file.exists)
    bridge.run("condor_off", "-daemon", "CONDOR_HOOKS_MONITOR")
    try:
        wait_for("the monitor to end", lambda: not bridge.pids("condor_hooks monitor daemon"))
        watched.configure()
        assert file.exists()
    finally:
        bridge.run("condor_on", "-daemon", "CONDOR_HOOKS_MONITOR")
    wait_for("the file to go", lambda: not file.exists())
