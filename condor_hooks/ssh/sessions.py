"""sshd's MaxSessions: how many commands and SFTP sessions one connection carries at once."""

from __future__ import annotations

import contextlib
import select
import struct
import subprocess
import tempfile
import threading
from collections.abc import Sequence

ENOUGH = 10  # sshd's default, which is the most that a site's links need together
SFTP_GREETING = struct.pack(">IBI", 5, 1, 3)


def is_refusal(errors: str) -> bool:
    """Whether ssh has said that it got no session, and so that nothing has run."""
    return errors.startswith("mux_client_request_session: session request failed: Session open refused by peer")


def shortage(limit: int | None) -> str:
    allowed = "no more sessions" if limit is None else f"only {limit} session{'s' * (limit != 1)}"
    return (
        f"the login host allows {allowed} on the link that a person has opened, where the bridge uses up to "
        f"{ENOUGH}: ask the centre to raise sshd's MaxSessions, or let the bridge log in by itself"
    )


class Sessions:
    """Counts those that this process has on one connection."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self.in_use = 0
        self.taken = 0  # ever

    def take(self, limit: int | None, timeout: float = 0) -> bool:
        with self._changed:
            if not self._changed.wait_for(lambda: limit is None or self.in_use < limit, timeout):
                return False
            self.in_use += 1
            self.taken += 1
            return True

    def give_back(self) -> None:
        with self._changed:
            self.in_use -= 1
            self._changed.notify()


def measure(ssh: Sequence[str], host: str, timeout: float) -> int | None:
    """The limit of a connection that nothing else uses, or None unless it is below ENOUGH."""
    with contextlib.ExitStack() as held:
        for opened in range(ENOUGH):
            errors = held.enter_context(tempfile.TemporaryFile())
            argv = [*ssh, "-s", host, "sftp"]
            session = held.enter_context(
                subprocess.Popen(argv, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors)
            )
            held.callback(session.kill)
            assert session.stdin and session.stdout
            with contextlib.suppress(BrokenPipeError):
                session.stdin.write(SFTP_GREETING)
            if not (select.select([session.stdout], [], [], timeout)[0] and session.stdout.read(1)):
                errors.seek(0)
                return opened if is_refusal(errors.read(200).decode(errors="replace")) else None
    return None
