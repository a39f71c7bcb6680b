"""Small JSON files that a daemon writes whole, and whose loss does no lasting harm."""

import json
from pathlib import Path
from typing import Any, Callable, Dict, Optional, TypeVar

from condor_hooks.common.files import write_atomically

T = TypeVar("T")
_FORMAT = 1


def save_state(path: Path, **fields: object) -> None:
    """Raises OSError if the file cannot be written, and then leaves the old one as it was."""
    write_atomically(str(path), [json.dumps({"format": _FORMAT, **fields}).encode()])


def load_state(path: Path, parse: Callable[[Dict[str, Any]], T]) -> Optional[T]:
    """What `parse` makes of the fields, or None if the file is missing, damaged or of another format."""
    try:
        fields = json.loads(path.read_bytes())
        return parse(fields) if fields["format"] == _FORMAT else None
    except (OSError, ValueError, LookupError, TypeError):
        return None
