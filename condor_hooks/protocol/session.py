"""The messages of a session of condor_ssh_to_job, which pass through a stream."""

from typing import NamedTuple, Optional

# To the node, with a Request, bytes, nothing and a Terminal.
REQUEST, STDIN, END_OF_STDIN, RESIZE = range(4)
# To the bridge, with bytes, bytes, and the exit status as one byte.
STDOUT, STDERR, EXIT = range(4, 7)
MAX_MESSAGE = 2 << 20  # Enough for the longest command that ssh sends, as JSON.
FAILED = 255  # The exit status of ssh for failures of its own.


class Terminal(NamedTuple):
    name: str  # For TERM.
    rows: int
    columns: int
    erase: int  # The byte that the backspace key sends.


class Request(NamedTuple):
    command: str  # If it is empty, a login shell runs.
    shell: str  # The one that the user prefers.
    slot: str
    terminal: Optional[Terminal] = None
