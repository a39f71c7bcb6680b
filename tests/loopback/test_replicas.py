"""Replicas and mirrors with a real HTTP server, real rsync and the fake cvmfs_preload: keys, servers and purges."""

import functools
import http.server
import shutil
import subprocess
import threading
from pathlib import Path

import pytest
from cvmfs_server import Server, key_pair

from condor_hooks.condor.knobs import load_alone
from condor_hooks.services import checks, preload
from condor_hooks.services.commands import CopyCommands
from condor_hooks.services.mirror import Mirror
from condor_hooks.services.replica import Replica
from condor_hooks.services.scheduler import CopyScheduler
from condor_hooks.services.settings import Mirrored, ServiceSettings

NAME = "sw.example.org"
FILES = {"setup": "one\n", "lib/a": "a\n", "bin/b": "b\n"}


class Handler(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        if not self.path.startswith("/moved/"):
            return super().do_GET()
        self.send_response(302)
        self.send_header("Location", self.path.removeprefix("/moved"))
        return self.end_headers()

    def log_message(self, *_):
        pass


class Site:
    def __init__(self, folder, url):
        self.folder, self.url, self.server = folder, url, Server(folder / "www", NAME)
        self.server.publish(1, FILES)
        self.key = folder / "site.pub"
        self.key.write_text(self.server.public_key)
        self.program = folder / "cvmfs_preload"
        shutil.copy(Path(__file__).parent.parent / "e2e/fakes/cvmfs_preload.py", self.program)
        self.replica, self.stored = folder / "shared" / NAME, {}
        (folder / "cache").mkdir()

    def knobs(self, options=None, url=None, mounted=False):
        values = {
            "CVMFS_REPOSITORIES": f"{url or self.url}/{NAME}",
            "CVMFS_CACHE": str(self.folder / ("shared" if mounted else "cache")),
            "CVMFS_CACHE_MOUNTED": str(mounted),
            "CVMFS_PRELOAD": f"{self.program} {f'-k {self.key}' if options is None else options}",
        }
        return load_alone(ServiceSettings, "", values)

    def scheduler(self, knobs):
        commands = CopyCommands("T", None, None, threading.Lock())
        source = Replica(knobs.cvmfs_repositories[0], knobs, str(self.replica.parent), self.folder, commands)
        scheduler = CopyScheduler("T", [source], self.stored, commands, 60)
        scheduler.refresh(NAME)
        return scheduler

    def objects(self):
        return {str(path.relative_to(self.replica)) for path in self.replica.glob("??/*")}


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setattr(preload, "KEYS", str(tmp_path / "keys"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(Handler, directory=tmp_path / "www")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield Site(tmp_path, f"http://127.0.0.1:{server.server_port}")
        server.shutdown()


@pytest.mark.parametrize(
    ("case", "by_check", "by_program"),
    [
        ("right", None, None),
        ("installed key", None, None),
        ("stratum 1", "name the Stratum 0", "not a CernVM-FS server for replication"),
        ("redirect", "does not follow", "Failed to contact"),
        ("no key", "has only CERN's keys", "bad whitelist"),
        ("missing key", "cannot read the key file", "failed to initialize CVMFS signatures"),
        ("other key", "has signed", "bad whitelist"),
        ("empty folder", "ends in .pub", "bad whitelist"),
        ("expired", "has expired", "bad whitelist"),
        ("unknown option", "option -z not recognized", "invalid option"),
    ],
)
def test_check_refuses_what_cvmfs_preload_refuses(site, case, by_check, by_program):
    options = {"no key": "", "installed key": "", "missing key": f"-k {site.key}:/none", "unknown option": "-z"}
    options["empty folder"] = f"-k {site.folder}/cache"
    if case == "installed key":
        (site.folder / "keys/example.org").mkdir(parents=True)
        shutil.copy(site.key, site.folder / "keys/example.org")
    elif case == "stratum 1":
        (site.server.folder / ".cvmfs_master_replica").unlink()
    elif case == "other key":
        site.key.write_text(key_pair("other")[1])
    elif case == "expired":
        site.server.sign("20200201000000")
    knobs = site.knobs(options.get(case), f"{site.url}/moved" if case == "redirect" else None)
    problems, errors = [problem for _, problem in checks.problems(knobs)], site.scheduler(knobs).errors
    if by_check:
        assert len(problems) == 1 and by_check in problems[0] and by_program in errors[NAME]
    else:
        assert not (problems or errors)


PURGES = {
    "an object": "rm {object}",
    "an object and empty folders": "rm {object}; find . -type d -empty -delete",
    "the breadcrumb": "rm cvmfschecksum.*",
    "all files": "find . -type f -delete",
    "everything": "rm -r $PWD",
}


@pytest.mark.parametrize("where", ["shared", "mounted", "both"])
@pytest.mark.parametrize("purge", PURGES)
def test_a_purged_replica_is_withheld_until_it_is_whole_again(site, purge, where):
    scheduler = site.scheduler(site.knobs(mounted=where == "mounted"))
    whole = site.objects()
    script = PURGES[purge].format(object=site.server.path_in_cache("a\n"))
    for folder in [site.replica, *([site.folder / "cache" / NAME] if where == "both" else [])]:
        subprocess.run(["sh", "-ec", script], cwd=folder, check=True)
    site.server.folder.rename(site.folder / "down")
    scheduler.refresh(NAME)
    assert bool(scheduler.copies()) == (where == "shared")  # The bridge's own cache is enough for a repair.

    (site.folder / "down").rename(site.server.folder)
    scheduler = site.scheduler(site.knobs(mounted=where == "mounted"))  # as after a restart
    assert not scheduler.errors and scheduler.copies() and site.objects() == whole
    assert (site.replica / f"cvmfschecksum.{NAME}").exists()


@pytest.mark.parametrize("mounted", [False, True])
def test_neither_an_update_nor_a_purge_of_empty_folders_is_damage(site, mounted, caplog):
    scheduler = site.scheduler(site.knobs(mounted=mounted))
    site.server.publish(2, {**FILES, "lib/new": "new\n", "bin/late": "late\n"}, lacking="bin/late")
    for _ in range(2):
        subprocess.run(["find", site.replica, "-type", "d", "-empty", "-delete"], check=True)
        scheduler.refresh(NAME)
        assert "404" in scheduler.errors[NAME] and scheduler.copies()[NAME].version == "1"
    site.server.store("late\n")
    for _ in range(2):
        scheduler.refresh(NAME)
    assert scheduler.copies()[NAME].version == "2" and "are gone" not in caplog.text
    assert site.server.path_in_cache("late\n") in site.objects()


@pytest.mark.parametrize("gone", ["sub/a", "link", "empty"])
def test_a_purged_mirror_is_noticed_between_updates_and_withheld_while_its_source_is_away(tmp_path, gone):
    subprocess.run("mkdir -p db/sub db/empty; echo 1 >db/sub/a; ln -s sub db/link", shell=True, cwd=tmp_path)
    commands = CopyCommands("T", None, None, threading.Lock())
    mirror = Mirror(Mirrored("db", str(tmp_path / "db")), str(tmp_path / "files"), 0, 60, commands)
    scheduler = CopyScheduler("T", [mirror], {}, commands, 3600)
    scheduler.refresh("db")
    assert scheduler.changed() == []
    subprocess.run(["rm", "-r", f"{scheduler.copies()['db'].path}/{gone}"], check=True)
    assert scheduler.changed() == ["db"]
    (tmp_path / "db").rename(tmp_path / "away")
    scheduler.refresh("db")
    assert not scheduler.copies() and scheduler.is_damaged("db")
    (tmp_path / "away").rename(tmp_path / "db")
    scheduler.refresh("db")
    assert scheduler.copies() and (tmp_path / "files/db" / gone).exists()
