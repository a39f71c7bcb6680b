"""The errors that pass between packages."""


class Error(Exception):
    """A failure whose text is one line that an administrator can act on."""


class StoreError(Error):
    """A change could not be stored, as on a full disk, and so has not happened. It can be tried again."""


class Refused(Exception):
    """What was read is not what its format allows."""


class Damaged(Refused):
    """What was read is incomplete or fails its checksum. It may be whole when read again."""
