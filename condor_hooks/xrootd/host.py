"""What the redirector needs of the host that it runs on."""

from __future__ import annotations

import os
import pwd
import re
import shutil
import socket
from collections.abc import Iterator, Mapping

from condor_hooks.common.errors import os_errors_as
from condor_hooks.xrootd.settings import DAEMON, PREFIX, Settings

PROGRAMS = ("cmsd", "xrootd")  # in the order of their start


def addresses(host: str) -> set[str]:
    try:
        return {str(entry[4][0]) for entry in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)}
    except OSError:
        return set()


def runs_redirector(config: Mapping[str, str]) -> bool:
    return DAEMON in re.findall(r"\w+", config.get("DAEMON_LIST", "").upper())


def problems(settings: Settings) -> Iterator[str]:
    """What would keep the redirector from starting, or from reaching its own cmsd."""
    for program in PROGRAMS:
        if not shutil.which(program):
            yield f"{program} is not on the PATH: install xrootd-server"
    if not any(map(_is_own, addresses(settings.redirector.host))):
        yield f"{PREFIX}REDIRECTOR = '{settings.redirector}': expected a name of this host, where the redirector runs"


def account_problems(settings: Settings, config: Mapping[str, str]) -> Iterator[str]:
    """What would keep the redirector's account from writing its state and its log, judged by the folders' modes."""
    name = config.get(f"{DAEMON}_USERID", "")
    try:
        account = pwd.getpwnam(name)
    except KeyError:
        account = None
    if account is None or account.pw_uid == 0:
        yield f"{DAEMON}_USERID = {name!r}: expected an account that exists, other than root"
        return
    folder, log = settings.state_dir, config.get(f"{DAEMON}_LOG", "")
    while not os.path.exists(folder):
        folder = os.path.dirname(folder)
    if not _can_write(account, folder):
        yield f"{PREFIX}STATE_DIR = {settings.state_dir!r}: expected a folder that {name} can write or make"
    if not _can_write(account, os.path.dirname(log)):
        yield f"{DAEMON}_LOG = {log!r}: expected a file in a folder that {name} can write"


def expect_free_ports(settings: Settings) -> None:
    ports = {
        f"REDIRECTOR = '{settings.redirector}'": settings.redirector.port,
        f"CMSD_PORT = '{settings.cmsd_port}'": settings.cmsd_port,
    }
    for setting, port in ports.items():
        with socket.socket() as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            with os_errors_as(f"{PREFIX}{setting}: expected a port that is free"):
                probe.bind(("", port))


def _is_own(address: str) -> bool:
    try:
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as probe:
            probe.bind((address, 0))
    except OSError:
        return False
    return True


def _can_write(account: pwd.struct_passwd, folder: str) -> bool:
    if not os.path.isdir(folder):
        return False
    status = os.stat(folder)
    groups = os.getgrouplist(account.pw_name, account.pw_gid)
    shift = 6 if status.st_uid == account.pw_uid else 3 if status.st_gid in groups else 0
    return status.st_mode >> shift & 0o3 == 0o3
