"""Opens the bridge's databases for an operator's command. The daemon need not be running."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping

from condor_hooks.accounting import settings
from condor_hooks.accounting.usage import Charges
from condor_hooks.admin import configuration
from condor_hooks.bridge import ledger, store
from condor_hooks.bridge.records import SlotAttributes
from condor_hooks.common.errors import Error
from condor_hooks.config import accounts
from condor_hooks.provision.budget import rate
from condor_hooks.provision.records import Allocation, Charge, Price


class LedgerReader:
    def __init__(self, strict: bool = False) -> None:
        """Unless it is `strict`, the daemon's knobs stand in for those on disk that are wrong."""
        self._configuration = configuration.read(prefer_disk=True)
        self.bridge, self.knobs, _, problem = self._configuration
        if problem and strict:
            raise Error(problem)
        configuration.warn(problem)
        self.account, path = accounts.find(self.bridge), self.bridge.daemon_dir / ledger.FILE
        with accounts.acting_as(self.account.pw_uid):
            if os.path.exists(path) and not os.access(path, os.R_OK | os.W_OK, effective_ids=True):
                raise Error(f"cannot open the ledger {path}: run this as root")
            self.ledger = ledger.Ledger(path, create=False)

    def vo_expression(self) -> str:
        """The daemon does not check the knobs of accounting, so even its own may be wrong."""
        try:
            return settings.load(self.knobs).vo
        except Error as error:
            configuration.warn(str(error))
        for knobs in (self.knobs, self._configuration.daemon_knobs or {}):
            with contextlib.suppress(Error):
                return settings.load({name: knobs[name] for name in knobs if name == f"{settings.PREFIX}VO"}).vo
        return settings.load({}).vo

    def charges(self, now: float) -> Charges:
        """The allocations of every site that the bridge has ever served. One that still runs is charged until now."""
        found: dict[tuple[str, str], Charge] = {}
        with accounts.acting_as(self.account.pw_uid):
            state = store.Store(self.bridge.daemon_dir / store.FILE, create=False)
            for site in {kind.rpartition(".")[0] for kind in state.kinds()}:
                # Allocations are read before charges, so that one which ends meanwhile is not missed.
                for name, allocation in state.table(f"{site}.allocation", Allocation).items():
                    if allocation.started and not allocation.ended:
                        found[site, name] = allocation.charge(allocation.started, now)
                found.update(((site, name), charge) for name, charge in state.table(f"{site}.charge", Charge).items())
        for (_, name), charge in found.items():
            if max(charge.span) > ledger.LAST_TIME:
                raise state.damaged(f"the allocation {name!r} has an impossible time")
        return {key: self._priced(key[0], charge) for key, charge in found.items()}

    def _priced(self, site_id: str, charge: Charge) -> Charge:
        """As the site's budget counts it now. A site that was removed keeps the prices that it had."""
        site = self.bridge.hpc_sites.get(site_id)
        if site is None:
            return charge
        unit = site.limits.terms.unit
        return charge._replace(price=Price(unit, 1.0, rate(charge, unit, site.types)))

    def last_attributes(self, site: str) -> Mapping[str, SlotAttributes]:
        """By node type, the SLOT_ATTRS with which the daemon last served it."""
        path = self.bridge.daemon_dir / store.FILE
        with accounts.acting_as(self.account.pw_uid):
            return store.Store(path, create=False).table(f"{site}.attributes", SlotAttributes) if path.exists() else {}
