"""HTCondor extensions that turn supercomputer nodes into ordinary slots."""

__version__ = "0.1.0"


class Error(Exception):
    """A failure whose text is one line that an administrator can act on."""
