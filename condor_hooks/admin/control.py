"""Steers a site: pause, drain and resume, a person's login, and the revocation of a token."""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Iterator

from condor_hooks.admin.site_status import last_cycle
from condor_hooks.common.errors import Error
from condor_hooks.config import access, accounts
from condor_hooks.config.settings import Bridge, Site
from condor_hooks.provision.operator_files import OperatorFiles
from condor_hooks.provision.records import RUNNING
from condor_hooks.workloads.connected import tokens

_KEPT_REVOCATIONS = 1000


class SiteControl:
    def __init__(self, bridge: Bridge, site: Site) -> None:
        self._bridge, self._site = bridge, site
        self._files, self._login = OperatorFiles(bridge.daemon_dir, site.id), access.login(bridge, site)

    def set_order(self, order: str) -> None:
        """The order to run also clears a refused login, and the count of allocations that have failed."""
        with self._as_condor():
            control = self._files.control()._replace(order=order)
            if order == RUNNING:
                others = access.storage_logins(self._bridge, self._site).values()
                for login in (self._login, access.transfer_login(self._site, self._login), *others):
                    login.forgive()
                control = control._replace(resumed=time.time())
            self._files.order(control)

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
            with self._as_condor():
                control = self._files.control()
                self._files.order(control._replace(revoked=[*(control.revoked or ()), name][-_KEPT_REVOCATIONS:]))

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
