"""Raises an alarm once its problem has lasted for a delay, and clears it once that has been gone for as long."""

from __future__ import annotations

from collections.abc import Sequence

from condor_hooks.status.records import SiteStatus

Alarms = dict[tuple[str, str], str]  # the text of each, by site and name
_SEEN_THROUGH_THE_LINK = (
    *("batch", "slots", "allocations", "nodes", "starters", "wait", "confinement", "self_test"),
    *("transfers", "service", "tunnel", "tunnel_budget"),
)


class AlarmTracker:
    def __init__(self, raised: Alarms) -> None:
        self.raised = {**raised}
        self._since: dict[tuple[str, str], float] = {}  # for each alarm that is about to be raised or cleared

    def update(self, statuses: Sequence[SiteStatus], now: float, delay: float) -> list[tuple[tuple[str, str], str]]:
        """Returns the alarms that have changed, each with its text. That is empty if the alarm was cleared."""
        sites = {status.site: status for status in statuses}
        seen = {(site, name): text for site in sites for name, text in sites[site].alarms.items()}
        hidden = {(site, name) for site, name in self.raised if site in sites and _is_hidden(name, sites[site])}
        self._since = {key: self._since.get(key, now) for key in (seen.keys() ^ self.raised.keys()) - hidden}
        changes = [(key, seen.get(key, "")) for key, since in sorted(self._since.items()) if now - since >= delay]
        for key, text in changes:
            del self._since[key]
            if text:
                self.raised[key] = text
            else:
                del self.raised[key]
        return changes


def _is_hidden(name: str, status: SiteStatus) -> bool:
    """An alarm must not be cleared merely because its cause cannot be seen just now."""
    kind, disk = name.partition(":")[0], status.statistics.disk
    if not status.daemon_runs:
        return True
    if kind in ("disk", "quota_command"):
        return disk is None or (kind == "disk" and bool(disk.problem))
    return kind in _SEEN_THROUGH_THE_LINK and bool(status.login_problem or status.statistics.link_problem)
