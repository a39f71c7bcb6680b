"""Whether a site can have its access point export jobs."""

from __future__ import annotations

from collections.abc import Iterator

from condor_hooks.check import FAILED, GOOD, Finding, logins, sentences
from condor_hooks.common.errors import Error
from condor_hooks.config import access
from condor_hooks.config.settings import Bridge, Site, site_prefix
from condor_hooks.lumberjack.client import AccessPoint


def findings(bridge: Bridge, site: Site) -> Iterator[Finding]:
    if not site.export_schedd:
        return
    prefix, host = site_prefix(site.id), site.export_login_host
    try:
        with logins.link(access.export_login(bridge, site), host, 99) as link:
            home = AccessPoint("check", link)
            home.batches()
    except Error as error:
        advice = f"Allow the key there as docs/lumberjack.md says, or correct {prefix}EXPORT_HOST or EXPORT_KEY"
        yield Finding(FAILED, "export", sentences(f"{host}: {error}", advice))
        return
    wanted = {node_type.site_name for node_type in site.types.values() if node_type.lumberjack}
    if home.schedd != site.export_schedd:
        yield Finding(FAILED, "export", f"{host} has the schedd {home.schedd}. Correct {prefix}EXPORT_SCHEDD")
    elif home.site_names and (missing := sorted(wanted - {*home.site_names})):
        yield Finding(
            FAILED, "export", f"{host} exports no jobs to {', '.join(missing)}. Add that to the key's command"
        )
    else:
        yield Finding(GOOD, "export", f"{host} exports the jobs of {home.schedd}")
