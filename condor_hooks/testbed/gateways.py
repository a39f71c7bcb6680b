"""The hosts `ce` and `peer`. Each is a gateway: a CE with its job router, and a batch pool behind it.

A rig comes up without their daemons, since few of its users need them.
"""

from __future__ import annotations

import json
import os
import secrets
import shutil
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from condor_hooks.common.errors import Error
from condor_hooks.testbed import boot
from condor_hooks.testbed.host import Host, wait_for
from condor_hooks.testbed.pool import Ad
from condor_hooks.testbed.rig import Rig

VO, OTHER_VO, SITES = ISSUERS = [f"https://{name}.testbed.test" for name in ("vo", "other-vo", "sites")]
SCOPES = "compute.create compute.read compute.modify compute.cancel"
BATCH = ("env", "CONDOR_CONFIG=/etc/condor-batch/condor_config")
ROUTER_LOG = "/var/log/condor/JobRouterLog"
HTCONDOR_CE = "/opt/htcondor-ce"
_STARTDS = {"ce": 5, "peer": 1}
_CREDENTIALS = "/etc/grid-security"


@dataclass(frozen=True)
class Gateway:
    host: Host

    @property
    def name(self) -> str:
        return f"{self.host.name}.testbed.test"

    def token(self, issuer: str = VO, groups: Sequence[str] = (), lifetime: int = 3600, **claims: str) -> str:
        """A signed token for this CE."""
        now = int(time.time())
        payload = {"iss": issuer, "sub": "factory", "aud": f"{self.name}:9619", "scope": SCOPES, "wlcg.ver": "1.0"}
        times = {"iat": now - 7200, "nbf": now - 7200, "exp": now + lifetime}
        more = {"jti": secrets.token_hex(8), **({"wlcg.groups": list(groups)} if groups else {}), **claims}
        return self.host.run("python3", "/opt/testbed/issuer.py", "sign", json.dumps({**payload, **times, **more}))

    def ads(self, *command: str) -> list[Ad]:
        text = self.host.run(*command, "-json")
        return list(json.loads(text, strict=False)) if text.strip() else []

    def router_log(self) -> str:
        log = self.host.path(ROUTER_LOG)
        return log.read_text(errors="replace") if log.exists() else ""

    def configure(self, knobs: str) -> None:
        """Replace the routes, as an administrator would, and wait until the router has taken them."""
        self.host.write("/etc/condor/config.d/60-routes.conf", knobs)
        self.host.run("condor-hooks", "routes", "render")
        before = self.router_log().count("Routes will be matched in this order")
        self.host.run(*BATCH, "condor_reconfig")
        self.host.run("condor_reconfig")
        wait_for("the router", lambda: self.router_log().count("Routes will be matched in this order") > before)

    def is_ready(self) -> bool:
        def count(*command: str) -> int:
            return len(self.host.attempt(*command, "-af", "Name").stdout.split())

        schedds = count("condor_status", "-schedd") and count(*BATCH, "condor_status", "-schedd")
        return (
            bool(schedds) and count(*BATCH, "condor_status", "-const", "PartitionableSlot") == _STARTDS[self.host.name]
        )


def htcondor_ce() -> Path | None:
    """A checkout of HTCondor-CE, whose own files then take the place of the testbed's model of them."""
    given = os.environ.get("CONDOR_HOOKS_HTCONDOR_CE")
    if given and not Path(given, "config/01-ce-router-defaults.conf").exists():
        raise Error(f"CONDOR_HOOKS_HTCONDOR_CE = {given!r}: expected a checkout of HTCondor-CE")
    return Path(given) if given else None


def start(rig: Rig, progress: Callable[[str], None] = lambda step: None) -> list[Gateway]:
    """Start `ce` and `peer` with empty queues and their first routes, unless they run."""
    gateways = [Gateway(rig[name]) for name in _STARTDS]
    ce, peer = (gateway.host for gateway in gateways)
    if not peer.path(f"{_CREDENTIALS}/issuer.key").exists():
        _step(ce, "credentials")
        shutil.copytree(ce.path(_CREDENTIALS), peer.path(_CREDENTIALS), dirs_exist_ok=True)
    if stopped := [host for host in (ce, peer) if not host.pids("^condor_master")]:
        progress("Starting the gateways " + " and ".join(host.name for host in stopped))
        with ThreadPoolExecutor() as threads:
            list(threads.map(_start, stopped))
    for gateway in gateways:
        wait_for(f"the pools of {gateway.host.name}", gateway.is_ready, timeout=90)
    return gateways


def use_slurm(gateway: Gateway, routes: str) -> None:
    """Put a Slurm behind this CE, in the place of its batch pool, until the gateways are stopped."""
    host = gateway.host
    _stop(host)
    _step(host, "slurm")
    wait_for("Slurm's nodes", lambda: set(host.attempt("sinfo", "-h", "-o", "%t").stdout.split()) == {"idle"})
    host.write("/etc/condor/config.d/60-routes.conf", routes)
    host.run("condor-hooks", "routes", "render")
    host.run("condor_master")
    wait_for("the CE", lambda: host.attempt("condor_status", "-schedd", "-af", "Name").stdout)


def stop(rig: Rig) -> None:
    with ThreadPoolExecutor() as threads:
        list(threads.map(_stop, (rig[name] for name in _STARTDS)))


def _stop(host: Host) -> None:
    host.kill("QUIT", host.pids("^condor_master"))
    host.kill("TERM", host.pids(r"^slurm(ctl)?d\b"))
    wait_for(f"{host.name} to stop", lambda: not host.pids(r"^(\S*/)?condor_|^slurm(ctl)?d\b"))


def _start(host: Host) -> None:
    if not host.path("/usr/local/bin/condor-hooks").exists():
        boot.install_product(host)
    for program in ("token_plugin", "peer_cron", "peer_gridmanager"):
        text = (boot.PACKAGE / "share/job_router_routes" / program).read_text()
        host.write(f"/usr/local/libexec/condor-hooks/{program}", text, 0o755)
    _step(host, "install", *ISSUERS)
    if checkout := htcondor_ce():
        shutil.copytree(checkout / "config", host.path(f"{HTCONDOR_CE}/config"), dirs_exist_ok=True)
        shutil.copy(checkout / "src/condor_ce_router_defaults", host.path(HTCONDOR_CE))
        _step(host, "real", HTCONDOR_CE)
    _step(host, "start")


def _step(host: Host, *arguments: str) -> None:
    host.run("bash", "/opt/testbed/gateway.sh", *arguments)
