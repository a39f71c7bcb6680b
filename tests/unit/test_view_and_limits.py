"""What a job sees, and which CPUs and verdicts it gets."""

import errno
import getpass
import os
import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

from condor_hooks.agent import description
from condor_hooks.agent.errors import JobError, NodeError
from condor_hooks.agent.isolation import account, visibility
from condor_hooks.agent.isolation.view import Mount, View
from condor_hooks.agent.limits import memory
from condor_hooks.agent.limits.cores import CoreAssignment
from condor_hooks.agent.processes import Process
from condor_hooks.protocol import disk_request


@pytest.fixture
def centre(tmp_path_factory, monkeypatch):
    """A tree with open and closed parts. It lies in /tmp, which is therefore not hidden here."""
    top = tmp_path_factory.mktemp("centre")
    modes = {"apps": 0o755, "home": 0o755, "home/.ssh": 0o700, "project": 0o2770, "project/software": 0o755}
    modes |= {"project/closed": 0o770, "project/hooks": 0o755, "project/hooks/ours": 0o700, "spool": 0o755}
    for name, mode in modes.items():
        (top / name).mkdir()
        (top / name).chmod(mode)
        (top / name / "file").write_text(name)
        (top / name / "file").chmod(0o644)
    for folder in (top, *[*top.parents][:-2]):
        folder.chmod(folder.stat().st_mode | 0o1)
    (top / "project/hooks/ours/reports").mkdir()
    (top / "link").symlink_to("project")
    monkeypatch.setattr(visibility, "_SHARED_WITH_DAEMONS", ())
    return top


def seen(builder, top):
    view = builder.view()
    return {path.read_text() for path in top.rglob("file") if view.shows(str(path))}


def builder_for(top):
    return visibility.ViewBuilder([f"{top}/home", f"{top}/home/.ssh", f"{top}/link/hooks/ours", "", "relative"])


def test_private_folders_and_their_closed_neighbours_are_absent(centre):
    builder = builder_for(centre)
    assert seen(builder, centre) == {"apps", "project", "project/software", "project/hooks", "spool"}
    assert builder.view().shows(f"{centre}/link/software/file")
    assert not any(mount.writable for mount in builder.view().mounts.values())


@pytest.mark.parametrize(
    ("bind", "opened"), [("", {"project/closed"}), ("/home", {"home"}), ("/link", {"project/closed"})]
)
def test_a_bind_opens_all_but_the_private_folders_inside_it(centre, bind, opened):
    builder = builder_for(centre)
    before = seen(builder, centre)
    builder.add_binds([f"{centre}{bind}"], at_targets=True)
    assert seen(builder, centre) - before == opened


def test_in_a_writable_bind_each_folder_that_leads_to_a_private_one_is_a_mount_point(centre):
    builder = builder_for(centre)
    builder.add_binds([str(centre)], at_targets=True)
    mounts = builder.view().mounts
    assert [mounts[f"{centre}/{name}"].writable for name in ("project", "project/hooks")] == [True, True]


def test_the_sites_software_stays_read_only_and_in_its_place_under_each_name_of_a_writable_bind(centre):
    builder = builder_for(centre)
    builder.add_binds([f"{centre}:/elsewhere"], at_targets=True)
    (centre / "apps/python/bin").mkdir(parents=True)
    builder.add_program(f"{centre}/apps/python/bin/python3")
    mounts = builder.view().mounts
    for top in (centre, "/elsewhere"):
        assert [mounts[f"{top}/{name}"].writable for name in ("apps", "apps/python")] == [True, False]


def test_a_program_in_the_home_brings_its_libraries_and_not_the_home(centre):
    for name in ("bin", "lib"):
        (centre / "home" / name).mkdir()
        (centre / "home" / name / "file").write_text(name)
    builder = builder_for(centre)
    before = seen(builder, centre)
    builder.add_program(f"{centre}/home/bin/file")
    assert seen(builder, centre) - before == {"bin", "lib"}


def test_what_the_account_has_closed_is_found_in_its_open_folders_and_by_its_name_among_many(centre):
    (centre / "apps/key").touch(0o600)
    for name in (*map(str, range(account.MAX_ENTRIES)), getpass.getuser()):
        (centre / "spool" / name).mkdir(0o700)
    found = {
        os.path.relpath(path, centre) for path in account.search_closed([f"{centre}/{n}" for n in ("apps", "spool")])
    }
    assert found == {"apps/key", f"spool/{getpass.getuser()}"}


def test_a_socket_in_an_open_folder_is_absent(centre):
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{centre}/spool/socket")
        view = builder_for(centre).view()
    assert not view.shows(f"{centre}/spool/socket") and view.shows(f"{centre}/spool/file")


def test_the_keys_that_ssh_would_use_are_found_wherever_they_are_named(tmp_path):
    (tmp_path / "config").write_text('Host login\n IdentityFile "/keys/a b"\n')
    (tmp_path / "option").touch()
    options = ["-F", f"{tmp_path}/config", "-i", f"{tmp_path}/option", "-oCertificateFile=/keys/cert"]
    assert {*account.ssh_keys(options, "login")} == {"/keys/a b", f"{tmp_path}/option", "/keys/cert"}


def test_a_prologue_gets_the_module_system_and_no_secret(monkeypatch):
    kept = {"MODULEPATH": "/apps", "BASH_FUNC_module%%": "() { :; }", "SLURM_JOB_ID": "1", "KEYBOARD": "us"}
    monkeypatch.setattr(os, "environ", {**kept, "SLURM_JWT": "x", "BEARER_TOKEN": "x", "AWS_SECRET_ACCESS_KEY": "x"})
    assert account.harmless_environment() == kept


