"""Opens the bridge's stored accounts for an operator's command. None of it needs the daemon to be running."""

from __future__ import annotations

import os
from collections.abc import Mapping

from condor_hooks.accounting.usage import Charges
from condor_hooks.bridge import ledger
from condor_hooks.bridge.ledger import Ledger
from condor_hooks.bridge.store import Store
from condor_hooks.common.errors import Error
from condor_hooks.config import accounts, loading
from condor_hooks.provision.records import Allocation, Charge


class LedgerReader:
    def __init__(self, knobs: Mapping[str, str]) -> None:
        self.knobs, self.bridge = knobs, loading.load(knobs)
        self.account = accounts.find(self.bridge)
        path = self.bridge.daemon_dir / ledger.FILE
        with accounts.acting_as(self.account.pw_uid):
            if not os.path.exists(path):
                raise Error(f"there is no ledger {path}: run this on the bridge, once its daemon has served a site")
            if not os.access(path, os.R_OK | os.W_OK, effective_ids=True):
                raise Error(f"cannot open the ledger {path}: run this as root")
            self.ledger = Ledger(path)

    def charges(self, now: float) -> Charges:
        """Of every site that the bridge has ever served. An allocation that still runs is charged until now."""
        found: dict[tuple[str, str], Charge] = {}
        with accounts.acting_as(self.account.pw_uid):
            state = Store(self.bridge.daemon_dir / "state.sqlite", create=False)
            for site in {kind.rpartition(".")[0] for kind in state.kinds()}:
                # In this order, one that ends meanwhile is in both, and not in neither.
                for name, one in state.table(f"{site}.allocation", Allocation).items():
                    if one.started and not one.ended:
                        ended = min(now, one.started + one.lifetime)
                        found[site, name] = Charge(one.node_type, one.cores, one.started, ended)
                found.update(((site, name), one) for name, one in state.table(f"{site}.charge", Charge).items())
        return found
