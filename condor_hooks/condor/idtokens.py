"""When the IDTOKENs in a folder expire. Their signatures are not checked, and nothing else is taken from them."""

from __future__ import annotations

import base64
import contextlib
import json
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from condor_hooks.common.files import read_end

# The default of LOCAL_CONFIG_DIR_EXCLUDE_REGEXP, which HTCondor also applies to a folder of tokens.
_IGNORED = re.compile(r"[.#].*|.*(~|\.rpmsave|\.rpmnew|\.dpkg-old|\.dpkg-dist|\.cfsaved)")


class Token(NamedTuple):
    path: str
    issued: float  # 0 if it does not say
    expires: float


def expiring(folder: str) -> Iterator[Token]:
    """Those that have an expiry at all."""
    names = []
    with contextlib.suppress(OSError):
        names = sorted(os.listdir(folder))
    for path in (os.path.join(folder, name) for name in names if not _IGNORED.fullmatch(name)):
        for payload in re.findall(r"(?m)^\s*[\w-]+\.([\w-]+)\.[\w-]+", read_end(path)):
            with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
                claims = json.loads(base64.urlsafe_b64decode(payload + "=="))
                yield Token(path, float(claims.get("iat", 0)), float(claims["exp"]))
