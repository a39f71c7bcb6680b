"""What the roles need of this host: its HTCondor, the installed files, and a place for the bridge's state."""

from __future__ import annotations

import errno
import os
import re
import shutil
import stat
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import condor_hooks
from condor_hooks import __version__
from condor_hooks.bridge import file_owners, ledger, store
from condor_hooks.check import DOUBTFUL, FAILED, GOOD, Finding, verdicts
from condor_hooks.common.errors import Error
from condor_hooks.condor.tools import tool
from condor_hooks.config.settings import PREFIX, Bridge, site_prefix
from condor_hooks.install import stamp
from condor_hooks.install.roles import ROLES, Role
from condor_hooks.monitoring import webhook

_OLDEST, _NEWEST_SERIES = (23, 9), 25
_READ_BY_THE_DAEMON = (
    "ssh_key",
    "ssh_known_hosts",
    "totp_secret",
    "signing_key",
    "query_token_directory",
    "export_key",
    "storage_key",
    "storage_known_hosts",
)


def version() -> Finding:
    try:
        return judge_version(tool("condor_version"))
    except Error as error:
        return Finding(FAILED, "HTCondor", f"{error}: put HTCondor's programs on the PATH")


def judge_version(output: str) -> Finding:
    found = re.search(r"CondorVersion: ((\d+)\.(\d+)\.\d+)", output)
    if found is None:
        return Finding(FAILED, "HTCondor", f"condor_version printed {output[:100]!r}: put HTCondor's own on the PATH")
    if (int(found[2]), int(found[3])) < _OLDEST:
        return Finding(FAILED, "HTCondor", "{} is too old: upgrade to {}.{} or newer".format(found[1], *_OLDEST))
    if int(found[2]) > _NEWEST_SERIES:
        return Finding(DOUBTFUL, "HTCondor", f"{found[1]} is newer than {_NEWEST_SERIES}, the last that was tested")
    return Finding(GOOD, "HTCondor", found[1])


def files(config: Mapping[str, str], sources: Sequence[str], roles: Sequence[Role]) -> Iterator[Finding]:
    problems = [*_outdated(sources), *_programs(config, roles)]
    if os.geteuid() == 0 and any(role.program_knobs for role in roles):
        for path in (condor_hooks.__file__, sys.executable):
            if closed := _first_closed(path):
                problems.append(f"jobs run this installation, and cannot read {closed}: open it, or install elsewhere")
    yield from verdicts("files", problems, f"condor-hooks {__version__}")


def bridge_needs(bridge: Bridge) -> Iterator[Finding]:
    problems, sites = [], bridge.hpc_sites.values()
    if any(site.has_link for site in sites) and not shutil.which("ssh"):
        problems.append("there is no ssh on the PATH: install the OpenSSH client")
    folder = next(path for path in (Path(bridge.state_dir), *Path(bridge.state_dir).parents) if os.path.exists(path))
    if any(node_type.workload.slots_on_bridge for site in sites for node_type in site.types.values()):
        knob = f"{PREFIX}STATE_DIR = {bridge.state_dir!r}"
        if closed := _first_closed(str(folder)):
            problems.append(f"{knob}: expected a folder that jobs can reach, but {closed} is closed to them")
        try:
            os.getxattr(folder, "system.posix_acl_access")
        except OSError as error:
            if error.errno == errno.EOPNOTSUPP:
                problems.append(f"{knob}: expected a local filesystem with POSIX ACLs")
    yield from verdicts("bridge", problems, f"{shutil.disk_usage(folder).free >> 30} GB free for {bridge.state_dir}")


def databases(bridge: Bridge) -> Iterator[Finding]:
    """This process must be HTCondor's user. A database that is missing is left for the daemon to make."""
    problems, whole = [], []
    kinds = {store.FILE: store.Store, ledger.FILE: ledger.Ledger, file_owners.FILE: file_owners.FileOwners}
    for name, database in kinds.items():
        try:
            if os.path.exists(bridge.daemon_dir / name):
                database(bridge.daemon_dir / name, create=False).verify()
                whole.append(f"{name} is whole")
        except Error as error:
            problems.append(str(error))
    yield from verdicts("state", problems, ", and ".join(whole) or "the daemon has yet to make its databases")


def readable_files(bridge: Bridge) -> Iterator[Finding]:
    """This process must be HTCondor's user. Root has found the files, but a folder above one may be closed."""
    for site in bridge.hpc_sites.values():
        knobs = {**vars(site), **vars(site.staging)}
        paths = {site_prefix(site.id) + name.upper(): knobs[name] for name in _READ_BY_THE_DAEMON}
        for node_type in (kind for kind in site.types.values() if not kind.workload.slots_on_bridge):
            paths[site.knob_name(node_type, "STARTD_CONFIG")] = node_type.startd_config
        for knob, path in paths.items():
            if path and not os.access(path, os.R_OK):
                yield Finding(
                    FAILED, "files", f"{knob} = {path!r}: HTCondor's user cannot read it, or enter a folder above it"
                )


def monitor_needs(bridge: Bridge) -> Iterator[Finding]:
    """This process must be HTCondor's user. Nothing is posted, as that would reach people."""
    problems, file = [], bridge.metrics_file
    if file and not os.access(os.path.dirname(file), os.W_OK | os.X_OK):
        problems.append(f"{PREFIX}METRICS_FILE = {file!r}: expected a folder in which HTCondor's user can write")
    if secret := bridge.webhook.startswith("/"):
        try:
            webhook.read_url(bridge.webhook)
        except Error as error:
            problems.append(f"{PREFIX}WEBHOOK: {error}")
    if file or secret:
        yield from verdicts("monitor", problems, "its files are within its reach")


def _outdated(sources: Sequence[str]) -> Iterator[str]:
    ours = {name: role for role in ROLES.values() for name in (role.drop_in, *role.other_drop_ins)}
    for path in (path for path in map(Path, sources) if path.name in ours):
        text = path.read_bytes().decode("utf-8", "surrogateescape")
        found = stamp.read(text)
        if found and found.version != __version__:
            edited = "" if stamp.is_intact(text) else "move your changes to a later file, delete this one, and "
            advice = f"{edited}run `condor-hooks install {ours[path.name].name}`"
            yield f"{path} is from condor-hooks {found.version}: {advice}"


def _programs(config: Mapping[str, str], roles: Sequence[Role]) -> Iterator[str]:
    for name in (name for role in roles for name in role.program_knobs):
        path = config.get(name, "")
        if not (os.path.isfile(path) and os.access(path, os.X_OK)):
            yield f"{name} = {path!r}: expected a program; run `condor-hooks install`"
        elif os.geteuid() == 0 and (closed := _first_closed(path)):
            yield f"{name} = {path!r}: expected a program that all can run, but {closed} is closed to them"


def _first_closed(path: str) -> Path | None:
    """The first folder or file along the path that is closed to a job's account, which is in no group."""
    target = Path(os.path.realpath(path))
    for part in (*reversed(target.parents), target):
        if not part.stat().st_mode & (stat.S_IXOTH if part.is_dir() else stat.S_IROTH):
            return part
    return None
