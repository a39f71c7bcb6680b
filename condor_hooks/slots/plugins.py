"""The bridge's file transfer plugins as a slot has them.

Every starter asks each plugin for its ad. HTCondor's plugins for cloud drives take a quarter of a second each to say
what never changes, which is more than all the rest of a job costs the bridge. So a slot asks them only once.
"""

from __future__ import annotations

import os
import pwd
import shlex
from collections.abc import Iterable
from pathlib import Path

from condor_hooks.common.files import write_atomically

_SLOW = ("box_plugin.py", "gdrive_plugin.py", "onedrive_plugin.py")
# The startd asks first, as HTCondor's user. No job's uid can write an answer.
_STAND_IN = """#!/bin/sh
plugin=%s answer=${0%%/*}/answers/${0##*/}
[ "$*" = -classad ] || exec "$plugin" "$@"
[ -s "$answer" ] && exec cat "$answer"
ad=$("$plugin" -classad) || exit
(umask 022 && printf '%%s\\n' "$ad" >"$answer.$$" && mv "$answer.$$" "$answer") 2>/dev/null
printf '%%s\\n' "$ad"
"""


def listed(plugins: Iterable[str], folder: Path) -> str:
    """The value of FILETRANSFER_PLUGINS for the slot in this folder. HTCondor names a plugin after its file."""
    return ", ".join(
        str(folder / "plugins" / name) if (name := os.path.basename(path)) in _SLOW else path for path in plugins
    )


def write_stand_ins(plugins: Iterable[str], folder: Path, account: pwd.struct_passwd) -> None:
    (answers := folder / "plugins" / "answers").mkdir(parents=True, exist_ok=True)
    os.chown(answers, account.pw_uid, account.pw_gid)
    for path in plugins:
        if (name := os.path.basename(path)) in _SLOW:
            write_atomically(str(folder / "plugins" / name), [os.fsencode(_STAND_IN % shlex.quote(path))], 0o755)
