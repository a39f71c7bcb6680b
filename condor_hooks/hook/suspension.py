"""condor_suspend and condor_continue. The starter passes neither on, but the startd tells the sandbox of them."""

from __future__ import annotations

import os
import re

from condor_hooks.common.files import read_end, remove_tree, write_atomically
from condor_hooks.hook.client import Client


def follow(folder: str, client: Client) -> None:
    """Order what the slot's ad says, if that has changed. hook.sh looks at the same two files."""
    mark = os.path.join(folder, "suspended")
    is_wanted = bool(re.search(r'(?m)^Activity = "Suspended"$', read_end(os.path.join(folder, "slot"))))
    if is_wanted and not os.path.exists(mark):
        client.call("suspend")
        write_atomically(mark, [])
    elif os.path.exists(mark) and not is_wanted:
        client.call("continue")
        remove_tree(mark)
