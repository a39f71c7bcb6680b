"""What a bearer token says. Its signature is for the schedd that receives it to verify."""

from __future__ import annotations

import base64
import json
from collections.abc import Sequence
from dataclasses import dataclass

from condor_hooks.common.errors import Error
from condor_hooks.routing.settings import Rule


@dataclass(frozen=True)
class Token:
    issuer: str
    subject: str
    groups: tuple[str, ...]
    scopes: tuple[str, ...]
    expiry: float

    @classmethod
    def read(cls, path: str) -> Token:
        try:
            with open(path, "rb") as file:
                _, payload, _ = file.read(1 << 16).strip().split(b".")
            claims = json.loads(base64.urlsafe_b64decode(payload + b"=="))
            groups, scopes = tuple(map(str, claims.get("wlcg.groups", ()))), tuple(claims.get("scope", "").split())
            return cls(str(claims["iss"]), str(claims.get("sub", "")), groups, scopes, float(claims["exp"]))
        except OSError as error:
            raise Error(f"cannot read {path}: {error.strerror}") from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise Error(f"{path} holds no token with an issuer and an expiry") from None

    def attributes(self) -> dict[str, str]:
        """Those that the schedd gives a job that was submitted with this token."""
        values = {
            "AuthTokenIssuer": self.issuer,
            "AuthTokenSubject": self.subject,
            "AuthTokenGroups": ",".join(self.groups),
            "AuthTokenScopes": ",".join(self.scopes),
        }
        return {name: value for name, value in values.items() if value}

    def account(self, rules: Sequence[Rule]) -> str | None:
        fitting = (rule for rule in rules if rule.issuer == self.issuer and rule.group in ("*", *self.groups))
        return next((rule.account.partition("@")[0] for rule in fitting), None)
