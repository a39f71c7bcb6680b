"""Keeps one SSH connection of a tunnel, and replaces it when it dies or falls silent."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable

from condor_hooks.common.errors import Error
from condor_hooks.condor.daemon import start_thread
from condor_hooks.protocol.messages import TunnelEnd
from condor_hooks.ssh.link import Link
from condor_hooks.ssh.login import Login

log = logging.getLogger(__name__)
_STEP = 0.5


class Keeper:
    def __init__(
        self,
        name: str,
        login: Login,
        link: Callable[[], Link],
        forward: Callable[[Link], TunnelEnd],
        heard: Callable[[], float],
        longest_delay: float,
    ) -> None:
        """`heard` tells when a node's pulse last came through."""
        self._name, self._login, self._new_link, self._forward = name, login, link, forward
        self._heard, self._longest_delay = heard, longest_delay
        self.link: Link | None = None
        self.hop: TunnelEnd | None = None
        self.problem = "it is being opened"
        self._over = threading.Event()
        start_thread(name, self._run)

    def close(self) -> None:
        self._over.set()
        self._drop()

    def _run(self) -> None:
        delay = 0.0
        while not self._over.wait(delay):
            try:
                link = self.link = self._new_link()
                self.hop, self.problem, delay = self._forward(link), "", 0.0
                self._watch(link)
            except (Error, OSError) as error:
                if str(error) != self.problem and not self._over.is_set():
                    log.warning("%s: %s", self._name, error)
                self.hop, self.problem = None, str(error)
                delay = min(max(1.5 * delay, _STEP), self._longest_delay)
            finally:
                self._drop()

    def _watch(self, link: Link) -> None:
        """A link that has never carried a pulse stays: its nodes may be at fault, and logins are not free.

        A person's link costs no login, and may have been replaced unseen, so it is asked for the port again.
        """
        opened = time.monotonic()
        while not self._over.wait(_STEP):
            heard = self._heard()
            silent = time.monotonic() - max(heard, opened) > link.timeout
            if silent and heard > opened:
                log.warning("%s: silent for %g s", self._name, link.timeout)
                self._login.try_next_host()
                return
            if not link.is_up or (silent and self._login.is_shared):
                return

    def _drop(self) -> None:
        if (link := self.link) is not None:
            link.close()
