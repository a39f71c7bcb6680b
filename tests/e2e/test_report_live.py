"""The report, over the histories of real jobs."""

import csv
import io
import secrets

import pytest
import routed
from levers import extra_file
from test_federation import federate

from condor_hooks.testbed import boot
from condor_hooks.testbed.gateways import BATCH
from condor_hooks.testbed.host import wait_for
from condor_hooks.testbed.pool import EXECUTE, ORDINARY, SPLIT

DROP_IN = "50-condor-hooks-report.conf"
BUSY = "while ((SECONDS < 3)); do :; done"
NAME = '=é "<b>" \\x'

pytestmark = pytest.mark.both_series


def report(host, *options, user="root"):
    return list(csv.DictReader(io.StringIO(host.run("condor-hooks", "report", "--csv", *options, user=user))))


def outcomes(rows):
    return {
        (row["type"], row["where"]): [int(row[name]) for name in ("succeeded", "failed", "removed")] for row in rows
    }


@pytest.fixture(scope="module")
def ended(pool):
    """Jobs on ordinary, split and connected slots, in a history that has rotated. Yields their constraint and ads."""
    ap, tag = pool.ap, secrets.token_hex(4)
    knobs = (boot.DROP_INS / DROP_IN).read_text() + "HISTORY_HELPER_MAX_HISTORY = 2\n"
    connected = (boot.FILES / "connected.conf").read_text()

    def submit(job_type, script, site, commands=""):
        quoted = NAME.replace('"', '\\"')
        return pool.submit(script, f'+Tag = "{tag}"\n+JobType = "{job_type}"\n+Odd = "{quoted}"\n{commands}', site=site)

    try:
        with extra_file(ap, f"/etc/condor/config.d/{DROP_IN}", knobs, 0o644):
            ap.run("condor_reconfig")
            pool.configure(connected, MAX_ALLOCATIONS=3, TYPE_NET_ALLOCATIONS=1)
            jobs = [submit("busy", BUSY, site, "request_cpus = 2") for site in (ORDINARY, SPLIT)]
            jobs += [submit("bad", script, site) for script in ("exit 3", "kill -9 $$") for site in (ORDINARY, SPLIT)]
            jobs += [submit("connected", "true", "T3_DEMO_NET"), submit("dag", "true", ORDINARY, "universe = local")]
            moved = submit("moved", '[ "$(hostname -s)" = ap ] || sleep 600', SPLIT)
            removed, unborn = submit("bad", "sleep 600", SPLIT), submit("bad", "true", "NOWHERE")
            for job in (moved, removed):
                job.wait(EXECUTE)
            ap.run("condor_qedit", moved.id, "DESIRED_Sites", f'"{ORDINARY}"')
            moved.command("condor_vacate_job", "-fast")
            ap.run("condor_rm", unborn.id)
            for job in (*jobs, moved):
                job.wait(reruns=True)
            ads = [job.history()[0] for job in (*jobs, moved, unborn)]
            # Only for the last job, as a schedd that rotates twice in a second overwrites the first file.
            ap.write(f"/etc/condor/config.d/{DROP_IN}", knobs + "MAX_HISTORY_LOG = 9000\n")
            ap.run("condor_reconfig", "-schedd")
            ap.run("condor_rm", removed.id)
            removed.history()
            yield ("--constraint", f'Tag == "{tag}"'), ads
    finally:
        ap.attempt("condor_rm", "-all")
        ap.run("condor_reconfig")
        pool.configure()
        pool.login.attempt("scancel", "--partition=connected")
        pool.settle()


def test_each_job_counts_where_it_ran_last_and_as_it_ended(pool, ended):
    assert outcomes(report(pool.ap, *ended[0], user="alice")) == {
        ("busy", "local"): [1, 0, 0],
        ("busy", "HPC"): [1, 0, 0],
        ("bad", "local"): [0, 2, 0],
        ("bad", "HPC"): [0, 2, 1],
        ("connected", "HPC"): [1, 0, 0],
        ("moved", "local"): [1, 0, 0],
    }


