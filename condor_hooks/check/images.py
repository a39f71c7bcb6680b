"""Whether the bridge can reach a site's registries, and convert their images."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from pathlib import Path

from condor_hooks.check import FAILED, GOOD, Finding
from condor_hooks.config.settings import PREFIX, Bridge, Site, site_prefix
from condor_hooks.images import ImageError


def findings(bridge: Bridge, site: Site) -> Iterator[Finding]:
    """This process must be HTCondor's user."""
    if not site.registries:
        return
    from condor_hooks.images import conversion, registry

    for url in sorted({entry.url for entry in site.registries}):
        if problem := registry.problem_of(url):
            yield Finding(FAILED, "registries", f"{url}: {problem}. Correct {site_prefix(site.id)}REGISTRIES")
        else:
            yield Finding(GOOD, "registries", f"{url} answers")
    try:
        with tempfile.TemporaryDirectory(dir=bridge.daemon_dir) as folder:
            version = conversion.run(bridge.apptainer, ["version"], Path(folder))
    except ImageError as error:
        yield Finding(FAILED, "registries", f"{error}. Allow user namespaces here, or correct {PREFIX}APPTAINER")
    else:
        yield Finding(GOOD, "registries", f"Apptainer {version} converts their images")
