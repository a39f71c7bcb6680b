"""xrootd's configuration for the region's redirector, and for its data servers."""

from __future__ import annotations

import math
from pathlib import Path
from string import Template

from condor_hooks.common import inputs
from condor_hooks.common.errors import Error
from condor_hooks.common.text import bytes_of
from condor_hooks.xrootd.settings import NAMESPACE, PREFIX, Settings


def redirector(settings: Settings) -> str:
    if not settings.servers:
        raise Error(f"{PREFIX}SERVERS is not set: expected the data servers that may join the redirector")
    return fill(
        "redirector.conf",
        redirector_host=settings.redirector.host,
        redirector_port=settings.redirector.port,
        cmsd_port=settings.cmsd_port,
        namespace=NAMESPACE,
        state_dir=settings.state_dir,
        allowed_servers="\n".join(f"cms.allow host {server}" for server in settings.servers),
        federation=settings.federation,
        membership=f"all.manager meta {settings.federation_cmsd}" if settings.federation_cmsd else "# It is not.",
        lookup_time=math.ceil(settings.lookup_time),
        extra_config=_extra_config(settings.extra_config),
    )


def server(settings: Settings) -> str:
    return fill(
        "server.conf", redirector_host=settings.redirector.host, cmsd_port=settings.cmsd_port, namespace=NAMESPACE
    )


def fill(name: str, **values: object) -> str:
    """One of this package's configuration files, with each ${name} replaced."""
    return Template(Path(__file__).with_name(name).read_text(encoding="utf-8")).substitute(values)


def _extra_config(path: str) -> str:
    """The file is copied and not included, so that a reconfiguration notices a change and can undo a bad one."""
    try:
        return bytes_of(inputs.read_text(path)).decode() if path else ""
    except (OSError, UnicodeDecodeError) as error:
        why = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise Error(f"{PREFIX}EXTRA_CONFIG = {path!r}: expected a text file that can be read: {why}") from None
