"""The back ends for PBS and Cobalt against the stand-ins' own commands, with a table in place of Slurm."""

import contextlib
import getpass
import importlib
import io
import os
import subprocess
import time
from dataclasses import replace
from pathlib import Path

import pytest

from condor_hooks.backends import NO_LOG, AllocationRequest, BatchState, Downtime, NodeGroup, Partition
from condor_hooks.backends.batch import BatchBackend
from condor_hooks.backends.registry import BATCH_SYSTEMS
from condor_hooks.common import disk
from condor_hooks.common.errors import Error

REQUEST, NOON = AllocationRequest(1, 3600, cpus=4, memory_mb=8000), 1800014400
A, B = "0000000a", "0000000b"


class Centre:
    """A login host in Tokyo. A restricted key may run only what version 0.1.0 ran."""

    def __init__(self, system, folder, monkeypatch):
        monkeypatch.syspath_prepend(str(Path(__file__).parents[1] / "e2e" / "fakes"))
        self.backstage, self.programs = importlib.import_module("backstage"), importlib.import_module(system)
        self.settings, self.jobs, self.reservations, self.submitted = {**self.backstage.SETTINGS}, {}, {}, []
        self.folder, self.restricted, self.banner, self.monkeypatch = folder, False, "", monkeypatch
        nodes = {"cn1": self.backstage.Node(8, 12000, 0), "cn2": self.backstage.Node(8, 12000, 2)}
        behind = {"setting": self.settings.get, "jobs": self.jobs.copy, "reservations": self.reservations.copy}
        behind |= {"nodes": nodes.copy, "submit": self._queue, "cancel": lambda number: self.change(number, state="CA")}
        for name, function in behind.items():
            monkeypatch.setattr(self.backstage, name, function)
        self.backend, self.known = BatchBackend(BATCH_SYSTEMS[system], self, self, str(folder)), {}

    def _queue(self, name, nodes, seconds, script, request, options=()):
        number = str(99999 + len(self.jobs))
        self.jobs[number] = self.backstage.Job(name, "PD", [], 0, request)
        self.submitted.append(request)
        return number

    def change(self, number, **fields):
        self.jobs[number] = self.jobs[number]._replace(**fields)

    def submit(self, name=A, **changes):
        self.known[name] = self.backend.submit(name, replace(REQUEST, **changes), {})
        return self.known[name].id.partition(".")[0]

    def list(self):
        return self.backend.list([""], self.known)

    def session(self):
        return contextlib.nullcontext(self)

    each = staticmethod(disk.each)

    def lstat(self, path):
        return (self.folder / path).lstat()

    def write_files(self, files):
        for name, data in files.items():
            (self.folder / name).write_bytes(data)
        return {}

    def run(self, argv):
        done = self._answer(argv)
        done.stderr = self.banner + done.stderr
        return done

    def _answer(self, argv, zone="JST-9"):
        if self.restricted and argv[0] in ("env", "pbsnodes", "pbs_rstat"):
            return subprocess.CompletedProcess(argv, 1, "", "not allowed")
        if argv[0] == "env" and argv[1:]:
            return self._answer(argv[2:], argv[1].removeprefix("TZ="))
        if argv[0] == "id":
            return subprocess.CompletedProcess(argv, 0, f"uid=1({getpass.getuser()}) gid=1(grid)\n", "")
        if not hasattr(self.programs, argv[0]):
            return subprocess.run(argv, capture_output=True, text=True, env={"PATH": os.defpath})
        output, errors, status = io.StringIO(), io.StringIO(), 0
        with (
            self.monkeypatch.context() as patch,
            contextlib.redirect_stdout(output),
            contextlib.redirect_stderr(errors),
        ):
            patch.setenv("TZ", zone)
            time.tzset()
            try:
                getattr(self.programs, argv[0])([*argv[1:]])
            except SystemExit as end:
                status = 1 if isinstance(end.code, str) else end.code
                errors.write(end.code if isinstance(end.code, str) else "")
        time.tzset()
        return subprocess.CompletedProcess(argv, status, output.getvalue(), errors.getvalue())


@pytest.fixture
def pbs(tmp_path, monkeypatch):
    return Centre("pbs", tmp_path, monkeypatch)


@pytest.fixture(params=["pbs", "cobalt"])
def centre(request, tmp_path, monkeypatch):
    return Centre(request.param, tmp_path, monkeypatch)


@pytest.mark.parametrize("restricted", [False, True])
@pytest.mark.parametrize("version", [14, 18, 19, 20, 23])
def test_jobs_whose_ids_differ_in_length_are_listed(centre, version, restricted):
    centre.settings["version"], centre.restricted = version, restricted
    assert (centre.submit(A), centre.submit(B)) == ("99999", "100000")
    centre.change("99999", state="R", hosts=["cn1"])
    centre.change("100000", start=NOON)
    running, waiting = map(centre.list().get, (A, B))
    assert (running.state, running.nodes, running.hidden) == (BatchState.RUNNING, 1, False)
    assert (waiting.state, waiting.expected_start) == (BatchState.PENDING, 0 if restricted else NOON)


def test_a_job_that_the_listing_lacks_is_found_by_its_id_until_it_has_ended(centre):
    centre.submit()
    centre.settings["unlisted"] = True
    assert (centre.list()[A].state, centre.list()[A].hidden) == (BatchState.PENDING, True)
    assert centre.backend.cancel(A, centre.known[A])
    assert centre.list() == {}
    assert centre.backend.cancel(A, centre.known[A])


def test_an_id_that_has_passed_to_another_job_is_not_ours(centre):
    centre.change(centre.submit(), name="theirs", request={**centre.submitted[0], "output": "/home/theirs"})
    assert centre.list() == {}


