"""The docker:// and oras:// URLs of images, and a site's list of the registries that they may name."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

from condor_hooks.condor.knobs import Mistake
from condor_hooks.images import ImageError

DIGEST = r"sha256:[0-9a-f]{64}"
_IS_URL = "^(docker|oras):"
_SCHEME = "(?:docker|oras)://"
_HOST = r"[a-zA-Z0-9][a-zA-Z0-9-]{0,62}(?:[.][a-zA-Z0-9-]{1,63})*(?::[0-9]{1,5})?"
_PART = r"[a-z0-9]+(?:(?:[.]|__?|-+)[a-z0-9]+)*"
_PATH = rf"{_PART}(?:/{_PART})*"
_NAMES_A_HOST = "(?:[^/]*[.:][^/]*|localhost)/"  # Any other first part is a name on Docker Hub.
_HUB = "registry-1.docker.io"
_HUB_NAMES = (_HUB, "docker.io", "index.docker.io", "registry.hub.docker.com")
_OFFICIAL = "library"  # Docker Hub's place for a name of one part.
_MAX_LENGTH = 500


class Registry(NamedTuple):
    """One entry of the site's list."""

    host: str
    path: str  # Only this repository, or those below it. If empty, all.
    scheme: str = "https"

    @property
    def url(self) -> str:
        return f"{self.scheme}://{self.host}"

    @property
    def pattern(self) -> str:
        """Python and ClassAds read it alike, so a job matches exactly if the daemon would fetch its image."""
        host, path = f"(?i:{_literal(self.host)})/", self.path and f"{_literal(self.path)}([/:@]|$)"
        if self.host == _HUB:
            host = f"((?i:{'|'.join(map(_literal, _HUB_NAMES))})/|(?!{_NAMES_A_HOST}))"
            first, _, rest = self.path.partition("/")
            if first == _OFFICIAL:
                path = f"({path}|{_literal(rest)}([:@]|$))" if rest else f"({path}|[^/]+$)"
        return f"^{_SCHEME}{host}{path}"


class Reference(NamedTuple):
    registry: Registry
    repository: str
    version: str  # A tag or a digest.


def is_url(image: str) -> bool:
    return bool(re.match(_IS_URL, image))


def registries(text: str) -> tuple[Registry, ...]:
    found = []
    for entry in re.findall(r"[^,;\s\"']+", text):
        parts = re.fullmatch(rf"(?:(https?|docker|oras)://)?({_HOST})(?:/({_PATH}))?(?:/\*?)?", entry)
        if parts is None:
            raise Mistake(f"{entry!r} is not a host with perhaps a repository's path, and without a tag")
        scheme, host, path = parts.groups("")
        if not re.match(_NAMES_A_HOST, f"{host}/"):
            raise Mistake(f"{entry!r} has no dot or port in its host. For Docker Hub, write docker.io/{entry}")
        found.append(Registry(_host(host), path, "http" if scheme == "http" else "https"))
    return tuple(found)


def admit(url: str, allowed: Iterable[Registry]) -> Reference:
    pattern = rf"{_SCHEME}(?:(?={_NAMES_A_HOST})({_HOST})/)?({_PATH})(?::(\w[\w.-]{{0,127}}))?(?:@({DIGEST}))?"
    parts = re.fullmatch(pattern, url, re.ASCII) if len(url) <= _MAX_LENGTH else None
    if parts is None:
        raise ImageError("expected docker:// or oras://, a host, a name in lower case, and perhaps :TAG or @sha256:HEX")
    host, repository, tag, digest = _host(parts[1] or _HUB), *parts.groups()[1:]
    for registry in allowed:
        if registry.host == host and re.match(registry.pattern, url):
            is_official = host == _HUB and "/" not in repository
            return Reference(registry, f"{_OFFICIAL}/" * is_official + repository, digest or tag or "latest")
    raise ImageError("the site's REGISTRIES do not include it")


def start_clause(allowed: Iterable[Registry]) -> str:
    """Whether a slot can give a job the image that its URL names. It is true of a job without one."""
    clause = f'regexp("{_IS_URL}", TARGET.ContainerImage) =!= true'
    if pattern := "|".join(registry.pattern for registry in allowed):
        clause += f' || MY.HasDockerURL =!= false && regexp("{pattern}", TARGET.ContainerImage)'
    return f"({clause})"


def _host(name: str) -> str:
    return _HUB if name.lower() in _HUB_NAMES else name.lower()


def _literal(text: str) -> str:
    """Without backslashes, which HTCondor's configuration and its ClassAds each treat in their own way."""
    return text.replace(".", "[.]")
