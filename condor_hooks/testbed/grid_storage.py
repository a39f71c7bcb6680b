"""The xrootd server on the host `storage`, and credentials for it."""

from __future__ import annotations

import json
import secrets
import shutil
import time
from collections.abc import Iterable

from condor_hooks.testbed.host import Host

SITE_TOKEN = "/etc/condor/hpc/storage_token"
_AUTHORITIES = "/etc/grid-security/certificates"


def control(storage: Host, action: str) -> None:
    """`install`, `start` or `stop`."""
    storage.run("bash", "/opt/testbed/xrootd-storage.sh", action)


def trust(storage: Host, hosts: Iterable[Host]) -> None:
    for host in hosts:
        shutil.copytree(storage.path(_AUTHORITIES), host.path(_AUTHORITIES))


def token(storage: Host, scopes: str, subject: str = "site", lifetime: int = 30 * 86400) -> str:
    """Its scopes, such as `storage.read:/private`, are relative to /data."""
    now = int(time.time())
    claims = {"iss": "https://vo.testbed.test", "sub": subject, "aud": "https://wlcg.cern.ch/jwt/v1/any"}
    claims |= {"scope": scopes, "wlcg.ver": "1.0", "jti": secrets.token_hex(8)}
    times = {"iat": now - 600, "nbf": now - 600, "exp": now + lifetime}
    return storage.run("python3", "/opt/testbed/issuer.py", "sign", json.dumps({**claims, **times})).strip()


def proxy(storage: Host, name: str) -> str:
    """The server lets `carol` use /data/private/carol."""
    return storage.run("bash", "/opt/testbed/xrootd-storage.sh", "proxy", name)
