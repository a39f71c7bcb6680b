"""From a git URL to a running job, and to RPMs, on a host that has never seen this project."""

import re
import shutil

import pytest
import wheels
from levers import extra_file

from condor_hooks.install.roles import ROLES
from condor_hooks.testbed.host import wait_for

CONFIG = "/etc/condor/config.d"
KEY = """
install -d -o condor -g condor -m 700 /etc/condor/hpc
runuser -u condor -- ssh-keygen -q -t ed25519 -N '' -f /etc/condor/hpc/key
ssh-keyscan login >/etc/condor/hpc/known_hosts
cat /etc/condor/hpc/key.pub
"""
# The other bridge holds Slurm's nodes, so the login host serves as one.
SITE = {
    "LOGIN_HOSTS": "hpcuser@login",
    "DIRECTORY": "/gpfs/home/hpcuser/new-bridge",
    "BATCH_SYSTEM": "local",
    "MAX_ALLOCATIONS": "1",
    "ALLOCATIONS": "1",
    "BATCH_POLL_INTERVAL": "1s",
}


@pytest.fixture(scope="module")
def host(pool, tmp_path_factory):
    """It has installed the wheel in /srv/dist, which pip has built from a git URL."""
    host = pool.rig["conditions"]
    shutil.copytree(wheels.of_working_tree(tmp_path_factory.mktemp("wheel")), host.path("/srv/dist"))
    wheels.install(host, "/srv/dist")
    yield host
    host.shell("rm -r /srv/dist {/opt,/usr/local/bin}/condor-hooks")


@pytest.fixture
def member(host, idle):
    """The host as a member of the pool, where the guide begins."""
    keys = idle.login.path("/gpfs/home/hpcuser/.ssh/authorized_keys")
    authorised = keys.read_text()
    wheels.join_pool(host, idle.bridge)
    host.run("condor_master")
    yield host
    host.kill("QUIT", host.pids("^condor_master"))
    wait_for("the new bridge to stop", lambda: not host.pids("^condor_|condor.hooks"))
    idle.login.kill("TERM", idle.login.pids("new-bridge"))
    wait_for("its allocation to end", lambda: not idle.login.pids("new-bridge"))
    keys.write_text(authorised)
    idle.login.run("rm", "-rf", SITE["DIRECTORY"])
    host.shell(f"rm -rf /var/lib/condor-hooks /etc/condor/hpc {CONFIG}/[1-9]*")
    idle.settle()


def test_the_wheel_alone_makes_a_bridge_that_runs_a_job_and_can_be_removed(member, idle):
    said = member.run("condor-hooks", "install", "bridge", "execute")
    assert f"look through {CONFIG}/90-condor-hooks-bridge.conf" in said
    paths = member.run("condor_config_val", "CONDOR_HOOKS_BRIDGE", "CONDOR_HOOKS_SCP_PLUGIN").split()
    assert paths == ["/opt/condor-hooks/bin/condor-hooks", "/opt/condor-hooks/libexec/condor-hooks/scp_plugin"]
    assert "scp,sftp" in member.run(paths[1], "-classad")
    assert "it serves no site yet" in member.run("condor-hooks", "check")

    idle.login.shell('echo "$1" >>.ssh/authorized_keys', member.shell(KEY), user="hpcuser")
    site_file = member.path(f"{CONFIG}/90-condor-hooks-bridge.conf")
    own = "".join(f"CONDOR_HOOKS_SITE_HPC_{name} = {value}\n" for name, value in SITE.items())
    site_file.write_text(re.sub(r"(?m)^#(?=CONDOR)", "", site_file.read_text()) + own)
    assert re.search(r"ok +HPC directory", member.run("condor-hooks", "check"))
    member.run("condor_reconfig")
    job = idle.submit("hostname -s", site="T3_XX_HPC")
    job.wait()
    assert job.read() == "login\n"

    assert "`condor-hooks drain HPC`" in member.attempt("condor-hooks", "uninstall", "bridge", "execute").stderr
    member.run("condor-hooks", "drain", "HPC")
    wait_for("the drain", lambda: not member.attempt("condor-hooks", "uninstall", "--dry-run", "bridge").returncode)
    member.run("condor-hooks", "uninstall", "bridge", "execute")
    assert [path.name for path in member.path(CONFIG).glob("*hooks*")] == [site_file.name]
    assert not member.path("/opt/condor-hooks/libexec/condor-hooks").exists()


