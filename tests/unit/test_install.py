"""`condor-hooks install` below a root, which needs neither HTCondor nor any privilege."""

import configparser
import json
import os
import re
from pathlib import Path

import pytest

import condor_hooks
from condor_hooks.check import DOUBTFUL, FAILED, GOOD, host
from condor_hooks.cli import main
from condor_hooks.condor import config, knobs
from condor_hooks.install import declarations, reference, stamp
from condor_hooks.install.roles import DROP_INS, ROLES, SHARE
from condor_hooks.routing import settings as routing

TOP = Path(__file__).parents[2]
CONFIG = "etc/condor/config.d/"
DROP_IN, SITE_FILE = CONFIG + "50-condor-hooks-scp.conf", CONFIG + "90-condor-hooks-execute.conf"
PLUGIN = "opt/hooks/libexec/condor-hooks/scp_plugin"


class Root:
    def __init__(self, path, capsys):
        self.path, self._capsys = path, capsys

    def __truediv__(self, name):
        return self.path / name

    def run(self, verb, *words, status=0):
        assert main([verb, "--root", str(self.path), "--prefix", "/opt/hooks", *words]) == status
        return "".join(self._capsys.readouterr()).replace(f"{self.path}/", "").splitlines()

    def files(self):
        found = (path for path in self.path.rglob("*") if path.is_file())
        return {str(path.relative_to(self.path)): (path.read_text(), path.stat().st_ino) for path in found}


@pytest.fixture
def root(tmp_path, capsys):
    return Root(tmp_path, capsys)


def from_an_older_version(name, text):
    return stamp.stamped(Path(name).name, text).replace(condor_hooks.__version__, "0.0.1")


def test_every_shipped_drop_in_program_and_monitoring_file_belongs_to_a_role():
    others = [path for path in SHARE.glob("*/*") if path.is_file() and path.suffix != ".conf"]  # a template
    shipped = {path.name for path in (*DROP_INS.iterdir(), *others)}
    assert {name for role in ROLES.values() for name in role.file_names} == shipped


def test_every_path_that_a_drop_in_names_is_installed(root):
    root.run("install", *ROLES)
    text = "".join(path.read_text() for path in (root / CONFIG).iterdir())
    paths = set(re.findall(r"^\w+ = .*?/(opt/hooks/[\w./-]+)", text, re.MULTILINE))
    assert "/usr/local" not in text
    assert {PLUGIN, os.path.dirname(PLUGIN)} < paths
    assert {path for path in paths if not (root / path).exists()} == {"opt/hooks/bin/condor-hooks"}


def test_a_second_run_and_a_dry_run_change_nothing(root):
    assert root.run("install", "execute", "--dry-run") == [f"would create {n}" for n in (PLUGIN, DROP_IN, SITE_FILE)]
    assert not any(root.path.iterdir())
    assert root.run("install", "execute") == [f"created {name}" for name in (PLUGIN, DROP_IN, SITE_FILE)]
    before = root.files()
    assert root.run("install", "execute") == root.run("install") == ["Nothing to change."]
    assert len(root.run("uninstall", "execute", "--dry-run")) == 3
    assert root.files() == before


def test_jobs_can_run_the_programs_whatever_the_umask(root):
    umask = os.umask(0o077)
    try:
        root.run("install", "execute")
    finally:
        os.umask(umask)
    modes = [(root / name).stat().st_mode & 0o777 for name in ("opt", PLUGIN, DROP_IN, SITE_FILE)]
    assert modes == [0o755, 0o755, 0o644, 0o644]


def test_an_upgrade_replaces_old_files_removes_retired_ones_and_leaves_the_sites(root):
    root.run("install", "execute")
    current, retired = (root / DROP_IN).read_text(), CONFIG + "50-condor-hooks-gone.conf"
    for name in (DROP_IN, retired):
        (root / name).write_text(from_an_older_version(name, "OLD = 1\n"))
    (root / CONFIG / "60-our-copy.conf").write_text(from_an_older_version(DROP_IN, "OLD = 1\n"))
    (root / SITE_FILE).unlink()
    assert root.run("install") == [f"updated {DROP_IN}", f"removed {retired}"]
    assert (root / DROP_IN).read_text() == current


@pytest.mark.parametrize("edit", [lambda text: text + "A = 1\n", lambda text: "A = 1\n" + text])
def test_edits_survive_an_install_and_an_uninstall(root, edit):
    root.run("install", "execute")
    for name in (PLUGIN, SITE_FILE):
        (root / name).write_text(edit((root / name).read_text()))
    edited = {name: file for name, file in root.files().items() if name != DROP_IN}
    assert root.run("install", "execute") == [f"kept {PLUGIN}: it has been edited", "Nothing to change."]
    assert root.run("uninstall", "execute")[0] == f"removed {DROP_IN}"
    assert root.files() == edited


