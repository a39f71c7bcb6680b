"""Centres purge empty folders and old files, also under a node that is at work."""

import contextlib
import logging
import os
import tempfile

from condor_hooks.agent.context import NodeContext
from condor_hooks.protocol import layout

log = logging.getLogger(__name__)


class SharedFiles:
    """What a node needs on the shared filesystem for as long as it runs."""

    def __init__(self, context: NodeContext) -> None:
        self._allocation, self._reports = context.shared(context.node.allocation), context.shared(layout.REPORTS)
        self._folders = [context.shared(context.node.orders), context.shared(context.node.data), self._reports]
        self._bundle = os.path.join(self._allocation, layout.AGENT)  # Python reads it again for each bundled file.
        with open(self._bundle, "rb") as bundle:
            self._code = bundle.read()
        for folder in self._folders:
            os.makedirs(folder, 0o700, exist_ok=True)

    def repair(self) -> bool:
        """Returns False if the allocation's own folder is gone from a filesystem that works.

        That cannot be repaired. The bridge may have given the allocation up, and what hid the folder from running
        jobs has gone with it.
        """
        if _is_absent(self._allocation):
            return not (os.path.isdir(self._reports) and _is_absent(self._allocation))
        for folder in filter(_is_absent, self._folders):
            with contextlib.suppress(OSError):
                os.mkdir(folder, 0o700)
        if _is_absent(self._bundle):
            log.warning("restoring %s, which has been removed", self._bundle)
            # The allocation's other nodes do the same at the same time.
            with contextlib.suppress(OSError), tempfile.NamedTemporaryFile(dir=self._allocation) as aside:
                aside.write(self._code)
                aside.flush()
                os.rename(aside.name, self._bundle)
        return True


def _is_absent(path: str) -> bool:
    """Other errors, such as those of a filesystem that is down, say nothing about the file."""
    try:
        os.stat(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return False
