"""Reads the folders that roles use, and carries out a plan's steps."""

from __future__ import annotations

import contextlib
import os
import stat
import tempfile
from pathlib import Path

from condor_hooks.common.errors import Error
from condor_hooks.install.places import POOL_DROP_IN, Places
from condor_hooks.install.plan import KEEP, REMOVE, Found, Step

# What HTCondor passes over in a config.d, by its default LOCAL_CONFIG_DIR_EXCLUDE_REGEXP.
_BACKUPS = ("~", ".rpmsave", ".rpmnew", ".dpkg-old", ".dpkg-dist", ".cfsaved")


def survey(places: Places) -> dict[Path, Found]:
    present = {}
    patterns = dict.fromkeys((places.config_dir, places.ce_config_dir, places.libexec, places.share), "[!.#]*")
    patterns.setdefault(POOL_DROP_IN.parent, POOL_DROP_IN.name)
    try:
        for folder, pattern in patterns.items():
            for path in sorted(places.on_disk(folder).glob(pattern)):
                if path.is_symlink():  # the site's arrangement, whatever it leads to
                    present[folder / path.name] = Found("", 0)
                elif path.is_file() and not path.name.endswith(_BACKUPS):
                    text = path.read_bytes().decode("utf-8", "surrogateescape")
                    present[folder / path.name] = Found(text, stat.S_IMODE(path.stat().st_mode))
    except OSError as error:
        raise Error(f"cannot read {error.filename}: {error.strerror}; run this as root") from None
    return present


def take(step: Step, places: Places) -> None:
    path = places.on_disk(step.path)
    try:
        if step.verb == REMOVE:
            path.unlink()
            if step.path.parent in (places.libexec, places.share):
                with contextlib.suppress(OSError):
                    path.parent.rmdir()
        elif step.verb != KEEP:
            _write(path, step)
    except OSError as error:
        hint = "; run this as root, or give it a --root" if isinstance(error, PermissionError) else ""
        raise Error(f"cannot {step.verb} {path}: {error.strerror}{hint}") from None


def _write(path: Path, step: Step) -> None:
    for folder in reversed(path.parents):
        if not folder.exists():
            folder.mkdir()
            folder.chmod(0o755)  # whatever the umask: jobs run these programs
    # A daemon may read its configuration at any moment, and passes over a name that starts with a dot.
    descriptor, partial = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with open(descriptor, "wb") as target:
            target.write(step.text.encode())
            target.flush()
            os.fchmod(descriptor, step.mode)
            os.fsync(descriptor)
        os.rename(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)
