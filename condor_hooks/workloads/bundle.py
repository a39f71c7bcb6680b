"""The agent as one file: a zip of the code that runs on a node, which Python executes as it is."""

from __future__ import annotations

import io
import zipfile
from pathlib import Path

import condor_hooks
from condor_hooks.common import codec
from condor_hooks.protocol import layout
from condor_hooks.protocol.messages import AgentSettings


def files(settings: AgentSettings) -> dict[str, bytes]:
    """What every allocation's folder holds."""
    return {layout.AGENT: AGENT, layout.SETTINGS: codec.seal(settings)}


def _zip() -> bytes:
    package = Path(condor_hooks.__file__).parent
    sources = [package / "__init__.py", *package.glob("protocol/*.py")]
    sources += [path for path in (*package.glob("common/*.*"), *package.glob("agent/**/*.*")) if path.suffix != ".pyc"]
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as bundle:
        bundle.writestr("__main__.py", "from condor_hooks.agent.main import main\n\nmain()\n")
        for source in sources:
            bundle.writestr(str(source.relative_to(package.parent)), source.read_bytes())
    return buffer.getvalue()


# The package is read as the daemon starts, because pip may have replaced it by the time of the first allocation.
AGENT = _zip()
