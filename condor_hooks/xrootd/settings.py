"""The knobs of regional data access."""

# knob() makes a field, whatever its type

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from condor_hooks.common.errors import Error
from condor_hooks.condor import knobs
from condor_hooks.condor.knobs import PATH, KnobType, count, duration, knob, list_of, matching

PREFIX = "CONDOR_HOOKS_XROOTD_"
DAEMON = PREFIX + "DAEMON"
XROOTD_PORT = 1094
# CMSSW looks up no other names, so this is all that the region serves.
NAMESPACE = "/store"

_MASTERS_KNOBS = [DAEMON + ending for ending in ("", "_ARGS", "_ENVIRONMENT", "_LOG", "_USERID")]
# These patterns admit no character that is special in xrootd's configuration, in XML, in JSON or in a URL.
_HOST = r"[A-Za-z0-9][A-Za-z0-9_-]{0,62}(?:\.[A-Za-z0-9][A-Za-z0-9_-]{0,62})*"
_FOLDER = r"(?:/[A-Za-z0-9_.+-]+)"


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


@dataclass(frozen=True)
class Storage:
    """The folder that holds /store, on a server or else on the job's own filesystem."""

    server: Address | None
    folder: str  # empty for the top

    def __str__(self) -> str:
        """An absolute path follows a server after two slashes."""
        return f"root://{self.server}/{self.folder}" if self.server else self.folder or "/"


def _address(text: str) -> Address:
    found = re.fullmatch(rf"({_HOST})(?::([0-9]+))?", text)
    if found is None:
        raise ValueError(text)
    return Address(found.group(1).lower(), count(1, 65535).parse(found.group(2) or str(XROOTD_PORT)))


def cmsd_address(text: str) -> Address:
    return _address(text.replace("+:", ":", 1))


def _cmsd(text: str) -> str:
    if text and not text.endswith(f":{cmsd_address(text).port}"):
        raise ValueError(text)
    return text


def _storage(text: str) -> Storage | None:
    if not text:
        return None
    found = re.fullmatch(rf"(?:root://([^/]+)(?:/(?=/))?)?({_FOLDER}*)/?", text)
    if found is None or found.group(2).endswith(NAMESPACE):
        raise ValueError(text)
    return Storage(_address(found.group(1)) if found.group(1) else None, found.group(2))


_ADDRESS = KnobType(f"host[:port], where the port is {XROOTD_PORT} unless given", _address)
_STORAGE = KnobType(f"root://host[:port][//folder] or an absolute path, without the final {NAMESPACE}", _storage)
_SERVERS = list_of(
    matching(rf"(?:[A-Za-z0-9_-]*\*\.)?{_HOST}", ""), "a list of host names, or patterns such as *.site.example"
)
_CMSD = KnobType("host:port, or host+:port for a name that stands for several hosts", _cmsd)
_SITE = matching(r"(T[0-3]_[A-Za-z0-9_]+)?", "a CMS site name, such as T2_XX_Name")
# The daemons' sockets lie in it, and a socket's whole path has at most 107 bytes.
_STATE_DIR = matching(rf"(?=.{{1,64}}$){_FOLDER}+/?", "an absolute path of up to 64 letters, digits, /, _, ., + and -")


@dataclass(frozen=True)
class Settings:
    redirector: Address = knob(_ADDRESS, None, "The regional redirector, as jobs and data servers reach it.")
    cmsd_port: int = knob(count(1024, 65535), "1213", "The redirector's port for data servers.")
    servers: tuple[str, ...] = knob(_SERVERS, "", "The data servers that may join. The redirector needs this.")
    federation: Address = knob(_ADDRESS, None, "The global federation's redirector, for what the region lacks.")
    federation_cmsd: str = knob(_CMSD, "", "Where the region joins the federation, if it is to offer its files there.")
    lookup_time: float = knob(duration(1), "5", "A file that no server has reported by then is not in the region.")
    extra_config: str = knob(PATH, "", "A file with more directives for the redirector, such as for TLS or monitoring.")
    state_dir: str = knob(_STATE_DIR, "/var/spool/xrootd/condor-hooks", "The redirector's configuration and sockets.")
    site: str = knob(_SITE, "", "The site whose jobs read the catalogue. The catalogue needs this.")
    local_storage: Storage | None = knob(
        _STORAGE, "", "Where those jobs look first. A site with no storage leaves it empty."
    )


def load(config: Mapping[str, str]) -> Settings:
    settings = knobs.load_alone(Settings, PREFIX, config, _MASTERS_KNOBS)
    problems = []

    def wrong(name: str, expected: str) -> None:
        problems.append(f"{PREFIX}{name} = {config[PREFIX + name]!r}: expected {expected}")

    if settings.redirector.port < 1024 or settings.redirector.port == settings.cmsd_port:
        wrong("REDIRECTOR", f"a port from 1024 up, other than CMSD_PORT, {settings.cmsd_port}")
    if settings.federation == settings.redirector:
        wrong("FEDERATION", "another redirector than the region's own")
    if settings.federation_cmsd and cmsd_address(settings.federation_cmsd) == settings.federation:
        wrong("FEDERATION_CMSD", "the port of the federation's cmsd, which is not that of its xrootd")
    if settings.lookup_time > 60:
        wrong("LOOKUP_TIME", "at most 60 s, as jobs wait this long for each file that the region lacks")
    if problems:
        raise Error("\n".join(problems))
    return settings
