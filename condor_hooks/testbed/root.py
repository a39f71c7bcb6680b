"""The Debian root that every host boots from, bootstrapped once and cached."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import shutil
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

from condor_hooks.common.errors import Error

SUITES = {23: "trixie", 25: "forky"}
TOOLS = ("mmdebstrap", "debian-archive-keyring", "uidmap")  # on the machine
PACKAGES = (
    "bubblewrap,busybox-static,condor,docker-registry,gcc,iproute2,libc6-dev,libfaketime,libpam-oath,lmod,"
    "mariadb-server-core,munge,"
    "nftables,openssh-client,openssh-server,openssl,procps,prometheus,promtool,python3,python3-jinja2,python3-jwt,"
    "python3-kubernetes,python3-paramiko,python3-pip,python3-prometheus-client,python3-pyotp,python3-requests,"
    "python3-setuptools,python3-venv,python3-websockets,python3-xrootd,rpm,rsync,slurm-client,slurmctld,slurmd,"
    "slurmdbd,squid,sshfs,strace,tini,xrootd-client,xrootd-scitokens-plugins,xrootd-server"
)


def cache() -> Path:
    return Path(os.environ.get("CONDOR_HOOKS_CACHE", "/var/cache/condor-hooks")).absolute()


def ensure_root(series: int, progress: Callable[[str], None]) -> Path:
    """Return the root that holds this HTCondor series, building it first if need be."""
    suite = SUITES[series]
    root = cache() / "roots" / f"{suite}-{hashlib.sha256(PACKAGES.encode()).hexdigest()[:8]}"
    with locked(root.with_suffix(".lock")):
        if not root.exists():
            ensure_tools(progress)
            progress(f"Bootstrapping Debian {suite} into {root} (once, about a minute)")
            _bootstrap(suite, root)
    return root


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def can_bootstrap() -> bool:
    keyrings = Path("/usr/share/keyrings").glob("debian-archive-keyring.*")
    return all(map(shutil.which, ("mmdebstrap", "newuidmap"))) and any(keyrings)


def ensure_tools(progress: Callable[[str], None]) -> None:
    with locked(cache() / "roots/tools.lock"):  # a second apt-get would fail, not wait
        if can_bootstrap():
            return
        if not shutil.which("apt-get"):
            raise Error("the testbed needs mmdebstrap and apt, which Debian and Ubuntu provide")
        progress("Installing mmdebstrap")
        # One unreachable third-party source fails the update, yet leaves the lists that matter.
        subprocess.run(["apt-get", "update", "-qq"], capture_output=True)
        _run(["apt-get", "install", "-qq", "-y", *TOOLS])


def _bootstrap(suite: str, root: Path) -> None:
    partial = root.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    # mmdebstrap ignores the machine's apt settings, and a caching mirror may depend on these.
    settings = _run(["apt-config", "dump"]).splitlines()
    inherited = ("Acquire::Check-Valid-Until ", "Acquire::Check-Date ", "Acquire::http::Proxy ")
    options = [f"--aptopt={line}" for line in settings if line.startswith(inherited)]
    options.append("--dpkgopt=force-unsafe-io")  # an interrupted root is thrown away, so dpkg need not sync
    # In a mount namespace of its own, an interrupted run leaves nothing mounted.
    command = ["unshare", "--mount", "mmdebstrap", "--variant=apt", f"--include={PACKAGES}"]
    _run([*command, *options, suite, str(partial)])
    partial.rename(root)


def _run(argv: list[str]) -> str:
    # HTCondor's bindings set CONDOR_CONFIG in this process, and its package would then make the wrong folders.
    env = {name: value for name, value in os.environ.items() if "CONDOR_" not in name.upper()}
    env["DEBIAN_FRONTEND"] = "noninteractive"
    done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, env=env)
    if done.returncode:
        hint = (
            "\nThis needs debian-archive-keyring 2023 or newer, as in Debian 12 and Ubuntu 24.04."
            if "NO_PUBKEY" in done.stderr
            else ""
        )
        raise Error(f"{' '.join(argv[:3])} failed:\n{done.stderr[-2000:].strip()}{hint}")
    return done.stdout
