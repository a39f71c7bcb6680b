"""Steers a site: pause, drain, cancel and resume, a person's login, and the revocation of a token."""

from __future__ import annotations

import contextlib
import fcntl
import math
import re
import time
from collections.abc import Iterator

from condor_hooks.admin import objects
from condor_hooks.admin.configuration import daemon_runs
from condor_hooks.admin.objects import Object
from condor_hooks.admin.site_status import last_cycle
from condor_hooks.common.errors import Error
from condor_hooks.config import access, accounts, in_force
from condor_hooks.config.settings import Bridge, Site
from condor_hooks.provision import drains
from condor_hooks.provision.operator_files import OperatorFiles
from condor_hooks.provision.records import DRAINING, RUNNING, Control, Drain
from condor_hooks.status import statistics
from condor_hooks.workloads.connected import tokens

_KEPT_REVOCATIONS = 1000


class SiteControl:
    def __init__(self, bridge: Bridge, site: Site) -> None:
        self._bridge, self._site = bridge, site
        self._files, self._login = OperatorFiles(bridge.daemon_dir, site.id), access.login(bridge, site)

    def set_order(self, order: str) -> str:
        """Pause or drain the whole site now. Returns its order, which a timed drain that has begun overrides."""
        with self._changing() as control:
            self._files.order(control := control._replace(order=order))
        return drains.order(control, time.time())

    def resume(self, target: Object) -> list[Drain]:
        """Returns the drains that are withdrawn. For the whole site, failures and a refused login are forgotten too."""
        with self._changing() as control:
            withdrawn = [drain for drain in control.drains or () if not drain.cancels and _covers(target, drain)]
            control = control._replace(
                drains=[drain for drain in control.drains or () if drain not in withdrawn] or None
            )
            if not target.allocation:
                others = access.storage_logins(self._bridge, self._site).values()
                for login in (self._login, access.transfer_login(self._site, self._login), *others):
                    login.forgive()
                control = control._replace(order=RUNNING, resumed=time.time())
            elif not withdrawn:
                raise Error(f"{target} has no drain of its own")
            self._files.order(control)
        return withdrawn

    def add_drain(self, new: Drain) -> str:
        """Returns the site's order."""
        if daemon_runs(self._bridge) and in_force.load_knobs(self._bridge.state_dir) is None:
            raise Error("the bridge daemon is too old for this, or its disk is full: run condor_reconfig")
        with self._changing() as control:
            now = time.time()
            kept = [drain for drain in control.drains or () if not _replaces(new, drain, now)]
            if control.order == DRAINING and not new.allocation and new.start <= now:
                control = control._replace(order=RUNNING)
            self._files.order(control := control._replace(drains=[*kept, new]))
        return drains.order(control, time.time())

    def find(self, name: str, kind: str) -> Object:
        return objects.find(self._bridge, self._site, name, kind)

    @property
    def daemon_runs(self) -> bool:
        return daemon_runs(self._bridge)

    def log_in(self, host: str | None) -> bool:
        """Returns False if a person is logged in already. Otherwise this process becomes HTCondor's user."""
        if not self._site.has_link:
            raise Error(f"the site {self._site.id} is reached without SSH")
        if host is not None and host not in self._site.login_hosts:
            raise Error(f"{host!r} is not in LOGIN_HOSTS: choose from {', '.join(self._site.login_hosts)}")
        if self._login.is_shared:
            return False
        with self._as_condor():
            self._bridge.links_dir.mkdir(exist_ok=True)
        accounts.become(accounts.check(self._bridge))
        self._login.attend(host or self._site.login_hosts[0])
        return True

    def log_out(self) -> None:
        if not self._login.is_shared:
            raise Error(f"no person is logged in to {self._site.id}")
        accounts.become(accounts.find(self._bridge))
        self._login.leave()

    def revoke(self, name: str) -> int:
        """Have an allocation ended and its token blocked. Returns how many startds left the pool."""
        live = {held.name: held.allocation for held in last_cycle(self._bridge, self._site).situation.held}
        if not re.fullmatch(r"[0-9a-f]{8}", name):
            raise Error(f"{name!r} is not an allocation's name: `condor-hooks status` lists them")
        if not self._site.signing_key or (name in live and not live[name].workload.has_token):
            raise Error(f"the allocation {name} of {self._site.id} is not a connected one, so it has no token")
        try:
            return tokens.revoke(self._site, name)
        except Error as error:
            raise Error(
                f"the token is NOT blocked: {error}\nThe allocation is being cancelled. Have an administrator of the "
                f"collector add {tokens.identity(name)} to {tokens.REVOKED} and reconfigure it."
            ) from None
        finally:
            with self._changing() as control:
                self._files.order(control._replace(revoked=[*(control.revoked or ()), name][-_KEPT_REVOCATIONS:]))

    @contextlib.contextmanager
    def _changing(self) -> Iterator[Control]:
        """The orders, without the drains that are over. A lock keeps two commands at once from losing one's change."""
        with self._as_condor(), open(self._bridge.daemon_dir / f"{self._site.id}.lock", "ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            control = self._files.control()
            kept = drains.in_force(control, time.time())
            if any(drain.allocation for drain in kept):
                held = (live.name for live in last_cycle(self._bridge, self._site).situation.held)
                live = {"", *held, *statistics.read(self._bridge.statistics, self._site.id).hosts}
                kept = [drain for drain in kept if drain.allocation in live]
            yield control._replace(drains=kept or None)

    @contextlib.contextmanager
    def _as_condor(self) -> Iterator[None]:
        """Files are written as HTCondor's user, so that the daemon can read them."""
        try:
            with accounts.acting_as(accounts.find(self._bridge).pw_uid):
                yield
        except OSError as error:
            advice = {FileNotFoundError: "; start the bridge daemon once", PermissionError: "; run this as root"}
            where = self._bridge.daemon_dir
            raise Error(f"cannot write in {where}: {error.strerror}{advice.get(type(error), '')}") from None


def _covers(target: Object, drain: Drain) -> bool:
    return target.allocation in ("", drain.allocation) and target.host in ("", drain.host)


def _replaces(new: Drain, old: Drain, now: float) -> bool:
    """A drain corrects one of the same object that it overlaps, unless that would let jobs start again."""
    overlaps = new.start < (old.until or math.inf) and old.start < (new.until or math.inf)
    is_alike = (new.allocation, new.host) == (old.allocation, old.host)
    return is_alike and overlaps and not (old.cancels or old.start <= now < new.start)