@pytest.mark.both_series
def test_htcondor_takes_all_roles_on_one_host_and_check_finds_what_a_later_file_undoes(host):
    roles = [name for name in ROLES if name != "xrootd"]  # whose check needs it running
    host.run("condor-hooks", "install", *roles)
    try:
        assert f"roles: {', '.join(roles)};" in host.run("condor-hooks", "check")
        knobs = [name for role in roles for name in ROLES[role].additions] + ["STARTD_CRON_JOBLIST"]
        with extra_file(host, f"{CONFIG}/99-late.conf", "".join(f"{name} = ours\n" for name in knobs), 0o644):
            said = host.attempt("condor-hooks", "check").stderr
        assert {*re.findall(r"(\w+) = 'ours' has replaced", said)} == {*knobs}
    finally:
        host.run("condor-hooks", "uninstall", *roles)
    assert not any(host.path(CONFIG).glob("*hooks*"))


def test_a_ce_gets_its_routes_in_its_own_configuration_and_check_reads_them_there(host):
    folder = "/etc/condor-ce/config.d"
    host.write("/etc/condor-ce/condor_config", f"include : /etc/condor/condor_config\nLOCAL_CONFIG_DIR = {folder}\n")
    host.write(f"{folder}/02-router.conf", "JOB_ROUTER_SCHEDD2_NAME = batch\n")
    try:
        host.run("condor-hooks", "install", "ce")
        host.run("sed", "-i", "s/^#CONDOR/CONDOR/", f"{folder}/90-condor-hooks-ce.conf")
        assert re.match(
            r"FAIL +CE routes .*run `condor-hooks routes render`", host.attempt("condor-hooks", "check").stderr
        )
        host.shell("CONDOR_CONFIG=/etc/condor-ce/condor_config condor-hooks routes render")
        assert re.search(r"ok +CE routes +arm\n", host.run("condor-hooks", "check"))
        assert "it stays in force" in host.run("condor-hooks", "uninstall", "ce")
    finally:
        host.run("rm", "-r", "/etc/condor-ce")


def test_the_rpms_hold_what_the_command_installs(host):
    host.write("/srv/dist/condor-hooks.spec", (wheels.TOP / "packaging/condor-hooks.spec").read_text())
    # Debian has neither EL's macro for Python's folder nor the packages' names.
    host.shell(
        "cd /srv/dist; rpmbuild -bb --quiet --nodeps -D '_topdir /srv/dist/rpm' -D '_sourcedir /srv/dist' "
        "-D 'python3_sitelib /usr/lib/python3.9/site-packages' condor-hooks.spec\n"
        "rpm --install --nodeps --root /srv/dist/root rpm/RPMS/noarch/*.rpm"
    )
    rpm, roles = ["rpm", "--root", "/srv/dist/root", "--query"], [name for name in ROLES if name != "pilot"]
    for role in (ROLES[name] for name in roles):
        listed = host.run(*rpm, "--queryformat", r"[%{BASENAMES} %{FILEFLAGS:fflags}\n]", f"condor-hooks-{role.name}")
        names = [role.drop_in, *role.other_drop_ins, *[f"90-condor-hooks-{role.name}.conf"] * bool(role.site_file)]
        assert sorted(listed.splitlines()) == sorted(f"{name} cn" for name in names)  # %config(noreplace)

    host.write("/srv/dist/root/etc/condor-ce/condor_config", "")
    command = [
        "env",
        "PYTHONPATH=/srv/dist/root/usr/lib/python3.9/site-packages",
        "/srv/dist/root/usr/bin/condor-hooks",
    ]
    assert host.run(*command, "install", "--root=/srv/dist/root", "--prefix=/usr", *roles) == "Nothing to change.\n"
