"""A C library whose functions return a status, and give their results through pointers."""

import contextlib
import ctypes
from typing import Any, Iterator

from condor_hooks.common.errors import Error

MISSING = -1  # The status of a function that the library lacks.


class Failed(Error):
    def __init__(self, text: str, status: int) -> None:
        super().__init__(text)
        self.status = status


class Library:
    def __init__(self, path: str) -> None:
        try:
            self._library = ctypes.CDLL(path)
        except OSError as error:
            raise Failed("no NVIDIA driver: %s" % error, MISSING) from None

    def call(self, name: str, *arguments: Any) -> None:
        """Call a function. Of one named with a version, such as _v2, the first version will do in an older library."""
        for symbol in (name, name.partition("_v")[0]):
            if hasattr(self._library, symbol):
                status = getattr(self._library, symbol)(*arguments)
                if status:
                    raise Failed("%s failed: %s" % (name.partition("_v")[0], self.explain(status)), status)
                return
        raise Failed("the driver lacks %s" % name, MISSING)

    def explain(self, status: int) -> str:
        return "error %d" % status


@contextlib.contextmanager
def unless(*statuses: int) -> Iterator[None]:
    """Leave unknown what fails with one of these statuses."""
    try:
        yield
    except Failed as error:
        if error.status not in statuses:
            raise