NAMES = st.lists(st.sampled_from(["a", "b", "c", "..", ".", "in", "out"]), min_size=1, max_size=4).map("/".join)


@given(links=st.dictionaries(st.sampled_from("abc"), st.tuples(st.booleans(), NAMES)), path=NAMES)
def test_no_chain_of_links_leads_out_of_the_view_and_those_inside_lead_where_the_kernel_says(
    tmp_path_factory, links, path
):
    top = tmp_path_factory.mktemp("links")
    for name in ("in", "out"):
        (top / name).mkdir()
    for name, (is_absolute, target) in links.items():
        (top / "in" / name).symlink_to(f"{top}/{target}" if is_absolute else target)
    view, path = View({f"{top}/in": Mount(f"{top}/in")}, {}), f"{top}/in/{path}"
    is_inside = os.path.exists(path) and f"{os.path.realpath(path)}/".startswith(f"{top}/in/")
    try:
        with view.pinned(path) as name:
            found = os.readlink(name)
    except OSError:
        assert not is_inside
    else:
        assert f"{found}/".startswith(f"{top}/in/") and (not is_inside or found == os.path.realpath(path))


def test_a_link_that_is_swapped_in_after_the_path_was_resolved_leads_nowhere(tmp_path, monkeypatch):
    for name in ("in", "in/folder", "out"):
        (tmp_path / name).mkdir()
    (tmp_path / "out/file").write_text("secret")
    resolve = View.resolve

    def then_swap(view, path):
        resolved = resolve(view, path)
        (tmp_path / "in/folder").rmdir()
        (tmp_path / "in/folder").symlink_to("../out")
        return resolved

    monkeypatch.setattr(View, "resolve", then_swap)
    view = View({f"{tmp_path}/in": Mount(f"{tmp_path}/in")}, {})
    with pytest.raises(NotADirectoryError), view.pinned(f"{tmp_path}/in/folder/file"):
        pass


@given(st.lists(st.tuples(st.sampled_from("abcdef"), st.integers(1, 5))))
def test_no_cpu_is_idle_while_two_jobs_share_another(steps):
    cores, sizes = CoreAssignment([2, 3, 5, 7]), {}
    for job, count in steps:
        if sizes.pop(job, None):
            cores.give_back(job)
        else:
            sizes[job] = min(count, 4)
            cores.take(job, count)
        assert {job: len(cpus) for job, cpus in cores.by_job.items()} == sizes
        assert len({cpu for cpus in cores.by_job.values() for cpu in cpus}) == min(sum(sizes.values()), 4)


class TestWhenTheKernelKillsForWantOfMemory:
    """The test writes the control group's counter, as the kernel would."""

    @pytest.fixture
    def kill(self, tmp_path, monkeypatch):
        monkeypatch.setattr(memory.processes, "memory_cgroups", lambda: [str(tmp_path)])
        (tmp_path / "memory.events").write_text("oom 1\noom_kill 1\n")
        return lambda: (tmp_path / "memory.events").write_text("oom 2\noom_kill 2\n")

    @pytest.fixture
    def limit(self, kill):
        limit = memory.MemoryLimit(100, enforced=True)
        limit.check(self.sample(1, 2))
        return limit

    def sample(self, *pids):
        return [Process(pid, 0, 0, 0, 0, 0, 1000, b"") for pid in pids]

    @pytest.mark.parametrize("sign", ["gone", "dying", "reaped unseen", "gone later"])
    def test_a_job_that_has_lost_a_process_reruns(self, limit, kill, sign):
        first, second = self.sample(1, 2)
        kill()
        if sign == "gone later":
            limit.check([first, second])
        others = {"dying": [second._replace(rss_kb=0)], "reaped unseen": [second._replace(reaped_system_cpu=0.1)]}
        with pytest.raises(NodeError):
            limit.check([first, *others.get(sign, [])])
        with pytest.raises(JobError):  # Once it is known to have been over its share itself.
            limit.check_end(500 << 10)

    def test_a_job_that_has_all_its_processes_goes_on_and_completes(self, limit, kill):
        kill()
        limit.check(self.sample(1, 2, 3))
        limit.check(self.sample(1, 2, 3))
        limit.check(self.sample(1))
        limit.check_end(1000)

    @pytest.mark.parametrize(("used_mb", "verdict"), [(50, NodeError), (500, JobError)])
    def test_a_job_that_ends_just_then_reruns_unless_it_was_over_its_share(self, limit, kill, used_mb, verdict):
        kill()
        with pytest.raises(verdict):
            limit.check_end(used_mb << 10)


@pytest.mark.parametrize(
    ("usage_kb", "inputs_mb", "request_kb", "is_stated"),
    [
        (25, 0, 25, False),
        (25, 0, 1 << 20, False),
        (3 << 20, 2999, 3840000, False),
        (25, 0, 1024, True),
        (25, 0, 2 << 20, True),
    ],
)
def test_a_request_for_disk_is_the_users_unless_it_is_a_default_of_htcondors(
    usage_kb, inputs_mb, request_kb, is_stated
):
    job = {"DiskUsage": usage_kb, "TransferInputSizeMB": inputs_mb, "RequestDisk": request_kb}
    assert disk_request.is_stated(job.get) == is_stated


def test_a_quota_counts_as_a_full_disk(tmp_path, monkeypatch):
    def refuse(**options):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    assert description.scratch_problem(str(tmp_path), "/bin/sh") == ""
    monkeypatch.setattr(description.tempfile, "TemporaryFile", refuse)
    assert description.scratch_problem(str(tmp_path), "/bin/sh") == "the node's scratch space is full"
