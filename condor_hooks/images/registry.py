"""Reads public images from a registry, by the OCI distribution specification."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import requests

from condor_hooks.common.retry import retry
from condor_hooks.common.text import printable
from condor_hooks.images import ImageError
from condor_hooks.images.references import DIGEST, Reference

T = TypeVar("T")
OCI_MANIFEST = "application/vnd.oci.image.manifest.v1+json"
_MANIFESTS = (
    OCI_MANIFEST,
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.docker.distribution.manifest.v2+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
)
_MAX_DOCUMENT, _MAX_LAYERS = 4 << 20, 256
_TIMEOUT, _PATIENCE = 60, 30


class Descriptor(NamedTuple):
    media_type: str
    digest: str
    size: int


class Image(NamedTuple):
    """It has either a SIF file as its only layer and no `config`, or layers that have yet to be converted."""

    config: Descriptor | None
    layers: list[Descriptor]

    @property
    def size(self) -> int:
        return sum(layer.size for layer in self.layers)


class _Unavailable(ImageError):
    """A later try may succeed."""


class Repository:
    """`pause` waits for so many seconds. It may end the waiting by raising."""

    def __init__(self, reference: Reference, pause: Callable[[float], None]) -> None:
        self._reference, self._pause = reference, pause
        self._url = f"{reference.registry.url}/v2/{reference.repository}"
        self._headers = {"Accept": ", ".join(_MANIFESTS), "Accept-Encoding": "identity"}

    def digest(self) -> str:
        """What the tag stands for now. Docker Hub does not count a HEAD request against its limit."""
        version = self._reference.version
        if re.fullmatch(DIGEST, version):
            return version
        path = f"manifests/{version}"
        digest = self._patiently(lambda: self._request("HEAD", path).headers.get("Docker-Content-Digest", ""))
        return digest if re.fullmatch(DIGEST, digest) else digest_of(self._document(path))

    def image(self, digest: str, architecture: str) -> Image:
        """Whoever has pushed the image wrote these documents, so they may hold anything."""
        try:
            manifest = self._json("manifests", digest)
            if "manifests" in manifest:
                manifest = self._json("manifests", _for_platform(manifest["manifests"], architecture).digest)
            layers = [*map(_descriptor, manifest["layers"])]
            if files := [layer for layer in layers if ".sif" in layer.media_type and layer.size]:
                return Image(None, files[:1])
            if not 0 < len(layers) <= _MAX_LAYERS:
                raise ImageError(f"it has {len(layers)} layers, and 1 to {_MAX_LAYERS} are allowed")
            config = _descriptor(manifest["config"])
            _for_platform([{**manifest["config"], "platform": self._json("blobs", config.digest)}], architecture)
            return Image(config, layers)
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
            raise ImageError("its manifest is not that of a SIF file or of an OCI or Docker image") from None

    def download(self, blob: Descriptor, path: Path, watch: Callable[[], None] = lambda: None) -> None:
        """`watch` is called for each chunk, and may end the download by raising."""

        def attempt() -> None:
            checksum = hashlib.sha256()
            with path.open("wb") as file:
                for chunk in self._chunks(f"blobs/{blob.digest}", blob.size):
                    watch()
                    checksum.update(chunk)
                    file.write(chunk)
            if (f"sha256:{checksum.hexdigest()}", path.stat().st_size) != (blob.digest, blob.size):
                raise _Unavailable(f"the registry has sent something else for {blob.digest}")

        self._patiently(attempt)

    def _json(self, kind: str, digest: str) -> Any:
        document = self._document(f"{kind}/{digest}")
        if digest_of(document) != digest:
            raise ImageError(f"the registry has sent something else for {digest}")
        return json.loads(document)

    def _document(self, path: str) -> bytes:
        return self._patiently(lambda: b"".join(self._chunks(path, _MAX_DOCUMENT)))

    def _chunks(self, path: str, limit: int) -> Iterator[bytes]:
        with self._request("GET", path) as response:
            size = 0
            for chunk in response.iter_content(1 << 20):
                if (size := size + len(chunk)) > limit:
                    raise ImageError(f"{path} has more than {limit} bytes")
                yield chunk

    def _request(self, method: str, path: str) -> requests.Response:
        """If the registry redirects to another host, requests leaves the token out."""

        def send() -> requests.Response:
            url = f"{self._url}/{path}"
            return requests.request(method, url, headers=self._headers, timeout=_TIMEOUT, stream=method == "GET")

        response = send()
        scheme, _, challenge = response.headers.get("WWW-Authenticate", "").partition(" ")
        if response.status_code == 401 and scheme.lower() == "bearer":
            response.close()
            self._headers["Authorization"] = f"Bearer {self._token(challenge)}"
            response = send()
        return _checked(response)

    def _token(self, challenge: str) -> str:
        """Most registries want one even for a public image, and give it to anybody."""
        fields = dict(re.findall(r'(\w+)="([^"]*)"', challenge))
        query = {"service": fields.get("service"), "scope": f"repository:{self._reference.repository}:pull"}
        response = _checked(requests.get(fields.get("realm") or "", query, timeout=_TIMEOUT))
        try:
            answer = json.loads(response.content)
            return str(answer.get("token") or answer["access_token"])
        except (AttributeError, KeyError, ValueError):
            raise _Unavailable("the registry's token service has sent no token") from None

    def _patiently(self, action: Callable[[], T]) -> T:
        def attempt() -> T:
            try:
                return action()
            except requests.RequestException as error:
                raise _Unavailable(f"cannot reach {self._reference.registry.url}: {_cause(error)}") from None

        return retry(attempt, (_Unavailable,), _PATIENCE, self._pause)


def problem_of(url: str) -> str:
    """Why no registry answers at this URL, or nothing."""
    try:
        status = requests.get(f"{url}/v2/", timeout=10).status_code
    except requests.RequestException as error:
        return _cause(error)
    return "" if status in (200, 401) else f"it answers {status}, as no registry would"


def digest_of(document: bytes) -> str:
    return f"sha256:{hashlib.sha256(document).hexdigest()}"


def _checked(response: requests.Response) -> requests.Response:
    status = response.status_code
    if status == 200:
        return response
    response.close()
    if status in (401, 403, 404):  # A registry need not tell the two apart.
        raise ImageError(f"the registry answers {status}: there is no such image, or it is not public")
    raise (_Unavailable if status == 429 or status >= 500 else ImageError)(
        f"the registry answers {status} {printable(response.reason, 50)}"
    )


def _for_platform(entries: Any, architecture: str) -> Descriptor:
    platforms = [(entry, entry.get("platform") or {}) for entry in entries]
    names = [(entry, f"{platform.get('os')}/{platform.get('architecture')}") for entry, platform in platforms]
    for entry, name in names:
        if name == f"linux/{architecture}":
            return _descriptor(entry)
    offered = printable(", ".join(sorted({name for _, name in names} - {"unknown/unknown"})), 100)
    raise ImageError(f"it is made for {offered or 'nothing'}, and the node is linux/{architecture}")


def _descriptor(entry: Any) -> Descriptor:
    """Its `urls` are ignored, since they could send the bridge to any host."""
    if not re.fullmatch(DIGEST, entry["digest"]) or type(entry["size"]) is not int or entry["size"] < 0:
        raise ValueError(entry)
    return Descriptor(str(entry["mediaType"]), entry["digest"], entry["size"])


def _cause(error: BaseException) -> str:
    """requests wraps the system's own words in several layers."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    return printable(getattr(error, "strerror", None) or str(error), 200)
