"""A site's sessions with grid storage. Each has one server and one credential, and waits a while for more work."""

from __future__ import annotations

import contextlib
import os
import pkgutil
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

from condor_hooks.common.errors import Error
from condor_hooks.data.credentials import MAX_SIZE, Credential, token_in
from condor_hooks.data.grid.base import GridStorage, Reach
from condor_hooks.data.settings import TransferSettings
from condor_hooks.data.storage import urls

# Each is imported at first use, since it needs a large library.
_CLASSES = {
    urls.XROOTD: "condor_hooks.data.grid.xrootd:XrootdStorage",
    urls.HTTP: "condor_hooks.data.grid.webdav:WebdavStorage",
}
_MAX_IDLE = 16
_GRID_AUTHORITIES = "/etc/grid-security/certificates"


class _Idle(NamedTuple):
    key: tuple[str, Credential]
    session: GridStorage
    since: float


class GridSessions:
    def __init__(self, settings: TransferSettings) -> None:
        self._settings = settings
        addresses = [url.address for url in settings.prefix_urls if url.protocol != urls.SSH]
        authorities = settings.storage_ca or (_GRID_AUTHORITIES if os.path.isdir(_GRID_AUTHORITIES) else "")
        self._reach = Reach(addresses, settings.storage_redirects, authorities, settings.stall_timeout)
        self._idle: list[_Idle] = []
        self._lock = threading.Lock()

    def serves(self, endpoint: str) -> bool:
        return endpoint in {*self._settings.endpoints} - {*self._settings.ssh_hosts}

    def site_credential(self) -> Credential:
        """It is read at each use, so a renewed one needs no restart. Raises an Error."""
        token, proxy = _read(self._settings.storage_token), _read(self._settings.storage_proxy)
        if self._settings.storage_token and not token_in(token):
            raise Error(f"the site's file {self._settings.storage_token} holds no token")
        return Credential(token_in(token), proxy)

    @contextlib.contextmanager
    def take(self, endpoint: str, credential: Credential) -> Iterator[GridStorage]:
        key, url = (endpoint, credential), urls.of_endpoint(endpoint)
        with self._lock:
            found = next((idle for idle in reversed(self._idle) if idle.key == key and not idle.session.is_lost), None)
            self._idle = [idle for idle in self._idle if idle is not found]
        session = found.session if found else pkgutil.resolve_name(_CLASSES[url.protocol])(url, credential, self._reach)
        try:
            yield session
        except BaseException:  # It may be in the middle of a call.
            session.close()
            raise
        with self._lock:
            self._idle.append(_Idle(key, session, time.monotonic()))

    def disconnect_if_idle(self, seconds: float) -> None:
        with self._lock:
            oldest, before = time.monotonic() - seconds, self._idle
            self._idle = [idle for idle in before[-_MAX_IDLE:] if idle.since > oldest]
            unwanted = before[: len(before) - len(self._idle)]
        for idle in unwanted:
            idle.session.close()


def _read(path: str) -> str:
    if not path:
        return ""
    try:
        with open(path, encoding="ascii", errors="replace") as file:
            return file.read(MAX_SIZE)
    except OSError as error:
        raise Error(f"the bridge cannot read the site's credential {path}: {error.strerror}") from None
