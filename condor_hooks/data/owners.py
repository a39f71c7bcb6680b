"""Whose job a transfer serves, and the record of the owner for whom each file was stored.

The codec reads these annotations at run time, so they are real types.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Optional, Protocol

# Only the schedd sets these. A submitter can set orig_AuthToken*, RoutedBy and AcctGroup, and the schedd takes
# x509UserProxyVOName from the job's proxy file without checking any signature.
ATTRIBUTES = ("User", "Owner", "AuthTokenIssuer", "AuthTokenSubject", "AuthTokenGroups")


class Owner(NamedTuple):
    user: str = ""  # with its domain, since two access points may each have an alice
    account: str = ""
    issuer: str = ""
    subject: str = ""
    groups: str = ""  # as in AuthTokenGroups: "/cms,/cms/higgs"
    began_unrecorded: Optional[bool] = None  # version 0.1.0 began the attempt, and may have stored part of its output

    @classmethod
    def of(cls, attributes: Mapping[str, str]) -> "Owner":
        user, account, issuer, subject, groups = (attributes.get(name, "") for name in ATTRIBUTES)
        return cls(user or account, account, issuer, subject, groups)

    @property
    def names(self) -> set[str]:
        """Version 0.1.0 knew an attempt's owner only by the account, so files may be recorded under that."""
        return {self.user, self.account} - {""}

    @property
    def vo(self) -> str:
        return self.groups.partition(",")[0].lstrip("/").partition("/")[0]

    def is_named_by(self, name: str) -> bool:
        """The name is an account, a user with its domain, or a token's group, which starts with a slash."""
        if name.startswith("/"):
            return any(f"{group}/".startswith(f"{name.rstrip('/')}/") for group in self.groups.split(",") if group)
        return name in self.names


NOBODY = Owner()


class StoredFile(NamedTuple):
    """One version of a file. It says whose the file at that place is only while the file still looks like this."""

    owner: str
    size: int
    changed: int  # in nanoseconds, by the storage host's clock
    algorithm: str
    digest: str  # of its first piece


class OwnerRecords(Protocol):
    """A place is a server and a path without links. Any method may raise an Error."""

    def find(self, place: str) -> list[StoredFile]: ...

    def replace(self, versions: Mapping[str, Sequence[StoredFile]]) -> None:
        """Make these the only versions at each place, all or none."""
