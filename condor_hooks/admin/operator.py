"""What an operator can see of a site and do to it. None of it needs the daemon to be running."""

from __future__ import annotations

import contextlib
import json
import re
import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from condor_hooks.backends import BatchState
from condor_hooks.common.errors import Error
from condor_hooks.condor import config
from condor_hooks.config import access, accounts, loading
from condor_hooks.config.settings import PREFIX, Bridge, Site
from condor_hooks.provision import allowance
from condor_hooks.provision.decide import Plan, decide
from condor_hooks.provision.demand import kind_of
from condor_hooks.provision.operator_files import OperatorFiles
from condor_hooks.provision.records import RUNNING, Decision, LiveAllocation, ProvisionerStatus, Situation
from condor_hooks.services.attributes import of_services
from condor_hooks.workloads.connected import tokens

_KEPT_REVOCATIONS = 1000


def sites(name: str | None) -> list[Operator]:
    """That site, or all of them, under the knobs as they are on disk."""
    bridge = loading.load(config.read())
    if name is not None and name.upper() not in bridge.sites:
        raise Error(f"{name!r} is not in {PREFIX}SITES: choose from {', '.join(bridge.sites) or 'none'}")
    return [Operator(bridge, site) for site in bridge.hpc_sites.values() if name is None or site.id == name.upper()]


class Operator:
    def __init__(self, bridge: Bridge, site: Site) -> None:
        self.bridge, self.site = bridge, site
        self._desk, self._login = OperatorFiles(bridge.daemon_dir, site.id), access.login(bridge, site)

    def status(self) -> dict[str, Any]:
        status, site, now = self._desk.status(), self.site, time.time()
        situation, figures, runs = _situation(status), self._statistics(), self._daemon_runs()
        problem, need = status.problem if status else "", self._login.need if site.has_link else ""
        if not runs:
            problem = "the bridge daemon is not running"
        elif status is None:
            problem = "the provisioner has yet to finish its first cycle"
        return {
            "site": site.id,
            "bridge": self.bridge.bridge_name,
            "daemon_runs": runs,
            "order": self._desk.control().order,
            "problem": need or problem,
            "login_problem": need,
            "link_problem": figures.get("link_problem", ""),
            "slot_problem": figures.get("slot_problem", ""),
            "node_problems": figures.get("node_problems", {}),
            "shared_link": self._login.is_shared,
            "seconds_ago": round(now - situation.now),
            "core_hours": round(allowance.used(situation, site.limits.budget_period) / 3600, 2),
            "budget": site.limits.budget,
            "budget_period": site.limits.budget_period,
            "node_types": [
                {
                    "name": name,
                    "policy": one.policy,
                    "note": status.notes.get(name, "") if status else "",
                    "hindrance": situation.hindrances[name].reason if name in situation.hindrances else "",
                }
                for name, one in site.types.items()
            ],
            "allocations": [_describe(one, now) for one in situation.held],
            "links": self._links(figures.get("link_problem", "")),
            **{part: figures.get(part) for part in ("usage", "disk", "transfers", "services")},
        }

    def decisions(self) -> list[Decision]:
        status = self._desk.status()
        return status.decisions if status else []

    def preview(self) -> Plan:
        """What the next cycle would decide, from the daemon's last sight of the allocations and the queues now."""
        knobs, known = self.site.services, self._statistics().get("services")
        services = known["planned_attributes"] if known else of_services(dict.fromkeys(knobs.names, ""), knobs.defaults)
        status, queues, now = self._desk.status(), access.queues(self.site, lambda: services), time.time()
        situation = _situation(status)
        queues.specimens.update(status.specimens if status else {})
        demand = queues.look(now, {*map(kind_of, situation.held)}, set())
        situation = situation._replace(now=now, order=self._desk.control().order, slots=queues.slots())
        return decide(self.site.limits, self.site.types, situation, demand)

    def order(self, order: str) -> None:
        """Running also forgets a refused login and the allocations that have failed."""
        with self._as_condor():
            control = self._desk.control()._replace(order=order)
            if order == RUNNING:
                others = access.storage_logins(self.bridge, self.site).values()
                for login in (self._login, access.transfer_login(self.site, self._login), *others):
                    login.forgive()
                control = control._replace(resumed=time.time())
            self._desk.order(control)

    def log_in(self, host: str | None) -> bool:
        """Returns False if a person's link is there already. This process is HTCondor's user afterwards."""
        if not self.site.has_link:
            raise Error(f"the site {self.site.id} is reached without SSH")
        if host is not None and host not in self.site.login_hosts:
            raise Error(f"{host!r} is not in LOGIN_HOSTS: choose from {', '.join(self.site.login_hosts)}")
        if self._login.is_shared:
            return False
        with self._as_condor():
            self.bridge.links_dir.mkdir(exist_ok=True)
        accounts.become(accounts.check(self.bridge))
        self._login.attend(host or self.site.login_hosts[0])
        return True

    def log_out(self) -> None:
        if not self._login.is_shared:
            raise Error(f"no person is logged in to {self.site.id}")
        accounts.become(accounts.find(self.bridge))
        self._login.leave()

    def revoke(self, allocation: str) -> int:
        """Have the allocation ended and its token blocked. Returns how many startds left the pool."""
        held = {one.name: one.allocation for one in _situation(self._desk.status()).held}
        if not re.fullmatch(r"[0-9a-f]{8}", allocation):
            raise Error(f"{allocation!r} is not an allocation's name: `condor-hooks status` lists them")
        if not self.site.signing_key or (allocation in held and not held[allocation].connected):
            raise Error(f"the allocation {allocation} of {self.site.id} is not a connected one, so it has no token")
        try:
            return tokens.revoke(self.site, allocation)
        except Error as error:
            raise Error(
                f"the token is NOT blocked: {error}\nThe allocation is being cancelled. Have an administrator of the "
                f"collector add {tokens.identity(allocation)} to {tokens.REVOKED} and reconfigure it."
            ) from None
        finally:
            with self._as_condor():
                control = self._desk.control()
                self._desk.order(control._replace(revoked=[*(control.revoked or ()), allocation][-_KEPT_REVOCATIONS:]))

    def _statistics(self) -> dict[str, Any]:
        with contextlib.suppress(OSError, KeyError, ValueError):
            return dict(json.loads(self.bridge.statistics.read_bytes())["sites"][self.site.id])
        return {}

    def _links(self, control_problem: str) -> list[dict[str, str]]:
        """All but the control link are opened when they are needed, so one that is closed is only idle."""
        links = []
        for name, login in access.link_logins(self.bridge, self.site, self._login).items():
            stem = self.bridge.links_dir / f"{self.site.id}.{name}"
            up = login.is_shared or any(map(_listens, (stem, stem.with_name(f"{stem.name}.0"))))
            problem = login.need or (control_problem if name == "control" else "")
            state = "down" if problem or (name == "control" and not up) else "up" if up else "idle"
            links.append({"name": name, "hosts": ",".join(login.access.hosts), "state": state, "problem": problem})
        return links

    def _daemon_runs(self) -> bool:
        with contextlib.suppress(OSError):
            return time.time() - self.bridge.slot_list.stat().st_mtime < 5
        return False

    @contextlib.contextmanager
    def _as_condor(self) -> Iterator[None]:
        """The daemon must be able to read what is written."""
        try:
            with accounts.acting_as(accounts.find(self.bridge).pw_uid):
                yield
        except OSError as error:
            hint = "start the bridge daemon once" if isinstance(error, FileNotFoundError) else "run this as root"
            raise Error(f"cannot write in {self.bridge.daemon_dir}: {error.strerror}; {hint}") from None


