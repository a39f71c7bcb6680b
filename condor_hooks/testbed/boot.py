"""Turns freshly created hosts into a grid site and a supercomputer."""

from __future__ import annotations

import json
import secrets
import shutil
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import condor_hooks
from condor_hooks.common.errors import Error
from condor_hooks.testbed import grid_storage, services
from condor_hooks.testbed.host import Host, wait_for

FILES = Path(__file__).parent / "files"
PACKAGE = Path(condor_hooks.__file__).parent
DROP_INS = PACKAGE / "share/etc/condor/config.d"
NODES = ("cn1", "cn2")
CONNECTED_NODE = "cn3"
# Two networks that nothing routes between. Only the login host and the connected node are on both.
ADDRESSES = {
    "ap": {"site": "10.77.1.10"},
    "bridge": {"site": "10.77.1.20"},
    "storage": {"site": "10.77.1.50"},
    "ce": {"site": "10.77.1.60"},
    "peer": {"site": "10.77.1.61"},
    "conditions": {"site": "10.77.1.70"},
    "kube": {"site": "10.77.1.80"},
    "login": {"site": "10.77.1.30", "hpc": "10.77.2.30"},
    "cn1": {"hpc": "10.77.2.41"},
    "cn2": {"hpc": "10.77.2.42"},
    "cn3": {"site": "10.77.1.43", "hpc": "10.77.2.43"},
}


def boot(hosts: Mapping[str, Host], series: int, progress: Callable[[str], None]) -> None:
    ap, bridge, login = hosts["ap"], hosts["bridge"], hosts["login"]
    version = ap.run("condor_version").split()[1]
    if not version.startswith(f"{series}."):
        raise Error(f"asked for HTCondor {series}, but Debian's package is now {version}")
    for host in hosts.values():
        host.write("/etc/hosts", _hosts_file(host.name))
        host.write("/etc/resolv.conf", "")
        host.write("/etc/nsswitch.conf", "passwd: files\ngroup: files\nshadow: files\nhosts: files\n")
        shutil.copytree(FILES, host.path("/opt/testbed"))

    progress(f"Starting HTCondor {version}, Slurm and sshd")
    munge_key, signing_key = secrets.token_hex(32), secrets.token_hex(32)
    for role in ("collector", "scp"):
        _drop_in(ap, role)
    install_product(ap)
    with ThreadPoolExecutor() as threads:
        started = [
            threads.submit(_step, ap, "ap", signing_key),
            threads.submit(_step, hosts["storage"], "storage"),
            threads.submit(_step, login, "login", munge_key),
            *(threads.submit(_step, hosts[name], "node", munge_key) for name in NODES),
            threads.submit(_step, hosts[CONNECTED_NODE], "connected", munge_key),
        ]
        grid = threads.submit(_start_grid_storage, hosts["storage"], started[1])
        install_product(bridge)
        _drop_in(bridge, "bridge")
        services.start(hosts)
        token, storage_key, host_key, *_ = (step.result() for step in started)

    progress("Starting the bridge from its drop-ins")
    client_key = _step(bridge, "bridge", token, host_key, signing_key, storage_key)
    login.shell('echo "$1" >>.ssh/authorized_keys', client_key, user="hpcuser")
    with bridge.path("/etc/condor/hpc/known_hosts").open("a") as known_hosts:
        known_hosts.write(f"ap {_step(ap, 'export', client_key)}\n")
    bridge.run("condor_master")
    grid_storage.trust(hosts["storage"], (ap, bridge))
    bridge.shell('install -o condor -g condor -m 600 <(echo "$1") "$2"', grid.result(), grid_storage.SITE_TOKEN)
    ap.write("/etc/ssh/ssh_known_hosts", f"storage,storage.testbed.test {storage_key}\n")
    keys = ap.path("/home/alice/.ssh/id_ed25519.pub"), bridge.path("/etc/condor/hpc/storage_key.pub")
    hosts["storage"].write("/etc/ssh/authorized_keys", "".join(key.read_text() for key in keys))

    progress("Waiting for the bridge to see the pool and Slurm")
    try:
        wait_for("the pool", lambda: _pool_is_ready(ap, bridge))
    except Error as error:
        logs = bridge.attempt("sh", "-c", "tail -n 15 /var/log/condor/CondorHooks*Log").stdout
        raise Error(f"{error}\n{logs}") from None


def _start_grid_storage(storage: Host, booted: Future[str]) -> str:
    """Returns the site's token."""
    booted.result()
    for action in ("install", "start"):
        grid_storage.control(storage, action)
    return grid_storage.token(storage, "storage.read:/ storage.create:/ storage.modify:/")


def _step(host: Host, role: str, *arguments: str) -> str:
    return host.run("bash", "/opt/testbed/boot.sh", role, *arguments).strip()


def _hosts_file(viewer: str) -> str:
    lines = ["127.0.0.1 localhost"]
    for name, links in ADDRESSES.items():
        shared = [address for network, address in links.items() if network in ADDRESSES[viewer]]
        lines.append(f"{(shared or list(links.values()))[-1]} {name}.testbed.test {name}")
    return "\n".join(lines) + "\n"


def _drop_in(host: Host, role: str) -> None:
    name = f"50-condor-hooks-{role}.conf"
    host.write(f"/etc/condor/config.d/{name}", (DROP_INS / name).read_text())


def install_product(host: Host) -> None:
    """Do what `pip install` would, without a network."""
    packages = host.run("python3", "-c", "import site; print(site.getsitepackages()[0])").strip()
    target = f"{packages}/condor_hooks"
    shutil.copytree(PACKAGE, host.path(target), ignore=shutil.ignore_patterns("__pycache__"))
    host.shell('chmod -R a+rX,go-w "$1"; python3 -m compileall -q "$1"', target)
    host.write("/usr/local/bin/condor-hooks", '#!/bin/sh\nexec python3 -m condor_hooks "$@"\n', 0o755)
    host.shell('install -D -t /usr/local/libexec/condor-hooks "$1"/share/file_transfer_plugins/*', target)


def _pool_is_ready(ap: Host, bridge: Host) -> bool:
    if not all(ap.attempt("condor_status", kind, "-af", "Name").stdout for kind in ("-startd", "-schedd")):
        return False
    (status,) = json.loads(bridge.run("condor-hooks", "status", "--json"))
    return not status["problem"] and status["node_types"][0]["note"] == "0 idle jobs match"
