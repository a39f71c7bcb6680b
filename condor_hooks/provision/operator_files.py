"""The two files through which a site's provisioner and its operator talk. They outlast the daemon."""

from __future__ import annotations

from pathlib import Path
from typing import TypeVar

from condor_hooks.common import codec
from condor_hooks.common.errors import Error, Refused
from condor_hooks.common.files import write_atomically
from condor_hooks.provision.records import Control, ProvisionerStatus

T = TypeVar("T")


class OperatorFiles:
    def __init__(self, folder: Path, site: str) -> None:
        self._control, self._status = folder / f"{site}.control", folder / f"{site}.status"

    def control(self) -> Control:
        return _read(Control, self._control) or Control()

    def order(self, control: Control) -> None:
        write_atomically(str(self._control), [codec.seal(control)])

    def status(self) -> ProvisionerStatus | None:
        return _read(ProvisionerStatus, self._status)

    def publish(self, status: ProvisionerStatus) -> None:
        write_atomically(str(self._status), [codec.seal(status)])


def _read(kind: type[T], path: Path) -> T | None:
    try:
        return codec.unseal(kind, path.read_bytes())
    except FileNotFoundError:
        return None
    except PermissionError as error:
        raise Error(f"cannot read {path}: {error.strerror}. Run this as root") from None
    except (OSError, Refused) as error:
        raise Error(f"cannot read {path}: {error}. Remove it to start afresh") from None
