"""An attempt as an APEL job record. This module does no I/O."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping

import classad2

from condor_hooks.accounting import identity
from condor_hooks.accounting.settings import PREFIX, Settings
from condor_hooks.bridge.ledger import Entry
from condor_hooks.bridge.records import SlotAttributes
from condor_hooks.common.errors import Error
from condor_hooks.config.settings import Bridge, site_prefix

HEADER = "APEL-individual-job-message: v0.3\n"
_BENCHMARKS = ("HEPscore23", "HEPSPEC", "Si2k")  # APEL takes only these, and prefers them in this order.
_SPECS = f"a score such as [HEPscore23 = 15.2], with {' or '.join(_BENCHMARKS)}"
_LARGEST_INTEGER, _LARGEST_SCORE = 2**31 - 1, 10**7  # that APEL's database takes
_FUTURE = 86400  # APEL refuses a record that ends two days ahead of its own local time.
Level = dict[str, object]


class RecordFormatter:
    """APEL refuses a whole message for one bad record, and a record without a score is bad."""

    def __init__(
        self, settings: Settings, bridge: Bridge, remembered: Callable[[str], Mapping[str, SlotAttributes]], now: float
    ) -> None:
        """`remembered` gives a site's last attributes, by node type."""
        if not settings.apel_site:
            raise Error(f"{PREFIX}APEL_SITE is not set: expected the grid site's name in GOCDB")
        self._settings, self._bridge, self._remembered, self._now = settings, bridge, remembered, now
        self._default = _level({"ApelSpecs": settings.apel_specs}) if settings.apel_specs else None
        if settings.apel_specs and self._default is None:
            raise Error(f"{PREFIX}APEL_SPECS = {settings.apel_specs!r}: expected {_SPECS}")
        self._levels: dict[tuple[str, str], Level | None] = {}

    def obstacle(self, entry: Entry) -> str:
        """Why this attempt's record must wait for a later run, while the others go on."""
        if not self._is_wanted(entry):
            return ""
        if entry.ended > self._now + _FUTURE:
            return "they end in the future by this host's clock"
        if self._service_level(entry.site, entry.node_type) is None:
            return f"the site {entry.site} was removed, and its score is unknown: set {PREFIX}APEL_SPECS to {_SPECS}"
        return ""

    def records(self, entries: Iterable[Entry]) -> list[str]:
        """One record for each attempt that meets APEL_CONSTRAINT, and has no obstacle."""
        return [self._record(entry) for entry in entries if self._is_wanted(entry) and not self.obstacle(entry)]

    def _is_wanted(self, entry: Entry) -> bool:
        return identity.evaluate(self._settings.apel_constraint, entry) is True

    def _record(self, entry: Entry) -> str:
        known, vo = identity.attributes(entry), identity.vo(self._settings.vo, entry)
        fqan = known.get("x509UserProxyFirstFQAN", "")
        fields = {
            "Site": self._settings.apel_site,
            "SubmitHost": f"{self._bridge.bridge_name}/{entry.site}",
            "MachineName": entry.site,
            "Queue": entry.node_type,
            # APEL keeps one record for each site, id and end time.
            "LocalJobId": f"{entry.job[-150:]}/{entry.attempt}",
            "LocalUserId": known.get("Owner"),
            "GlobalUserName": identity.subject(entry),
            # APEL takes the VO from this, whatever the record's own field says.
            "FQAN": vo and (fqan if f"{fqan}/".startswith(f"/{vo}/") else f"/{vo}"),
            "VO": vo,
            "WallDuration": round(entry.ended - entry.began),
            "CpuDuration": min(round(entry.cpu_seconds), _LARGEST_INTEGER),
            "Processors": entry.cpus,
            "NodeCount": 1,
            "StartTime": round(entry.began),
            "EndTime": round(entry.ended),
            "InfrastructureDescription": "condor-hooks",
            "InfrastructureType": "grid",
            "MemoryReal": min(entry.memory_kb, _LARGEST_INTEGER),
            **(self._service_level(entry.site, entry.node_type) or {}),
        }
        return (
            "".join(f"{key}: {_escape(value)}\n" for key, value in fields.items() if value not in (None, "")) + "%%\n"
        )

    def _service_level(self, site: str, node_type: str) -> Level | None:
        """A core's score, from the slot attribute that htcondor-ce-apel reads."""
        if (site, node_type) not in self._levels:
            self._levels[site, node_type] = self._find_level(site, node_type)
        return self._levels[site, node_type]

    def _find_level(self, site: str, node_type: str) -> Level | None:
        types = self._bridge.hpc_sites[site].types if site in self._bridge.hpc_sites else {}
        if node_type in types:
            if level := _level(dict(types[node_type].slot_attrs)) or self._default:
                return level
            raise Error(
                f"{site_prefix(site)}SLOT_ATTRS gives the node type {node_type} no score for a core: expected a "
                f"line that sets ApelSpecs to {_SPECS}"
            )
        last = self._remembered(site).get(node_type)
        if last and (level := _level(last.expressions)):
            return level
        levels = [_level(dict(other.slot_attrs)) for other in types.values()]
        if levels and levels[0] and all(level == levels[0] for level in levels):
            return levels[0]
        if types and self._default is None:
            raise Error(
                f"{site_prefix(site)}NODE_TYPES lacks {node_type}, whose score is therefore unknown: "
                f"set {PREFIX}APEL_SPECS to {_SPECS}"
            )
        return self._default


def _level(attributes: Mapping[str, str]) -> Level | None:
    ad = classad2.ClassAd("[" + ";".join(f"{name} = {expression}" for name, expression in attributes.items()) + "]")
    for name in _BENCHMARKS:
        score = classad2.ExprTree(f"ApelSpecs.{name}").eval(ad)
        if type(score) in (int, float) and 0 < score < _LARGEST_SCORE:
            return {"ServiceLevelType": name, "ServiceLevel": score}
    return None


def _escape(value: object) -> str:
    """APEL ends a record at any %%, has columns of 255 characters, and knows no escapes."""
    return re.sub(r"[^ -~]|(?<=%)%", "?", str(value))[:255]
