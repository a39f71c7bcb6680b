"""An attempt as an APEL job record. This module does no I/O."""

from __future__ import annotations

import re
from collections.abc import Iterable

import classad2

from condor_hooks.accounting import identity
from condor_hooks.accounting.settings import PREFIX, Settings
from condor_hooks.bridge.ledger import Entry
from condor_hooks.common.errors import Error
from condor_hooks.config.settings import Bridge, site_prefix
from condor_hooks.provision.settings import NodeType

HEADER = "APEL-individual-job-message: v0.3\n"
_BENCHMARKS = ("HEPscore23", "HEPSPEC", "Si2k")  # APEL takes only these, and prefers them in this order.


class RecordFormatter:
    def __init__(self, settings: Settings, bridge: Bridge) -> None:
        if not settings.apel_site:
            raise Error(f"{PREFIX}APEL_SITE is not set: expected the grid site's name in GOCDB")
        self._settings, self._bridge = settings, bridge
        self._levels: dict[tuple[str, str], dict[str, object]] = {}

    def records(self, entries: Iterable[Entry]) -> list[str]:
        """One record for each attempt that meets APEL_CONSTRAINT."""
        constraint = self._settings.apel_constraint
        return [self._record(entry) for entry in entries if identity.evaluate(constraint, entry) is True]

    def _record(self, entry: Entry) -> str:
        known, vo = identity.attributes(entry), identity.vo(self._settings.vo, entry)
        fqan = known.get("x509UserProxyFirstFQAN", "")
        subjects = (known.get(name) for name in ("x509userproxysubject", "AuthTokenSubject", "orig_AuthTokenSubject"))
        fields = {
            "Site": self._settings.apel_site,
            "SubmitHost": f"{self._bridge.bridge_name}/{entry.site}",
            "MachineName": entry.site,
            "Queue": entry.node_type,
            # APEL keeps one record for each site, id and end time.
            "LocalJobId": f"{entry.job[-150:]}/{entry.attempt}",
            "LocalUserId": known.get("Owner"),
            "GlobalUserName": next(filter(None, subjects), None),
            # APEL takes the VO from this, whatever the record's own field says.
            "FQAN": vo and (fqan if f"{fqan}/".startswith(f"/{vo}/") else f"/{vo}"),
            "VO": vo,
            "WallDuration": round(entry.ended - entry.began),
            "CpuDuration": round(entry.cpu_seconds),
            "Processors": entry.cpus,
            "NodeCount": 1,
            "StartTime": round(entry.began),
            "EndTime": round(entry.ended),
            "InfrastructureDescription": "condor-hooks",
            "InfrastructureType": "grid",
            "MemoryReal": entry.memory_kb,
            **self._service_level(entry.site, entry.node_type),
        }
        return (
            "".join(f"{key}: {_escape(value)}\n" for key, value in fields.items() if value not in (None, "")) + "%%\n"
        )

    def _service_level(self, site: str, node_type: str) -> dict[str, object]:
        """A core's score, from the slot attribute that htcondor-ce-apel reads. A site that was removed has none."""
        if (site, node_type) not in self._levels and site in self._bridge.hpc_sites:
            types = self._bridge.hpc_sites[site].types
            candidates = [types[node_type]] if node_type in types else types.values()
            level, *others = (_level(site, candidate) for candidate in candidates)
            if any(other != level for other in others):
                raise Error(
                    f"{site_prefix(site)}NODE_TYPES lacks {node_type}, whose score is therefore unknown: list it again "
                    "for this run, with its ApelSpecs and with MAX_ALLOCATIONS = 0"
                )
            self._levels[site, node_type] = level
        return self._levels.get((site, node_type), {})


def _level(site: str, node_type: NodeType) -> dict[str, object]:
    ad = classad2.ClassAd("[" + ";".join(f"{name} = {expression}" for name, expression in node_type.slot_attrs) + "]")
    for name in _BENCHMARKS:
        score = classad2.ExprTree(f"ApelSpecs.{name}").eval(ad)
        if type(score) in (int, float) and score > 0:
            return {"ServiceLevelType": name, "ServiceLevel": score}
    raise Error(
        f"{site_prefix(site)}SLOT_ATTRS gives the node type {node_type.id} no score for a core: expected a "
        f"line such as ApelSpecs = [HEPscore23 = 15.2], with {' or '.join(_BENCHMARKS)}"
    )


def _escape(value: object) -> str:
    """APEL ends a record at any %%, has columns of 255 characters, and knows no escapes."""
    return re.sub(r"[^ -~]|(?<=%)%", "?", str(value))[:255]
