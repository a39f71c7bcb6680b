"""Where a role's files go on this host."""

from __future__ import annotations

import os
import re
import shutil
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from condor_hooks.common.errors import Error
from condor_hooks.condor import config
from condor_hooks.install.roles import CE, Role

COMMAND = "condor-hooks"
CE_CONFIG = Path("/etc/condor-ce/condor_config")
_CONFIG_DIR = Path("/etc/condor/config.d")
# A CE renders this for its batch pool's schedd, wherever its own configuration is.
POOL_DROP_IN = _CONFIG_DIR / "zz-condor-hooks-pool.conf"


@dataclass(frozen=True)
class Places:
    """All but `root` are paths as the host will see them."""

    root: Path
    command: Path
    config_dir: Path
    ce_config_dir: Path

    @property
    def libexec(self) -> Path:
        return self.command.parent.parent / "libexec" / COMMAND

    @property
    def share(self) -> Path:
        return self.command.parent.parent / "share" / COMMAND

    def config_dir_of(self, role: Role) -> Path:
        return self.ce_config_dir if role is CE else self.config_dir

    def on_disk(self, path: Path) -> Path:
        return self.root.joinpath(*path.parts[1:])


def find(root: str | None, prefix: str | None, config_dir: str | None) -> Places:
    """With a root, nothing is asked of this host's HTCondor, since the files are for another."""
    top = Path(os.path.abspath(root or "/"))
    for option, value in (("--prefix", prefix), ("--config-dir", config_dir)):
        if root and value and not os.path.isabs(value):
            raise Error(f"{option} {value!r}: expected an absolute path, as it will be without --root")
    command = Path(os.path.abspath(prefix), "bin", COMMAND) if prefix else _own_command()
    if not re.fullmatch(r"[A-Za-z0-9_./@+-]+", str(command)):
        raise Error(f"HTCondor cannot run {str(command)!r}: install into a path of letters, digits and _ . @ + -")
    if config_dir:
        folder = Path(os.path.abspath(config_dir))
        return Places(top, command, folder, folder)
    folder = _CONFIG_DIR if root else _own_config_dir()
    is_ce = (top / CE_CONFIG.relative_to("/")).exists() and (root or "CONDOR_CONFIG" not in os.environ)
    return Places(top, command, folder, CE_CONFIG.with_name("config.d") if is_ce else folder)


def _own_command() -> Path:
    """Behind any link, so that the programs lie in the virtual environment that the command belongs to."""
    for path in (sys.argv[0], os.path.join(sysconfig.get_path("scripts"), COMMAND), shutil.which(COMMAND) or ""):
        if os.path.basename(path) == COMMAND and os.path.isfile(path):
            return Path(os.path.realpath(path))
    raise Error(f"cannot find the command {COMMAND}: name the folder above its bin with --prefix")


def _own_config_dir() -> Path:
    try:
        folders = re.findall(r"[^,\s]+", config.read().get("LOCAL_CONFIG_DIR", ""))
    except Error as error:
        raise Error(f"{error} Or name its config.d with --config-dir") from None
    if not folders:
        raise Error("LOCAL_CONFIG_DIR is not set: set it, or name a folder that HTCondor reads with --config-dir")
    return _CONFIG_DIR if str(_CONFIG_DIR) in folders else Path(os.path.abspath(folders[-1]))
