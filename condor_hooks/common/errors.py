"""The errors that pass between packages."""

import contextlib
from typing import Iterator


class Error(Exception):
    """A failure whose text is one line that an administrator can act on."""


class StoreError(Error):
    """A change could not be stored, as on a full disk, and so has not happened. It can be tried again."""


class Refused(Exception):
    """What was read is not what its format allows."""


class Damaged(Refused):
    """What was read is incomplete or fails its checksum. It may be whole when read again."""


@contextlib.contextmanager
def os_errors_as(text: str) -> Iterator[None]:
    """Turn an OSError into an Error that has this text, followed by the system's reason."""
    try:
        yield
    except OSError as error:
        raise Error(f"{text}: {error.strerror or error}") from None
