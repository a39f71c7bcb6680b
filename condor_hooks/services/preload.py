"""How cvmfs_preload is called, and what it demands of a server and of its keys."""

from __future__ import annotations

import getopt
import glob
import os
import re
import shutil
import subprocess
import time
from collections.abc import Iterator, Sequence

from condor_hooks.common.errors import Error
from condor_hooks.services.settings import Repository

KEYS = "/etc/cvmfs/keys"  # where CVMFS's packages put a folder of keys for each domain
_OPTIONS = "u:r:k:m:x:d:n:t:a:vh"


def command(preload: Sequence[str], repository: Repository) -> list[str]:
    """Without -k, the program has only CERN's keys."""
    has_keys = any(word.startswith("-k") for word in preload[1:])
    domain = os.path.join(KEYS, repository.name.partition(".")[2])
    is_installed = os.path.isdir(domain) and _key_files(domain)
    keys = ["-k", domain] if _is_plain(preload) and is_installed and not has_keys else []
    return [*preload, *keys, "-u", repository.url, "-m", repository.name]


def fetch(repository: Repository, name: str, *, follow_redirects: bool = True) -> tuple[int, str, bytes]:
    """The status, its reason and the start of one of the repository's own files."""
    import requests  # which costs a daemon without replicas a quarter of a second

    url, headers = f"{repository.url}/{name}", {"Cache-Control": "no-cache"}
    try:
        with requests.get(url, headers=headers, timeout=30, stream=True, allow_redirects=follow_redirects) as answer:
            return answer.status_code, answer.reason, next(answer.iter_content(1 << 16), b"")
    except (requests.RequestException, ValueError) as error:
        cause: BaseException = error
        while cause.__context__ is not None:
            cause = cause.__context__
        raise Error(f"cannot read {url}: {cause}") from None


def published_revision(repository: Repository) -> int:
    """From the manifest's head, whose lines each start with a letter. cvmfs_preload checks its signature."""
    url = f"{repository.url}/.cvmfspublished"
    status, reason, content = fetch(repository, ".cvmfspublished")
    if status != 200:
        raise Error(f"{url} answers {status} {reason}")
    head = content.partition(b"\n--")[0].decode("ascii", "replace")
    fields = {line[0]: line[1:] for line in head.splitlines() if line}
    if not re.fullmatch(r"[0-9]{1,18}", fields.get("S", "")) or fields.get("N") != repository.name:
        raise Error(f"{url} is not the manifest of {repository.name}")
    return int(fields["S"])


def server_problem(repository: Repository) -> str:
    status, reason, _ = fetch(repository, ".cvmfs_master_replica", follow_redirects=False)
    if 300 <= status < 400:
        return f"{repository.url} redirects, and cvmfs_preload does not follow: name the server that it leads to"
    if status != 200:
        return (
            f"{repository.url}/.cvmfs_master_replica answers {status} {reason}, so cvmfs_preload refuses this server:"
            " name the Stratum 0, or a Stratum 1 that allows replication"
        )
    return ""


def option_problems(preload: Sequence[str]) -> Iterator[str]:
    if not _is_plain(preload):
        return
    try:
        options, _ = getopt.gnu_getopt(list(preload[1:]), _OPTIONS)
    except getopt.GetoptError as error:
        yield f"cvmfs_preload would fail: {error.msg}"
        return
    for option in (option for option, _ in options if option[1] in "urmdvh"):
        yield f"leave {option} out: the bridge sets -u, -r, -m and -d from the other knobs"
    if sum(option == "-k" for option, _ in options) > 1:
        yield "only the last -k counts: give one folder, or files joined by colons"


def key_problem(preload: Sequence[str], repository: Repository) -> str:
    """Whether the keys fit the repository's whitelist, which is the first signature that cvmfs_preload checks."""
    if not _is_plain(preload) or any(option_problems(preload)):
        return ""
    given = dict(getopt.gnu_getopt(command(preload, repository)[1:], _OPTIONS)[0]).get("-k")
    if given is None:
        if repository.name.endswith(".cern.ch"):
            return ""
        domain = os.path.join(KEYS, repository.name.partition(".")[2])
        return f"cvmfs_preload has only CERN's keys: put that of {repository.name} into {domain}, or add -k FILE"
    keys = _key_files(given)
    if not keys:
        return f"-k {given} has no file whose name ends in .pub"
    for key in (key for key in keys if not (os.path.isfile(key) and os.access(key, os.R_OK))):
        return f"HTCondor's user cannot read the key file {key}"
    status, _, whitelist = fetch(repository, ".cvmfswhitelist")
    letter = re.fullmatch(rb"(?s)\d{14}\nE(\d{14})\n.*?\n--\n([^\n]+)\n(.+)", whitelist)
    if status != 200 or letter is None or not shutil.which("openssl"):  # cvmfs_preload will say what it makes of it.
        return ""
    if letter[1].decode() < time.strftime("%Y%m%d%H%M%S", time.gmtime()):
        return f"the whitelist of {repository.name} has expired: its administrator must sign it again"
    if letter[2] not in (_recovered(letter[3], key) for key in keys):
        return f"no key in {given} has signed {repository.name}"
    return ""


def _is_plain(preload: Sequence[str]) -> bool:
    """Of a site's own wrapper, nothing is known."""
    return os.path.basename(preload[0]) == "cvmfs_preload"


def _key_files(given: str) -> list[str]:
    if os.path.isdir(given):
        return sorted(glob.glob(os.path.join(glob.escape(given), "*.pub")))
    return given.split(":")


def _recovered(signature: bytes, key: str) -> bytes:
    argv = ["openssl", "pkeyutl", "-verifyrecover", "-pubin", "-inkey", key]
    return subprocess.run(argv, input=signature, capture_output=True).stdout
