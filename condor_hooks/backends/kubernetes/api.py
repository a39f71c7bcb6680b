"""Requests to one namespace of an API server, over the connections of the official client.

Objects stay plain JSON. The client's generated models would drop a template's fields that are newer than the client.
"""

from __future__ import annotations

import contextlib
import json
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlencode

import urllib3
import websocket
from kubernetes import client, config
from kubernetes.client.rest import RESTClientObject
from kubernetes.stream.ws_client import create_websocket

from condor_hooks.backends.kubernetes import CONTAINER, Cluster
from condor_hooks.common.errors import Error
from condor_hooks.common.text import printable
from condor_hooks.ssh import LinkDown

Object = dict[str, Any]
_PAGE, _LISTINGS = 200, 3
_LONGEST_PAUSE = 300
_ACCESS_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


class Rejected(Error):
    """The API server has answered, and has done nothing."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class _Session(NamedTuple):
    configuration: client.Configuration
    connections: urllib3.PoolManager
    namespace: str

    def url(self, path: str, query: Mapping[str, object]) -> str:
        whole = path if path.startswith("/") else f"/api/v1/namespaces/{self.namespace}/{path}"
        return f"{self.configuration.host}{whole}?{urlencode(query, doseq=True)}"


class Api:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._lock = cluster, threading.Lock()
        self._session: _Session | None = None
        self._not_before = 0.0

    def get(self, path: str) -> Object | None:
        found = self._unless_absent("GET", path)
        return None if found is None else _parsed(found)

    def create(self, kind: str, body: Object, dry_run: bool = False) -> Object:
        query = {"fieldValidation": "Strict", **({"dryRun": "All"} if dry_run else {})}
        return _parsed(self._request("POST", kind, query, body))

    def delete(self, path: str, at_once: bool = False) -> None:
        self._unless_absent("DELETE", path, {"gracePeriodSeconds": 0} if at_once else {})

    def log(self, pod: str, lines: int) -> str:
        query = {"container": CONTAINER, "tailLines": lines, "limitBytes": 1 << 16}
        return (self._unless_absent("GET", f"pods/{pod}/log", query) or b"").decode(errors="replace")

    def list(self, kind: str, selector: str) -> Sequence[Object]:
        """All pages. If the server has meanwhile forgotten the list's version, the list begins again."""
        for _ in range(_LISTINGS):
            try:
                return [*self._pages(kind, selector)]
            except Rejected as error:
                if error.status != HTTPStatus.GONE:
                    raise
        raise LinkDown(f"the API server's list of {kind} expires before its last page")

    def may(self, verb: str, resource: str) -> bool:
        kind, _, part = resource.partition("/")
        asked = {"namespace": self._open().namespace, "verb": verb, "resource": kind, "subresource": part}
        review = self.create(_ACCESS_REVIEWS, {"spec": {"resourceAttributes": asked}})
        return bool(review["status"]["allowed"])

    def execute(self, pod: str, command: Sequence[str]) -> websocket.WebSocket:
        """The first byte of each message is the number of one of the command's streams."""
        session = self._open()
        query = {"container": CONTAINER, "command": command, "stdin": "true", "stdout": "true"}
        url = session.url(f"pods/{pod}/exec", query).replace("http", "ws", 1)
        headers = {**self._credential(session), "sec-websocket-protocol": "v4.channel.k8s.io"}
        websocket.setdefaulttimeout(self._cluster.timeout)  # The client passes none on.
        try:
            connection: websocket.WebSocket = create_websocket(session.configuration, url, headers)
        except websocket.WebSocketBadStatusException as error:
            raise self._failure(error.status_code, error.resp_body or b"", error.resp_headers or {}) from None
        except (OSError, websocket.WebSocketException) as error:
            raise LinkDown(f"the API server does not connect to {pod}: {error}") from None
        return connection

    def _pages(self, kind: str, selector: str) -> Iterator[Object]:
        query = {"labelSelector": selector, "limit": _PAGE}
        while True:
            page = _parsed(self._request("GET", kind, query))
            yield from page["items"]
            if not (token := page["metadata"].get("continue")):
                return
            query["continue"] = token

    def _unless_absent(self, method: str, path: str, query: Mapping[str, object] | None = None) -> bytes | None:
        try:
            return self._request(method, path, query or {})
        except Rejected as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            raise

    def _request(self, method: str, path: str, query: Mapping[str, object], body: Object | None = None) -> bytes:
        """Nothing is repeated here. The provisioner's next listing shows what a request without an answer has done."""
        session = self._open()
        headers = {**self._credential(session), "Content-Type": "application/json", "User-Agent": "condor-hooks"}
        data, timeout = body and json.dumps(body, default=str), self._cluster.timeout
        try:
            answer = session.connections.request(
                method, session.url(path, query), body=data or None, headers=headers, timeout=timeout, retries=False
            )
        except (OSError, urllib3.exceptions.HTTPError) as error:
            self._session = None  # A client certificate may have been renewed.
            cause = error.__cause__ or error
            raise LinkDown(f"the API server {session.configuration.host} does not answer: {cause}") from None
        if answer.status >= HTTPStatus.MULTIPLE_CHOICES:
            raise self._failure(answer.status, answer.data, answer.headers)
        return bytes(answer.data)

    def _failure(self, status: int, body: bytes, headers: Mapping[str, str]) -> Error:
        if status == HTTPStatus.UNAUTHORIZED:
            self._session = None
            source = self._cluster.kubeconfig or "the bridge's pod"
            return LinkDown(f"the API server refuses the credential of {source}, which may have expired")
        if status == HTTPStatus.TOO_MANY_REQUESTS:
            asked = headers.get("retry-after", "")
            self._not_before = time.monotonic() + min(int(asked) if asked.isdecimal() else 1, _LONGEST_PAUSE)
            return _busy()
        try:
            said, is_status = json.loads(body)["message"], True
        except (ValueError, LookupError, TypeError):  # A proxy's 404 must not pass for an object's absence.
            said, is_status = body.decode(errors="replace"), False
        text = f"the API server answers {status}: {printable(' '.join(str(said).split())[:700])}"
        return Rejected(status, text) if is_status and status < HTTPStatus.INTERNAL_SERVER_ERROR else LinkDown(text)

    def _credential(self, session: _Session) -> dict[str, str]:
        """The client renews a token that has expired, if its source can."""
        try:
            return {auth["key"]: auth["value"] for auth in session.configuration.auth_settings().values()}
        except Exception as error:  # as in _open
            self._session = None
            raise LinkDown(f"cannot renew the credential for the API server: {error}") from None

    def _open(self) -> _Session:
        if time.monotonic() < self._not_before:
            raise _busy()
        with self._lock:
            try:
                session = self._session = self._session or _load(self._cluster)
            except Exception as error:  # The client passes on whatever its YAML, TLS and plugins raise.
                source = self._cluster.kubeconfig or "the account of the bridge's pod, as KUBECONFIG is not set"
                # YAML's further lines quote the file, which has the credential.
                raise LinkDown(f"cannot use {source}: {next(iter(str(error).splitlines()), repr(error))}") from None
        return session


def _load(cluster: Cluster) -> _Session:
    configuration = client.Configuration()
    if cluster.kubeconfig:
        config.load_kube_config(cluster.kubeconfig, client_configuration=configuration, persist_config=False)
        namespace = config.list_kube_config_contexts(cluster.kubeconfig)[1]["context"].get("namespace")
    else:
        config.load_incluster_config(configuration)
        namespace = _OWN_NAMESPACE.read_text().strip()
    if not (cluster.namespace or namespace):
        raise Error("its context names no namespace, and NAMESPACE is not set")
    return _Session(configuration, RESTClientObject(configuration).pool_manager, cluster.namespace or namespace)


def _parsed(body: bytes) -> Object:
    with contextlib.suppress(ValueError):
        if isinstance(found := json.loads(body), dict) and "metadata" in found:
            return found
    raise LinkDown(f"something other than an API server answers: {body[:100]!r}")


def _busy() -> LinkDown:
    return LinkDown("the API server has too many requests (429), so the bridge waits for as long as it asks")
