"""Container images from registries: which ones jobs may name, and how the bridge makes a SIF file of one."""

from condor_hooks.common.errors import Error


class ImageError(Error):
    """An image cannot be had, and the job that needs it is held."""
