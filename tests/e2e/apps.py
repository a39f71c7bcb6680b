"""Programs that Debian lacks, from conda-forge, where the supercomputer's hosts see them."""

import shutil
import subprocess

from condor_hooks.testbed import conda
from condor_hooks.testbed.rig import apps
from condor_hooks.testbed.root import locked

SPECS = {
    "python-oldest": "python=3.6",
    "python-minimum": "python=3.9",
    "python-newest": "python",
    "apptainer": "apptainer",
}
MAKE_IMAGE = (
    'mkdir -p "$1"/{bin,etc,tmp,proc,dev,sys,var/tmp}; cp /usr/bin/busybox "$1/bin/"; echo "$2" >"$1/which"\n'
    'touch "$1"/etc/{passwd,group}; for tool in sh cat sleep; do ln -f "$1/bin/busybox" "$1/bin/$tool"; done'
)


def install(name):
    """Return the program's bin folder."""
    prefix = conda.install(name, SPECS[name])
    with locked(apps() / "lock"):
        if name.startswith("python") and not (prefix / "compiled").exists():
            _compile(prefix)
            (prefix / "compiled").touch()
    return prefix / "bin"


def _compile(prefix):
    """The package's bytecode can be stale, and hosts cannot write here, so each agent would compile the library."""
    (library,) = {path.parent.resolve() for path in prefix.glob("lib/python3*/os.py")}
    unused = "/(tests?|site-packages|idlelib|lib2to3|tkinter|turtledemo)/"
    subprocess.run([prefix / "bin/python3", "-I", "-m", "compileall", "-q", "-x", unused, library], check=True)


def lend(host, name):
    """Give a host of the grid site its own copy of an installed program."""
    shutil.copytree(apps() / name, host.path(apps() / name), symlinks=True)


def copy_htcondor(pool):
    """Put HTCondor's starter and chirp client on the shared filesystem, as a site might. Returns their folder."""
    folder = "/gpfs/htcondor"
    if not pool.login.path(folder).exists():
        programs = ["/usr/sbin/condor_starter", "/usr/libexec/condor/condor_chirp"]
        libraries = pool.ap.shell("dpkg -L condor | grep -E '/lib(condor|classad)[^/]*[.]so'").split()
        pool.login.path(f"{folder}/lib").mkdir(parents=True)
        for path in pool.ap.run("realpath", *programs, *libraries).split():
            shutil.copy(pool.ap.path(path), pool.login.path(f"{folder}/lib"))
        pool.login.run("ldconfig", "-n", f"{folder}/lib")
        for name in (path.rpartition("/")[2] for path in programs):
            wrapper = f'#!/bin/sh\nLD_LIBRARY_PATH={folder}/lib exec {folder}/lib/{name} "$@"\n'
            pool.login.write(f"{folder}/{name}", wrapper, 0o755)
    return folder
