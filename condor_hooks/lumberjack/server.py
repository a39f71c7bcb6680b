"""`condor-hooks lumberjack serve`: one call, on standard input and output."""

from __future__ import annotations

import os
import re
import signal
import sys
from collections.abc import Collection
from pathlib import Path

from condor_hooks.common import codec
from condor_hooks.common.errors import Error, Refused
from condor_hooks.condor import config
from condor_hooks.config import loading
from condor_hooks.config.settings import PREFIX
from condor_hooks.lumberjack import calls
from condor_hooks.lumberjack.home import Home

_MAX_REQUEST = 16 << 20
_LONGEST_CALL = 6 * 3600  # A user's filesystem or plugin that hangs must not keep the lock for ever.


def serve(site_names: Collection[str]) -> None:
    signal.alarm(_LONGEST_CALL)
    os.umask(0o022)
    os.chdir("/")
    try:
        if os.geteuid():
            raise Error("this takes root on the access point, to act as each job's owner")
        request = codec.loads(calls.Request, sys.stdin.buffer.readline(_MAX_REQUEST))
        knobs = config.read()
        state = loading.load({name: knobs[name] for name in knobs if name == f"{PREFIX}STATE_DIR"}).state_dir
        home = Home(
            Path(state, "lumberjack"), re.findall(r"[^,\s]+", knobs.get("FILETRANSFER_PLUGINS", "")), site_names
        )
        name, host = knobs.get("SCHEDD_NAME", ""), knobs["FULL_HOSTNAME"]
        schedd = name if "@" in name else "@".join(filter(None, (name, host)))
        reply = home.serve(request)._replace(schedd=schedd, site_names=[*site_names])
    except (Error, OSError, Refused) as error:
        reply = calls.Reply(error=str(error))
    sys.stdout.buffer.write(b"\n" + calls.MARK + codec.dumps(reply) + b"\n")
