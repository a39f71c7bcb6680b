"""Keeps one SSH connection of a tunnel, and replaces it when it dies or falls silent."""

from __future__ import annotations

import logging
import secrets
import threading
import time
from collections.abc import Callable

from condor_hooks.common.backoff import backoff
from condor_hooks.common.daemon import start_thread
from condor_hooks.common.errors import Error
from condor_hooks.protocol.messages import TunnelEnd
from condor_hooks.ssh.link import Link
from condor_hooks.ssh.login import Login
from condor_hooks.status.statistics import OPENING

log = logging.getLogger(__name__)
_STEP = 0.5


class TunnelLink:
    def __init__(
        self,
        name: str,
        login: Login,
        link: Callable[[], Link],
        forward: Callable[[Link], TunnelEnd],
        last_heartbeat: Callable[[], float],
        longest_delay: float,
    ) -> None:
        """`forward` opens the port on a new link. `last_heartbeat` tells when a node's heartbeat last came through."""
        self._name, self._login, self._new_link, self._forward = name, login, link, forward
        self._last_heartbeat, self._longest_delay = last_heartbeat, longest_delay
        self.link: Link | None = None
        self.end: TunnelEnd | None = None
        self.problem = OPENING
        self.first_opened: float | None = None
        self._closed = threading.Event()
        start_thread(name, self._run)

    def close(self) -> None:
        self._closed.set()
        self._close_link()

    def _run(self) -> None:
        failures = 0
        while not self._closed.wait(failures and backoff(failures, _STEP, self._longest_delay)):
            try:
                link = self.link = self._new_link()
                end = self._forward(link)
                if self.end is None or end != self.end._replace(salt=None):
                    self.end = end._replace(salt=secrets.token_hex(8))
                self.problem, failures, self.first_opened = "", 0, self.first_opened or time.monotonic()
                self._watch(link)
            except (Error, OSError) as error:
                if str(error) != self.problem and not self._closed.is_set():
                    log.warning("%s: %s", self._name, error)
                self.end, self.problem, failures = None, str(error), failures + 1
            finally:
                if not self._login.is_shared:  # The port closes, so its passwords must end.
                    self.end = None
                self._close_link()

    def _watch(self, link: Link) -> None:
        """A link that has never carried a heartbeat stays, since the nodes may be the cause and sites limit logins.

        A link from `condor-hooks login` may have been replaced unseen, so it is asked for the port again.
        """
        opened = time.monotonic()
        while not self._closed.wait(_STEP):
            last_heartbeat = self._last_heartbeat()
            silent = time.monotonic() - max(last_heartbeat, opened) > link.timeout
            if silent and last_heartbeat > opened:
                log.warning("%s: silent for %g s", self._name, link.timeout)
                self._login.try_next_host()
                return
            if not link.is_up or (silent and self._login.is_shared):
                return

    def _close_link(self) -> None:
        if (link := self.link) is not None:
            link.close()
