"""Brings the files that a job will open by xrootd into the input cache before the job is sent."""

from __future__ import annotations

import re

from condor_hooks.common.errors import Error
from condor_hooks.condor.jobad import Ad
from condor_hooks.hook import credentials
from condor_hooks.hook.client import Client
from condor_hooks.protocol.messages import FOR_READ, TransferRequest

_MAX_FILES = 1000


def run(job: Ad, identity: dict[str, str], sandbox: str, client: Client) -> None:
    """A file that cannot be fetched holds no job. The job gets the error if it opens that file."""
    urls = [url.partition("?")[0] for url in re.findall(r"[^,\s]+", job.text("XrootdInputs") or "")]
    if len(urls) > _MAX_FILES:
        raise Error(f"XrootdInputs names more than {_MAX_FILES} files")
    if wrong := next((url for url in urls if not url.lower().startswith("root://")), ""):
        raise Error(f"XrootdInputs has {wrong[:200]}, which is no root:// URL")
    wanted = {str(number): TransferRequest(url, "", [], FOR_READ) for number, url in enumerate(dict.fromkeys(urls))}
    ended = 0
    while ended < len(wanted):
        own = credentials.of_job(job, sandbox)
        ended = len(client.call("fetch", stages=wanted, identity=identity, credentials=own, seconds=5).verdicts or ())