def _situation(status: ProvisionerStatus | None) -> Situation:
    return status.situation if status else Situation(time.time(), RUNNING, [], 0.0, {}, {}, {})


def _listens(path: Path) -> bool:
    """A link that was killed leaves its socket behind."""
    with socket.socket(socket.AF_UNIX) as probe, contextlib.suppress(OSError):
        probe.setblocking(False)
        probe.connect(str(path))
        return True
    return False


def _describe(one: LiveAllocation, now: float) -> dict[str, Any]:
    allocation, nodes = one.allocation, one.nodes
    state = (
        "submitted" if one.state == BatchState.ABSENT else one.word if one.state == BatchState.UNKNOWN else one.state
    )
    return {
        "name": one.name,
        "node_type": allocation.node_type,
        "batch_id": ";".join(filter(None, (allocation.batch_id, allocation.cluster))),
        "state": "draining" if allocation.draining else state,
        "nodes": allocation.size,
        "nodes_alive": nodes.alive,
        "cores": allocation.cores,
        "started": bool(allocation.started),
        "ready_cores": sum(room.total.cpus for room in nodes.rooms),
        "claimed_cores": sum(room.used.cpus for room in nodes.rooms),
        "busy": nodes.busy,
        "seconds_waited": max(0, round((allocation.started or now) - allocation.submitted)),
        "seconds_left": max(0, round(nodes.dies - now)) if nodes.seen else None,
        "reason": allocation.draining,
    }
