"""Bearer tokens and their files. A signature is not verified here: the schedd that receives the token does that."""

from __future__ import annotations

import base64
import contextlib
import json
import os
import stat
from collections.abc import Sequence
from dataclasses import dataclass

from condor_hooks.common import inputs
from condor_hooks.common.errors import Error, os_errors_as
from condor_hooks.common.text import bytes_of
from condor_hooks.condor import identity
from condor_hooks.routing.settings import TokenRule


@dataclass(frozen=True)
class Token:
    issuer: str
    subject: str
    groups: tuple[str, ...]
    scopes: tuple[str, ...]
    expiry: float

    @classmethod
    def read(cls, path: str) -> Token:
        with os_errors_as(f"cannot read {path}"):
            content = bytes_of(inputs.read_text(path))
        try:
            _, payload, _ = content.strip().split(b".")
            claims = json.loads(base64.urlsafe_b64decode(payload + b"=="))
            groups, scopes = tuple(map(str, claims.get("wlcg.groups", ()))), tuple(claims.get("scope", "").split())
            return cls(str(claims["iss"]), str(claims.get("sub", "")), groups, scopes, float(claims["exp"]))
        except (ValueError, LookupError, TypeError, AttributeError):
            raise Error(f"{path} holds no token with an issuer and an expiry") from None

    def attributes(self) -> dict[str, str]:
        """The attributes that the schedd gives a job that was submitted with this token."""
        values = {
            "AuthTokenIssuer": self.issuer,
            "AuthTokenSubject": self.subject,
            "AuthTokenGroups": ",".join(self.groups),
            "AuthTokenScopes": ",".join(self.scopes),
        }
        return {name: value for name, value in values.items() if value}

    def account(self, rules: Sequence[TokenRule]) -> str | None:
        fitting = (rule for rule in rules if rule.issuer == self.issuer and rule.group in ("*", *self.groups))
        return next((rule.account.partition("@")[0] for rule in fitting), None)


def is_exposed(path: str, condor_ids: str) -> bool:
    """Whether an account other than HTCondor's own can read this file."""
    status = os.stat(path)
    return bool(status.st_mode & 0o044) or status.st_uid not in (0, _owner(condor_ids))


def protect(path: str, condor_ids: str) -> bool:
    """Close a token's file to the jobs' accounts, and return whether that was needed and possible."""
    with contextlib.suppress(OSError):  # `checks` reports a file that is missing or still open.
        if is_exposed(path, condor_ids):
            # Any group but root's and HTCondor's limits whose jobs may use the token. If all could, they still may.
            for_all = os.stat(path).st_mode & stat.S_IROTH and os.geteuid() == 0
            os.chown(path, _owner(condor_ids), 0 if for_all else -1)
            os.chmod(path, 0o600)
            return True
    return False


def _owner(condor_ids: str) -> int:
    with contextlib.suppress(KeyError, ValueError):
        return identity.uid(condor_ids)
    return 0
