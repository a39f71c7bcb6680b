"""HTCondor's account, and checks that no job on the bridge can read what lets that account log in."""

from __future__ import annotations

import contextlib
import grp
import importlib.util
import os
import pwd
import shutil
import stat
from collections.abc import Iterator

from condor_hooks.common.errors import Error
from condor_hooks.condor import identity
from condor_hooks.config.settings import PREFIX, Bridge, site_prefix

_SECRETS = ("ssh_key", "totp_secret", "signing_key", "query_token_directory", "storage_key", "export_key", "kubeconfig")


def find(bridge: Bridge) -> pwd.struct_passwd:
    """HTCondor's account."""
    try:
        return pwd.getpwuid(identity.uid(bridge.condor_ids))
    except (KeyError, ValueError):
        raise Error("HTCondor's user, which is condor unless CONDOR_IDS is set, needs an account for ssh") from None


def become(account: pwd.struct_passwd) -> None:
    if os.geteuid() == 0:
        os.initgroups(account.pw_name, account.pw_gid)
        os.setgid(account.pw_gid)
        os.setuid(account.pw_uid)
        os.environ["HOME"] = account.pw_dir
    os.umask(0o077)
    os.chdir("/")


@contextlib.contextmanager
def acting_as(uid: int) -> Iterator[None]:
    """Root should not make or open files in another user's folder. Anyone else stays who they are."""
    before = os.geteuid()
    os.seteuid(before or uid)
    try:
        yield
    finally:
        os.seteuid(before)


@contextlib.contextmanager
def reading_as_root() -> Iterator[None]:
    """For a process that is root only by its real uid, as the monitor is. Unlike seteuid, this spares other threads."""
    if os.getuid() or not os.geteuid():
        yield
        return
    import ctypes

    setfsuid = ctypes.CDLL(None).setfsuid
    setfsuid(0)
    try:
        yield
    finally:
        setfsuid(os.geteuid())


def move_in(account: pwd.struct_passwd, bridge: Bridge) -> None:
    """Make the daemon's folders, of which only root can make the first, and become the account."""
    os.umask(0o022)
    bridge.daemon_dir.parent.mkdir(parents=True, exist_ok=True)
    bridge.daemon_dir.mkdir(0o711, exist_ok=True)
    if os.geteuid() == 0:
        os.chown(bridge.daemon_dir, account.pw_uid, account.pw_gid, follow_symlinks=False)
    become(account)
    bridge.links_dir.mkdir(exist_ok=True)


def check(bridge: Bridge) -> pwd.struct_passwd:
    """Return HTCondor's account, or raise an Error with one line for each knob that is wrong."""
    account, problems = find(bridge), []
    uids = bridge.job_uids
    taken = [user.pw_name for user in (account, *pwd.getpwall()) if user.pw_uid in uids or user.pw_gid in uids]
    taken += [group.gr_name for group in grp.getgrall() if group.gr_gid in uids]
    if taken:
        problems.append(f"{PREFIX}JOB_UIDS = {uids[0]}-{uids[-1]}: expected unused ids, but {taken[0]} has one")
    for site in bridge.hpc_sites.values():
        prefix = site_prefix(site.id)
        if site.has_pods and not importlib.util.find_spec("kubernetes"):
            problems.append(f"{prefix}BATCH_SYSTEM is kubernetes: expected its client, from pip's package kubernetes")
        for name in _SECRETS:
            path, what = {**vars(site), **vars(site.staging)}[name], "folder" if name.endswith("directory") else "file"
            if path and (expected := _absence(path, what) or _exposure(path, what, account)):
                problems.append(f"{prefix}{name.upper()} = {path!r}: expected {expected}")
        if site.totp_secret and os.path.exists(site.totp_secret):
            from condor_hooks.ssh import totp  # Only a site with one-time passwords needs pyotp.

            try:
                totp.read(site.totp_secret)
            except Error as error:
                problems.append(f"{prefix}TOTP_SECRET: {error}")
        if site.login_command and not shutil.which(site.login_command[0]):
            problems.append(f"{prefix}LOGIN_COMMAND = {site.login_command[0]!r}: expected a program that exists")
        if site.registries and not shutil.which(bridge.apptainer):
            problems.append(f"{PREFIX}APPTAINER = {bridge.apptainer!r}: expected Apptainer, for {prefix}REGISTRIES")
        if site.registries and not shutil.which("bwrap"):
            problems.append(f"{prefix}REGISTRIES is set: expected bwrap on the bridge, from the package bubblewrap")
        # Only root reads this one. At a reconfiguration the daemons are no longer root, and may not see it.
        is_open = os.path.exists(path := site.token_directory) and not _private(path, {0, account.pw_uid})
        if path and (expected := _absence(path, "folder") or "a folder of mode 0700" * is_open):
            problems.append(f"{prefix}TOKEN_DIRECTORY = {path!r}: expected {expected}")
        configurations = sorted({("STARTD_CONFIG", node_type.startd_config) for node_type in site.types.values()})
        configurations += sorted({("POD_TEMPLATE", node_type.pod_template) for node_type in site.types.values()})
        hosts = ("SSH_KNOWN_HOSTS", site.ssh_known_hosts), ("STORAGE_KNOWN_HOSTS", site.staging.storage_known_hosts)
        for name, path in (*hosts, *configurations):
            if path and not os.path.isfile(path):
                problems.append(f"{prefix}{name} = {path!r}: expected a file that exists")
    if problems:
        raise Error("\n".join(problems))
    return account


def _absence(path: str, what: str) -> str:
    """What was expected, unless there is a "file" or a "folder" at this path. One out of our sight may be there."""
    try:
        is_folder = stat.S_ISDIR(os.stat(path).st_mode)
    except (FileNotFoundError, NotADirectoryError):
        return f"a {what} that exists, but there is no such {what}"
    except OSError:
        return ""
    return "" if is_folder == (what == "folder") else f"a {what}, but it is a {'folder' if is_folder else 'file'}"


def _exposure(path: str, what: str, account: pwd.struct_passwd) -> str:
    return "" if _private(path, {account.pw_uid}) else f"a {what} that only {account.pw_name} can read"


def _private(path: str, owners: set[int]) -> bool:
    try:
        status = os.stat(path)
    except OSError:
        return False
    return status.st_uid in owners and not status.st_mode & 0o077