@pytest.mark.parametrize("text", ["MINE = 1\n", from_an_older_version(DROP_IN, "OLD = 1\n") + "MINE = 1\n"])
def test_an_edited_file_that_is_out_of_date_is_kept_and_fails_the_command(root, text):
    (root / CONFIG).mkdir(parents=True)
    (root / DROP_IN).write_text(text)
    said = root.run("install", "execute", "pilot", status=1)[-1]
    assert said.startswith(f"condor-hooks: not updated: {DROP_IN}. Move") and said.endswith("install execute`")
    assert (root / DROP_IN).read_text() == text and (root / PLUGIN).exists()


@pytest.mark.parametrize(("edit", "advice"), [("", "run"), ("MINE = 1\n", "move your changes")])
def test_the_check_does_not_send_an_edited_file_to_an_install_that_would_keep_it(tmp_path, edit, advice):
    path = tmp_path / Path(DROP_IN).name
    path.write_text(from_an_older_version(DROP_IN, "OLD = 1\n") + edit)
    (finding,) = host.files({}, [str(path)], [])
    assert finding.verdict == FAILED and re.search(f"0.0.1: {advice}.* `condor-hooks install execute`", finding.text)


def test_a_path_may_start_with_two_slashes(root):
    assert f"created {DROP_IN}" in root.run("install", "execute", "--config-dir", f"//{CONFIG}")


def test_a_link_is_neither_followed_nor_replaced(root):
    (root / CONFIG).mkdir(parents=True)
    (root / DROP_IN).symlink_to(root / "elsewhere")
    root.run("install", "execute", status=1)
    assert (root / DROP_IN).is_symlink() and not (root / "elsewhere").exists()


def test_a_drop_in_that_was_copied_by_hand_is_taken_over(root):
    (root / CONFIG).mkdir(parents=True)
    (root / DROP_IN).write_text((TOP / DROP_IN).read_text())
    assert f"updated {DROP_IN}" in root.run("install")


def test_an_uninstall_leaves_what_other_roles_need_and_at_last_nothing(root):
    root.run("install", "bridge")
    alone = root.files()
    root.run("install", *ROLES)
    root.run("uninstall", *(name for name in ROLES if name != "bridge"))
    assert root.files() == alone
    root.run("uninstall", "bridge")
    assert not root.files()


def test_a_program_that_the_configuration_still_names_is_not_removed(root):
    root.run("install", "execute")
    (root / CONFIG / "zz.conf").write_text(f"FILETRANSFER_PLUGINS = /{PLUGIN}\n")
    before = root.files()
    assert f"zz.conf still uses /{PLUGIN}" in root.run("uninstall", "execute", status=1)[0]
    assert root.files() == before


def test_the_dashboard_is_still_json_and_an_edit_of_it_is_kept(root):
    root.run("install", "bridge")
    name = "opt/hooks/share/condor-hooks/dashboard.json"
    text = (root / name).read_text()
    assert json.loads(text)["panels"] == json.loads((TOP / "monitoring/dashboard.json").read_text())["panels"]
    (root / name).write_text(text.replace('"title": "', '"title": "Our '))
    assert f"kept {name}: it has been edited" in root.run("install")


def test_an_uninstall_says_that_rendered_routes_stay_in_force(root):
    root.run("install", "ce")
    (root / CONFIG / "zz-condor-hooks-routes.conf").write_text("JOB_ROUTER_ROUTE_NAMES = arm\n")
    assert root.run("uninstall", "ce")[-1].endswith("routes.conf: it stays in force until you remove it")


@pytest.mark.parametrize("options", [(), ("--config-dir", "/etc/condor-ce/config.d")])
def test_the_program_that_a_ce_has_given_its_batch_schedd_is_not_removed(root, options):
    (root / CONFIG).mkdir(parents=True)
    (root / "etc/condor-ce").mkdir()
    (root / "etc/condor-ce/condor_config").touch()
    root.run("install", "ce", *options)
    program = "/opt/hooks/libexec/condor-hooks/peer_gridmanager"
    rendered = root / routing.load({"LOCAL_CONFIG_DIR": "/d"}).pool_drop_in.lstrip("/")
    rendered.write_text(f"if true\n    SCHEDD.GRIDMANAGER = {program}\nendif\n")
    before = root.files()
    assert f"pool.conf still uses {program}: move" in root.run("uninstall", "ce", *options, status=1)[0]
    assert root.files() == before
    rendered.unlink()
    root.run("uninstall", "ce", *options)
    assert [*root.files()] == ["etc/condor-ce/condor_config"]


