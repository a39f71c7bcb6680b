"""Tokens and proxies for grid storage. The daemon keeps a job's own only in its memory.

The codec reads these annotations at run time, so they are real types.
"""

import base64
import contextlib
import json
import math
from typing import NamedTuple

from condor_hooks.common.errors import Error

MAX_SIZE = 64 << 10


class Credential(NamedTuple):
    """What one session presents. The server takes the one that it knows."""

    token: str = ""
    proxy: str = ""  # a chain of certificates and its key, in PEM

    def __repr__(self) -> str:
        return "Credential(...)"

    @property
    def expires(self) -> float:
        """When its token does, if that says so and is all that there is."""
        expiry = claims(self.token).get("exp")
        return (
            float(expiry) if isinstance(expiry, (int, float)) and abs(expiry) < 2**53 and not self.proxy else math.inf
        )


ANONYMOUS = Credential()


class JobCredentials(NamedTuple):
    usual: Credential
    tokens: dict[str, str]  # by the names of their services

    def __repr__(self) -> str:
        return "JobCredentials(...)"

    def for_service(self, service: str) -> Credential:
        """A URL names a service as `NAME+`, or a service and a handle as `NAME.HANDLE+`."""
        name = service.replace(".", "_")
        if name and name not in self.tokens:
            raise Error(f"the job has no token for the service {service}: name it in use_oauth_services")
        return Credential(self.tokens[name]) if name else self.usual


def token_in(text: str) -> str:
    """HTCondor's OAuth credmon stores the issuer's whole answer, and others store only the token."""
    with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
        text = str(json.loads(text)["access_token"])
    token = text.strip()
    return token if token.isascii() and token.isprintable() and " " not in token else ""


def claims(token: str) -> dict[str, object]:
    """What a JSON web token says of itself. Only the server checks whether that is true."""
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        _, payload, _ = token.split(".")
        found = json.loads(base64.urlsafe_b64decode(payload + "=="))
        return found if isinstance(found, dict) else {}
    return {}
