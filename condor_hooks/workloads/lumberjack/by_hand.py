"""A batch in a folder that a person carries to the supercomputer and back. This runs on the access point."""

from __future__ import annotations

import contextlib
import secrets
import shlex
import time
from collections.abc import Mapping
from importlib import resources
from pathlib import Path

from condor_hooks.backends.start import start_script
from condor_hooks.bridge.workload import allocation_files
from condor_hooks.common.errors import Error, os_errors_as
from condor_hooks.common.files import write_atomically
from condor_hooks.condor.pool import Pool
from condor_hooks.config import loading
from condor_hooks.config.settings import PREFIX, Bridge, Site, site_prefix
from condor_hooks.data.storage.mounted import MountedStorage
from condor_hooks.lumberjack import selection
from condor_hooks.lumberjack.calls import Batch
from condor_hooks.lumberjack.client import AccessPoint
from condor_hooks.lumberjack.folder import BatchFolder
from condor_hooks.protocol import layout
from condor_hooks.provision.matching import ModelSlot
from condor_hooks.provision.records import Allocation
from condor_hooks.workloads.registry import WORKLOADS

_SITE, _RUN = "HAND", "run.sh"
ORIGIN = "by hand"
_UNUSED = {"LOGIN_HOSTS": "none", "DIRECTORY": "/", "EXPORT_SCHEDD": "local", "LUMBERJACK": "true"}


def export(folder: Path, knobs: Mapping[str, str], constraint: str) -> Batch:
    """`knobs` are those of a node type, without their prefix."""
    bridge, site = _settings(knobs)
    home, name, (node_type,) = AccessPoint(ORIGIN), secrets.token_hex(4), site.types.values()
    home.batches()
    model = ModelSlot(site.id, node_type, node_type.site_name, "", time.time(), {})
    if not (jobs := selection.choose(Pool(""), "", model, constraint)):
        raise Error(f"no idle job has opted in to {node_type.site_name} and fits such a node: see docs/lumberjack.md")
    sizes = node_type.nodes, node_type.cores, node_type.lifetime, node_type.drain_period
    allocation = Allocation(node_type.id, node_type.site_name, False, *sizes, time.time(), lumberjack=True)
    files = allocation_files(WORKLOADS, bridge, site, name, allocation)
    files[layout.START_SCRIPT] = start_script(node_type.setup, node_type.prologue)
    script = (resources.files(__package__) / _RUN).read_text().replace("@name@", name)
    with os_errors_as(f"cannot write {folder}"):
        folder.mkdir(0o700, exist_ok=True)
        if any(folder.iterdir()):
            raise Error(f"{folder} is not empty: give each batch a folder of its own")
        folder.chmod(0o700)  # It will have every owner's inputs.
        (folder / name).mkdir()
        for file, content in files.items():
            write_atomically(str(folder / name / file), [content])
        write_atomically(
            str(folder / _RUN), [script.replace("@python@", shlex.quote(node_type.python)).encode()], 0o700
        )
        try:
            return _open(folder, name, home).send(home.export(name, node_type.site_name, jobs))
        except BaseException:
            with contextlib.suppress(Error):  # `lumberjack status` then shows the batch.
                home.forget(name)
            raise


def take_home(folder: Path) -> tuple[int, int, bool]:
    """Returns how many jobs have come home, how many have not, and whether those are idle again."""
    home, name = AccessPoint(ORIGIN), name_of(folder)
    before = {found.name: found for found in home.batches()}.get(name)
    if before is None:
        raise Error(f"this access point has no batch {name}: it has been imported whole, or recalled")
    with os_errors_as(f"cannot use {folder}"):
        carried = _open(folder, name, home)
        finished = carried.last_results()  # before the results are listed
        after, failures = carried.fetch(before)
        for failure in failures.values():
            raise failure
        if missing := (finished or set()) & {*after.paused}:
            lack = f"the results of {len(missing)} more are missing or damaged in {folder}"
            raise Error(
                f"{len(before.paused) - len(after.paused)} jobs came home, but {lack}: copy it again, or recall it"
            )
        if has_ended := finished is not None or not after.paused:
            home.forget(name)
        else:  # The folder may be carried over again.
            carried.send(after)
    return len(before.paused) - len(after.paused), len(after.paused), has_ended


def name_of(folder: Path) -> str:
    names = [path.parent.name for path in folder.glob(f"*/{layout.SETTINGS}")]
    if len(names) != 1:
        raise Error(f"{folder} is not a folder that `condor-hooks lumberjack export` has made")
    return names[0]


def _open(folder: Path, name: str, home: AccessPoint) -> BatchFolder:
    """No link in the folder is followed, since it comes from the supercomputer."""
    return BatchFolder(name, home, lambda _: contextlib.nullcontext(MountedStorage(str(folder), str(folder))))


def _settings(knobs: Mapping[str, str]) -> tuple[Bridge, Site]:
    named = {site_prefix(_SITE) + name.upper(): value for name, value in {**knobs, **_UNUSED}.items()}
    try:
        bridge = loading.load({f"{PREFIX}SITES": _SITE, **named})
    except Error as error:
        raise Error(str(error).replace(site_prefix(_SITE), "")) from None
    return bridge, bridge.hpc_sites[_SITE]