def test_efficiency_and_reruns_agree_with_the_ads(pool, ended):
    rows = {(row["type"], row["where"]): row for row in report(pool.ap, *ended[0])}
    for place, ad in zip(("local", "HPC"), ended[1]):
        expected = (ad["RemoteUserCpu"] + ad["RemoteSysCpu"]) / (2 * ad["RemoteWallClockTime"])
        assert float(rows["busy", place]["cpu_efficiency"]) == pytest.approx(expected, abs=1e-6)
        assert float(rows["busy", place]["core_hours"]) == pytest.approx(ad["RemoteWallClockTime"] / 1800, abs=1e-6)
    assert float(rows["busy", "HPC"]["cpu_efficiency"]) > 0  # without cgroups, an ordinary slot can miss a short job's
    assert [key for key, row in rows.items() if float(row["rerun_core_hours"])] == [("moved", "local")]


def test_the_drop_in_names_the_node_type_and_without_it_the_slots_name_tells_hpc_jobs(pool, ended):
    rows = report(pool.ap, *ended[0], "--by", "MachineAttrCondorHooksNodeType0")
    assert {row["MachineAttrCondorHooksNodeType0"] for row in rows} == {"(undefined)", "DEFAULT", "NET"}
    plain = 'condor_history -long | grep -v ^MachineAttrCondorHooks | condor-hooks report --csv --file - "$@"'
    assert list(csv.DictReader(io.StringIO(pool.ap.shell(plain, *ended[0])))) == report(pool.ap, *ended[0])


def test_a_remote_schedd_gives_all_that_its_rotated_files_do(pool, ended):
    options = (*ended[0], "--by", "GlobalJobId", "--by", "Odd", "--by", "RequestMemory", "--since", "1h")
    rows = report(pool.ap, *options)
    assert len(rows) == 9 and {row["Odd"] for row in rows} == {"'" + NAME}
    assert all(row["RequestMemory"].isdigit() for row in rows)
    assert pool.ap.shell('grep -c "^GlobalJobId =" "$(condor_config_val HISTORY)"') == "1\n"
    assert report(pool.bridge, *options, "--schedd", "ap.testbed.test") == rows
    assert report(pool.bridge, *options, "--pool", "ap.testbed.test") == rows
    failed = pool.bridge.attempt("condor-hooks", "report", "--schedd", "none.testbed.test")
    assert (failed.returncode, failed.stdout) == (1, "") and "the history of none.testbed.test" in failed.stderr


@pytest.mark.both_series(release=True)
def test_a_routed_job_counts_once_in_the_histories_of_either_site_or_both(pool):
    with routed.running(pool) as (ce, peer):
        federate(ce, peer)
        tag = secrets.token_hex(4)

        def submit(job_type, token, script="", commands=""):
            return routed.submit(ce, f'+Tag = "{tag}"\n+JobType = "{job_type}"\n{commands}', token, script)

        jobs = [
            submit("stays", None),
            submit("goes", ce.token(), "exit 7"),
            submit("returns", ce.token(), commands='requirements = TARGET.Machine == "ce.testbed.test"'),
        ]
        wait_for("the peer's copy", lambda: peer.ads(*BATCH, "condor_q", "-all", "-const", 'JobType == "returns"'))
        ce.host.run(*BATCH, "condor_rm", "-const", 'JobType == "returns"')  # as its MAX_WAIT would
        for job in jobs:
            job.result()
            job.attempt("condor_rm", job.id)
        files = []
        for (gateway, prefix), count in zip([(ce, ()), (ce, BATCH), (peer, ()), (peer, BATCH)], (3, 4, 2, 2)):
            query = (*prefix, "condor_history", "-constraint", f'Tag == "{tag}"')
            wait_for("the records", lambda gateway=gateway, query=query, count=count: len(gateway.ads(*query)) == count)
            history = gateway.host.path(gateway.host.run(*prefix, "condor_config_val", "HISTORY").strip())
            files.append(f"/tmp/{tag}.{len(files)}")
            ce.host.write(files[-1], history.read_text())

    def counted(*paths):
        return outcomes(report(ce.host, "--constraint", f'Tag == "{tag}"', "--file", *paths))

    expected = {("stays", "local"): [1, 0, 0], ("goes", "re-routed"): [0, 1, 0], ("returns", "local"): [1, 0, 0]}
    assert counted(files[1]) == counted(*files[:2]) == counted(*files) == expected
    assert counted(files[3]) == counted(*files[2:]) == {("goes", "re-routed"): [0, 1, 0]}
    assert sorted(counted(files[0]).values()) == sorted(expected.values())