def test_a_pbs_job_that_has_been_renamed_is_still_ours(pbs):
    pbs.change(pbs.submit(), name="grid")
    assert (pbs.list()[A].state, pbs.list()[A].hidden) == (BatchState.PENDING, False)


def test_a_job_has_ended_whatever_the_profile_complains_of(centre):
    centre.change(centre.submit(), state="CA")
    centre.banner = "mesg: ttyname failed: Inappropriate ioctl for device\n"
    assert centre.list() == {}


def test_waiting_allocations_whose_files_are_gone_are_found_unless_the_filesystem_is_away(centre):
    for name in (A, B):
        centre.backend.submit(name, REQUEST, {"agent.pyz": b"", "settings": b""})
    (centre.folder / B / "agent.pyz").unlink()
    assert not centre.backend.purged([A, B])
    centre.backend.prepare()
    assert centre.backend.purged([A, B]) == {B}


def test_a_server_that_is_down_is_named_and_ends_nothing(centre):
    centre.submit()
    centre.settings["down"] = True
    with pytest.raises(Error, match=r"qstat exited .*(cannot|Failed to) connect"):
        centre.list()
    with pytest.raises(Error, match=r"qdel exited .*(cannot|Failed to) connect"):
        centre.backend.cancel(A, centre.known[A])


def test_a_refusal_is_passed_on(centre):
    with pytest.raises(Error, match=r"Unknown queue|does not exist"):
        centre.submit(partition="debgu")
    with pytest.raises(Error, match=r"resource limits|max walltime"):
        centre.submit(seconds=3 * 86400)
    assert not centre.jobs


def test_pbs_says_why_a_job_waits_what_it_holds_and_that_it_is_suspended(pbs):
    number = pbs.submit()
    assert pbs.list()[A].reason == "Insufficient amount of resource: ncpus (R: 8 A: 0 T: 16), and it cannot backfill"
    pbs.change(number, state="S", hosts=["cn1", "cn2"])
    job = pbs.list()[A]
    assert (job.state, job.suspended, job.nodes, job.cores, job.gpus) == (BatchState.RUNNING, True, 2, 16, 2)


def test_pbss_history_tells_a_deleted_job_from_one_that_ran(pbs):
    pbs.settings["history"] = True
    pbs.change(pbs.submit(A), state="CA")
    pbs.change(pbs.submit(B), state="F", hosts=["cn1"])
    assert [(job.state, job.ran, job.cancelled) for job in pbs.list().values()] == [
        (BatchState.ENDED, False, True),
        (BatchState.ENDED, True, False),
    ]


def test_a_pbs_job_that_is_exiting_has_not_ended_and_its_cancellation_is_no_error(pbs):
    pbs.change(pbs.submit(), state="CG", hosts=["cn1"])
    assert not pbs.backend.cancel(A, pbs.known[A])


@pytest.mark.parametrize(
    ("changes", "select"),
    [
        ({}, "1:ncpus=4:mem=8000mb"),
        ({"memory_mb": 12288, "gpus": 2}, "1:ncpus=4:ngpus=2:mem=12000mb"),
        ({"options": ["-lselect=1:system=x,filesystems=home"]}, "1:system=x:mem=8000mb"),
        ({"options": ["-l", "select=1:mem=2gb:ncpus=8"]}, "1:mem=2gb:ncpus=8"),
        ({"options": ["-l", "select=4:ncpus=2"]}, "4:ncpus=2"),
    ],
)
def test_pbs_is_asked_for_the_memory_that_a_node_can_have_unless_the_options_name_some(pbs, changes, select):
    pbs.submit(**changes)
    assert [(request["select"], request["never"]) for request in pbs.submitted] == [(select, False)]


def test_what_pbs_delivers_is_read_if_the_script_wrote_no_log(pbs):
    pbs.submit()
    assert pbs.backend.describe(A) == NO_LOG
    (pbs.folder / A / "log.batch").write_text("no such folder\n")
    assert pbs.backend.describe(A) == "Its log ends: 'no such folder'"


def test_pbss_nodes_and_reservations(pbs):
    groups = [NodeGroup(1, 8, 12000, 0), NodeGroup(1, 8, 12000, 2)]
    assert pbs.backend.partition(REQUEST) == Partition("workq", groups, 48 * 3600)
    assert pbs.backend.partition(replace(REQUEST, partition="debgu")).groups == []
    assert pbs.backend.downtimes(REQUEST) == []
    pbs.reservations["repair"] = pbs.backstage.Reservation(NOON, NOON + 60, ["cn2"])
    assert pbs.backend.downtimes(REQUEST) == []
    assert pbs.backend.downtimes(replace(REQUEST, gpus=1)) == [Downtime("repair", NOON, NOON + 60)]
    assert [downtime.start for downtime in pbs.backend.downtimes(replace(REQUEST, partition="M1"))] == [NOON + 60]


@pytest.mark.parametrize("banner", ["Quota: 4711", "  Welcome", "Welcome\n"])
def test_a_banner_hides_none_of_pbss_nodes(pbs, banner, monkeypatch):
    answer = pbs.run

    def run(argv):
        done = answer(argv)
        done.stdout = banner + done.stdout
        return done

    monkeypatch.setattr(pbs, "run", run)
    pbs.reservations["repair"] = pbs.backstage.Reservation(NOON, NOON + 60, ["cn1"])
    assert sorted(group.gpus for group in pbs.backend.partition(REQUEST).groups) == [0, 2]
    assert pbs.backend.downtimes(replace(REQUEST, nodes=2)) == [Downtime("repair", NOON, NOON + 60)]


def test_with_a_restricted_key_nodes_and_downtimes_are_unknown(centre):
    centre.restricted = True
    assert (centre.backend.partition(REQUEST), centre.backend.downtimes(REQUEST)) == (None, None)
