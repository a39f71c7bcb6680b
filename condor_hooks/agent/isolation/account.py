"""Finds what on a node is the account's own: its folders, keys and secrets, and the sockets that trust its uid."""

import collections
import contextlib
import functools
import glob
import os
import pwd
import re
import stat
import subprocess
from typing import Dict, Iterator, List, Sequence

from condor_hooks.common.files import read_end
from condor_hooks.protocol import layout

OPEN_TO_ALL = stat.S_IROTH | stat.S_IXOTH
MAX_ENTRIES = 150  # A folder with more, unless it is the system's or the account's, is one of homes or projects.
_SYSTEM = re.compile(r"/((s?bin|boot|cvmfs|dev|etc|lib(64)?|opt|proc|run|sys|tmp|usr|var)(/|$)|$)")
_MAX_LOOKS, _SHALLOW = 500, 2  # Every node of an allocation searches the same shared filesystem at once.
_CREDENTIAL_VARIABLES = ("BEARER_TOKEN_FILE", "KRB5CCNAME", "SSH_AUTH_SOCK", "X509_USER_PROXY", "XDG_RUNTIME_DIR")
_SECRET_VARIABLE = re.compile(r"(?i)(^|_)(JWT|TOKEN|SECRET|PASSWORD|PASSWD|COOKIE|KEY|CREDENTIALS?)(_|$)")
_SSH_FILES = re.compile(r"(?m)^(?:identityfile|certificatefile|identityagent|controlpath) (.+)$")


def account_paths(rendezvous: str, scratch: str) -> List[str]:
    """What no job may reach. `scratch` is the agent's own folder."""
    homes = [os.environ.get("HOME", "")]
    with contextlib.suppress(KeyError):
        homes.append(pwd.getpwuid(os.getuid()).pw_dir)
    paths = [*homes, *(os.path.join(home, ".ssh") for home in homes), rendezvous, scratch, os.path.dirname(scratch)]
    paths += [re.sub("^[A-Z]+:+", "", os.environ.get(name, "")) for name in _CREDENTIAL_VARIABLES]
    # Other bridges and other allocations of the account have their folders beside ours.
    paths += map(os.path.dirname, _beside(rendezvous, "*/" + layout.REPORTS))
    return [*paths, *_beside(scratch, "condor-hooks.*"), *ssh_keys([])]


def harmless_environment() -> Dict[str, str]:
    """The agent's own variables, for a prologue. A job can read them there, so those that hold secrets are left out."""
    return {name: value for name, value in os.environ.items() if not _SECRET_VARIABLE.search(name)}


def ssh_keys(options: Sequence[str], host: str = "localhost") -> List[str]:
    """The files with which ssh would log in, wherever its options and its configuration have put them."""
    try:
        printed = subprocess.check_output(["ssh", "-G", *options, "--", host], stderr=subprocess.DEVNULL, timeout=30)
    except (OSError, subprocess.SubprocessError):
        return []
    return [os.path.expanduser(path) for path in _SSH_FILES.findall(os.fsdecode(printed))]


@functools.lru_cache(maxsize=1)
def closed_paths() -> List[str]:
    """What the account has closed to others, near the top of each filesystem and where its variables point."""
    top = ["/" + name for name in os.listdir("/")]
    paths = map(os.path.realpath, (*filter(os.path.isabs, os.environ.values()), *top))
    return search_closed([path for path in dict.fromkeys(paths) if not is_the_systems(path)])


def search_closed(paths: Sequence[str]) -> List[str]:
    waiting, seen, found = collections.deque(paths), 0, []
    while waiting and seen < _MAX_LOOKS:
        path, seen = waiting.popleft(), seen + 1
        with contextlib.suppress(OSError, KeyError):
            status = os.lstat(path)
            if stat.S_ISLNK(status.st_mode):
                continue
            if status.st_uid == os.getuid() and not status.st_mode & OPEN_TO_ALL:
                found.append(path)
            elif stat.S_ISDIR(status.st_mode) and (status.st_uid == os.getuid() or path.count("/") <= _SHALLOW):
                names = os.listdir(path)
                names = sorted(names) if len(names) <= MAX_ENTRIES else [pwd.getpwuid(os.getuid()).pw_name]
                waiting.extend(os.path.join(path, name) for name in names)
    return found


def is_rendezvous(path: str) -> bool:
    return os.path.isdir(os.path.join(path, layout.REPORTS))


def is_the_systems(path: str) -> bool:
    return _SYSTEM.match(path) is not None


def owns(path: str) -> bool:
    return os.path.exists(path) and os.stat(path).st_uid == os.getuid()


def _beside(path: str, pattern: str) -> List[str]:
    return glob.glob(os.path.join(glob.escape(os.path.dirname(path)), pattern))


def sockets() -> Iterator[str]:
    """A read-only mount does not close a socket. A daemon's whole folder goes, since Slurm adds one for each step."""
    for path in set(re.findall(r"(?m)^(?:\S+ +){7}(/.*)$", read_end("/proc/net/unix", 16 << 20))):
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK(os.lstat(path).st_mode):
                folder = os.path.realpath(os.path.dirname(path))
                whole = folder.count("/") > 2 and not owns(folder)
                yield folder if whole else os.path.join(folder, os.path.basename(path))
