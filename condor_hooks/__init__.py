"""HTCondor extensions that turn supercomputer nodes into ordinary slots."""

__version__ = "0.2.0"
