"""Checks that no job on the bridge can read what lets the bridge log in."""

from __future__ import annotations

import grp
import os
import pwd

from condor_hooks import Error
from condor_hooks.bridge.settings import PREFIX, Bridge, site_prefix


def check(bridge: Bridge) -> pwd.struct_passwd:
    """Return HTCondor's account, or raise an Error with one line for each knob that is wrong."""
    try:
        account = pwd.getpwuid(int(bridge.condor_ids.split(".")[0])) if bridge.condor_ids else pwd.getpwnam("condor")
    except (KeyError, ValueError):
        raise Error("HTCondor's user, which is condor unless CONDOR_IDS is set, needs an account for ssh") from None
    problems = []
    uids = bridge.job_uids
    taken = [user.pw_name for user in (account, *pwd.getpwall()) if user.pw_uid in uids or user.pw_gid in uids]
    taken += [group.gr_name for group in grp.getgrall() if group.gr_gid in uids]
    if taken:
        problems.append(f"{PREFIX}JOB_UIDS = {uids[0]}-{uids[-1]}: expected unused ids, but {taken[0]} has one")
    for site in bridge.hpc_sites.values():
        prefix = site_prefix(site.id)
        if site.ssh_key and not _private(site.ssh_key, {account.pw_uid}):
            problems.append(f"{prefix}SSH_KEY = {site.ssh_key!r}: expected a file that only {account.pw_name} can read")
        if site.token_directory and not _private(site.token_directory, {0, account.pw_uid}):
            problems.append(f"{prefix}TOKEN_DIRECTORY = {site.token_directory!r}: expected a folder of mode 0700")
        for name, path in (("SSH_KNOWN_HOSTS", site.ssh_known_hosts), ("STARTD_CONFIG", site.startd_config)):
            if path and not os.path.isfile(path):
                problems.append(f"{prefix}{name} = {path!r}: expected a file that exists")
    if problems:
        raise Error("\n".join(problems))
    return account


def _private(path: str, owners: set[int]) -> bool:
    try:
        status = os.stat(path)
    except OSError:
        return False
    return status.st_uid in owners and not status.st_mode & 0o077
