"""Entries of a ledger, and a site whose hours APEL takes."""

import json

from samples import bridge

from condor_hooks.accounting import settings
from condor_hooks.bridge.ledger import Entry

HOUR, APRIL = 3600, 1775001600.0  # 2026-04-01, a Wednesday
SCORED = bridge(SLOT_ATTRS="ApelSpecs = [SI2K = 2800; HEPSPEC = 2 * 7.5]")
APEL_SITE = {settings.PREFIX + "APEL_SITE": "PIC"}


def entry(number=0, began=0.0, hours=1.0, whose=None, **fields):
    """On two cores, which it half uses. `began` is in hours after APRIL."""
    start = APRIL + began * HOUR
    names = f"{number:024x}", "MN", "DEFAULT", "0123abcd", "cn1", f"ap#{number}.0#7", json.dumps(whose or {})
    return Entry(*names, 2, start, start + hours * HOUR, hours * HOUR, 1024, "exited", "exited 0")._replace(**fields)


def of_vo(name):
    return {"x509UserProxyVOName": name}
