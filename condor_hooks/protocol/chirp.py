"""The limits on the attributes that a job may set with condor_chirp. The node and the hook both apply them."""

import fnmatch
import re
from typing import List

# These are the starter's own limits on delayed updates.
MAX_ATTRIBUTES = 100
MAX_EXPRESSION = 993


def is_allowed(name: str, patterns: List[str]) -> bool:
    plain = re.match(r"[A-Za-z_][A-Za-z0-9_]{0,127}\Z", name) is not None
    return plain and any(fnmatch.fnmatchcase(name.lower(), pattern.lower()) for pattern in patterns)
