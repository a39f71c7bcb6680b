"""Supervised links to a login host, over the system's own OpenSSH client."""

from condor_hooks import Error


class LinkDown(Error):
    """The other side could not be asked, so nothing is known about what it did."""
