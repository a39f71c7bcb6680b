"""Finds a job's own token and proxy in its sandbox on the bridge, for the transfer queue."""

from __future__ import annotations

import contextlib
import os
import re

from condor_hooks.common.errors import Error
from condor_hooks.condor import jobad
from condor_hooks.condor.jobad import Ad
from condor_hooks.data.credentials import ANONYMOUS, MAX_SIZE, Credential, JobCredentials, claims, token_in
from condor_hooks.protocol.messages import SCRATCH

FOLDER = ".condor_creds"
_MAX_TOKENS = 20


def of_job(job: Ad, sandbox: str) -> JobCredentials | None:
    def read(name: str) -> str:
        with contextlib.suppress(OSError, ValueError), open(os.path.join(sandbox, name), "rb") as file:
            return file.read(MAX_SIZE).decode("ascii", "replace")
        return ""

    names = []
    with contextlib.suppress(OSError):
        names = sorted(name for name in os.listdir(os.path.join(sandbox, FOLDER)) if name.endswith(".use"))
    found = {name.removesuffix(".use"): token_in(read(f"{FOLDER}/{name}")) for name in names[:_MAX_TOKENS]}
    tokens = {service: token for service, token in found.items() if token}
    # A token that is no JWT is that of some other service, such as Box, unless the job says otherwise.
    grid_tokens = [token for token in tokens.values() if claims(token)]
    candidates = [
        token_in(_environment(job).get("BEARER_TOKEN", "")),
        *(token_in(read(name)) for name in token_files(job)),
        tokens.get("scitokens", ""),
        *(grid_tokens if len(grid_tokens) == 1 else ()),
    ]
    usual = Credential(next(filter(None, candidates), ""), read(os.path.basename(job.text("x509userproxy") or "")))
    return JobCredentials(usual, tokens) if usual != ANONYMOUS or tokens else None


def token_files(job: Ad) -> list[str]:
    """The names in the sandbox that the job gives for its token."""
    named = re.sub(rf"^({SCRATCH}|\.)/", "", _environment(job).get("BEARER_TOKEN_FILE", ""))
    names = [named if named.startswith(f"{FOLDER}/") else os.path.basename(named), job.text("ScitokensFile") or ""]
    return [name for name in (names[0], os.path.basename(names[1])) if name and ".." not in name.split("/")]


def _environment(job: Ad) -> dict[str, str]:
    """The hook holds a job whose environment is malformed, with a better reason."""
    with contextlib.suppress(Error):
        return jobad.environment(job, "")
    return {}
