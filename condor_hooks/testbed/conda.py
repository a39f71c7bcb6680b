"""Programs that Debian lacks, from conda-forge, where the supercomputer's hosts see them."""

from __future__ import annotations

import asyncio
import shutil
from pathlib import Path

from condor_hooks.common.errors import Error
from condor_hooks.testbed.rig import apps
from condor_hooks.testbed.root import locked


def install(name: str, *specs: str) -> Path:
    """Returns the program's prefix in the testbed's cache."""
    prefix = apps() / name
    with locked(apps() / "lock"):
        if not (prefix / "installed").exists():
            shutil.rmtree(prefix, ignore_errors=True)
            asyncio.run(_install(specs, prefix))
            (prefix / "installed").touch()
    return prefix


async def _install(specs: tuple[str, ...], prefix: Path) -> None:
    try:
        import rattler
    except ImportError:
        raise Error(f"the testbed fetches {specs[0]} with py-rattler: run `pip install py-rattler`") from None
    records = await rattler.solve(["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, show_progress=False)
