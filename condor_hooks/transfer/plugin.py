"""The file transfer plugin for scp:// and sftp://, which the starter runs as the job's user."""

from __future__ import annotations

import collections
import os
import re
import time
from collections.abc import Sequence
from pathlib import Path

from condor_hooks.common.errors import Error
from condor_hooks.condor import config
from condor_hooks.condor.jobad import Ad
from condor_hooks.data.copy import CopyFile, CopyItem
from condor_hooks.data.storage import SCHEMES, urls
from condor_hooks.ssh.login import Access
from condor_hooks.transfer import ads, cleanup, retry, settings
from condor_hooks.transfer.ads import Request

_KEY, _KNOWN_HOSTS = "SshKeyFile", "SshKnownHostsFile"


def run(infile: str, outfile: str, upload: bool) -> bool:
    """Returns whether all transfers succeeded."""
    return ads.answer(infile, outfile, lambda requests: _transfer(requests, upload))


def _transfer(requests: Sequence[Request], upload: bool) -> ads.Results:
    knobs = settings.load(config.read())
    servers: dict[tuple[str, str], dict[Request, CopyItem]] = collections.defaultdict(dict)
    for request in requests:
        try:
            scheme, host, path = urls.parse(request.url)
            if scheme not in SCHEMES:
                raise Error("expected a URL such as scp://[user@]host[:port]/path")
        except Error as error:
            yield request, ads.result(request, str(error))
            continue
        path = re.sub(r"^/~/+", "./", path)
        paths = (request.local, path) if upload else (path, request.local)
        servers[scheme, host][request] = CopyItem(*paths)

    job = Ad.read(os.environ["_CONDOR_JOB_AD"]) if os.path.exists(os.environ.get("_CONDOR_JOB_AD", "")) else Ad(b"")
    with cleanup.watched_folder() as folder:
        options = _credentials(job, folder)
        for (scheme, host), items in servers.items():
            access, began = Access("storage", [host], [*options, *knobs.ssh_options], knobs.stall_timeout), time.time()
            tries = retry.transfer(
                [*items.values()], upload, scheme, access, knobs, folder, job.text("GlobalJobId") or ""
            )
            statistics = {"TransferStartTime": began, "TransferEndTime": time.time()}
            counted: set[CopyFile] = set()  # a file is listed beside its folder on HTCondor 23
            for request, item in items.items():
                files = {file for file in item.files or () if file.is_done and file.size > 0} - counted
                counted |= files
                size = sum(file.size for file in files)
                sizes = {"TransferFileBytes": size, "TransferTotalBytes": size, "TransferTries": tries}
                yield request, ads.result(request, item.error, **statistics, **sizes)


def _credentials(job: Ad, folder: Path) -> list[str]:
    """Options for the files that the job brings. Without them, ssh uses the user's own."""
    options = []
    for attribute, option in ((_KEY, "IdentityFile"), (_KNOWN_HOSTS, "UserKnownHostsFile")):
        name = job.text(attribute)
        if not name:
            continue
        # A copy has the mode that ssh insists on, and a name in which it expands nothing.
        copy = folder / attribute
        try:
            with open(name if os.path.exists(name) else os.path.basename(name), "rb") as source:
                content = source.read(16 << 20)
        except OSError as error:
            raise Error(f"cannot read {attribute} {name}: {error.strerror}. Is it in transfer_input_files?") from None
        with open(os.open(copy, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as target:
            target.write(content)
        options += [f"-o{option}={copy}", *(["-oIdentitiesOnly=yes"] if attribute == _KEY else [])]
    return options