def test_the_routes_go_to_an_htcondor_ce_where_there_is_one(root):
    (root / "etc/condor-ce").mkdir(parents=True)
    (root / "etc/condor-ce/condor_config").touch()
    root.run("install", "CE,", "Access", "Point")
    assert (root / "etc/condor-ce/config.d" / ROLES["ce"].drop_in).exists()
    assert (root / CONFIG / ROLES["access-point"].drop_in).exists()


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["brigde"], "there is no role 'brigde': choose from bridge, ce"),
        ([], "no role is installed in etc/condor/config.d: name some of bridge"),
        (["bridge", "--prefix", "/opt/my $(tools)"], "HTCondor cannot run '/opt/my $(tools)/bin/condor-hooks'"),
        (["bridge", "--config-dir", "config.d"], "--config-dir 'config.d': expected an absolute path"),
    ],
)
def test_a_wrong_command_line_is_refused_before_anything_is_written(root, words, complaint):
    (line,) = root.run("install", *words, status=1)
    assert complaint in line and not any(root.path.iterdir())


@pytest.mark.parametrize(
    ("version", "verdict"), [("23.0.28", FAILED), ("23.10.2", GOOD), ("25.14.1", GOOD), ("26.0.0", DOUBTFUL)]
)
def test_htcondors_versions_are_compared_as_numbers(version, verdict):
    assert host.judge_version(f"$CondorVersion: {version} 2025-01-31 $").verdict == verdict


def test_the_check_of_a_site_fails_on_a_host_that_is_no_bridge(monkeypatch, capsys):
    monkeypatch.setenv("CONDOR_CONFIG", "ONLY_ENV")
    monkeypatch.setattr(config, "read", lambda: {"FULL_HOSTNAME": "a.example", "START": "CondorHooksReroutedFrom"})
    monkeypatch.setattr(config, "sources", lambda: [str(DROP_INS / ROLES["pilot"].drop_in)])
    assert main(["check", "--knobs"]) == 0
    assert main(["check", "--knobs", "MN"]) == 1 and "the site 'MN' was not tried" in capsys.readouterr().err


def test_the_knob_reference_is_what_the_command_prints():
    assert (TOP / "docs/knobs.md").read_text() == reference.page(), "run: condor-hooks knobs >docs/knobs.md"


def test_the_reference_has_the_knobs_that_the_drop_ins_describe():
    declared = {name for group in declarations.groups() for name in knobs.names(group.settings, group.prefix)}
    text = "".join(path.read_text() for path in DROP_INS.iterdir())
    assert {*re.findall(r"^#(CONDOR_HOOKS_\S+) =", text, re.MULTILINE)} == declared


@pytest.mark.parametrize("typed", ['"arm, gpu"', "'arm' 'gpu'", "arm,gpu,"])
def test_the_list_of_routes_may_be_typed_as_any_other(typed):
    given = {"CONDOR_HOOKS_ROUTES": typed, "LOCAL_CONFIG_DIR": "/etc/condor/config.d"}
    given.update(CONDOR_HOOKS_ROUTE_ARM_ARCH="AArch64", CONDOR_HOOKS_ROUTE_GPU_GPU_MODEL='"A100"')
    assert [route.name for route in routing.load(given).routes] == ["arm", "gpu"]


def test_the_rpm_has_the_packages_version_and_requirements():
    spec, setup = (TOP / "packaging/condor-hooks.spec").read_text(), configparser.ConfigParser()
    setup.read(TOP / "setup.cfg")
    names = {"htcondor": "condor", "prometheus-client": "prometheus_client"}
    wanted = [line.split(">=") for line in setup["options"]["install_requires"].split()]
    assert re.findall(r"^Requires: +python3-(\S+) >= (\S+)", spec, re.M) == [(names.get(n, n), v) for n, v in wanted]
    assert re.findall(r"^Version: +(\S+)", spec, re.M) == [condor_hooks.__version__]


def test_each_message_in_the_troubleshooting_page_is_one_that_the_code_has():
    source = "".join(path.read_text() for path in (TOP / "condor_hooks").rglob("*.py"))
    quoted = re.findall(r'"([^"\n]+)"', (TOP / "docs/troubleshooting.md").read_text())
    assert quoted and [text for text in quoted if text not in source] == []
