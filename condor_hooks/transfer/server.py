"""All copies to or from one server: one connection, made again after each loss that may pass."""

from __future__ import annotations

import contextlib
import random
import re
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from condor_hooks.ssh import LinkDown
from condor_hooks.ssh.link import Link
from condor_hooks.ssh.login import Access, Login
from condor_hooks.transfer.copy import Copy, Ends, Item
from condor_hooks.transfer.disk import Disk
from condor_hooks.transfer.settings import Settings
from condor_hooks.transfer.shell import NoShell, ShellStore
from condor_hooks.transfer.store import Store

_LONGEST_PAUSE = 60
# A refused login is known by other means.
_PERMANENT = re.compile(
    "Host key verification failed|Name or service not known|cannot run ssh|No user exists|Bad (owner|configuration)"
    "|subsystem request failed|no SFTP server answered"
)
_FAST_CIPHER = "Ciphers=^aes128-gcm@openssh.com"


class Server:
    def __init__(self, host: str, shell: bool, options: Sequence[str], settings: Settings) -> None:
        """`shell` is whether to try for one before SFTP."""
        self._access = Access("storage", [host], [*options, *settings.ssh_options], settings.stall_timeout)
        self._shell, self._settings = shell, settings
        self._stores: dict[int, Store] = {}
        self.connections = 0

    def transfer(self, items: Sequence[Item], upload: bool) -> None:
        """Afterwards each item is done, or has an error."""
        copy = Copy(items, self._settings.checksum)
        progress, since, failures = 0, time.monotonic(), 0
        try:
            while (loss := self._attempt(copy, upload)) is not None:
                if copy.progress > progress:
                    progress, since, failures = copy.progress, time.monotonic(), 0
                failures += 1
                reason, permanent = loss
                left = since + self._settings.retry_time - time.monotonic()
                if permanent or left <= 0:
                    for item in (item for item in items if not item.is_done and not item.error):
                        item.fault = reason if permanent else f"gave up after {self.connections} tries: {reason}"
                    return
                # At random, so that jobs which ended together do not knock together again.
                time.sleep(min(left, random.uniform(0, min(2.0**failures, _LONGEST_PAUSE))))
        finally:
            if not upload:
                Disk().remove(copy.leftovers())

    def _attempt(self, copy: Copy, upload: bool) -> tuple[str, bool] | None:
        """Returns why the link was lost, and whether that is for good."""
        self.connections += 1
        # A socket's path must be short, which a sandbox's is not.
        with tempfile.TemporaryDirectory(prefix="condor-hooks.", dir="/tmp") as folder:
            login = Login(self._access, Path(folder))
            link = Link("link", login, [_FAST_CIPHER])

            def sessions(number: int) -> Ends:
                if number not in self._stores:
                    self._stores[number] = self._open(link)
                return Ends(Disk(), self._stores[number]) if upload else Ends(self._stores[number], Disk())

            try:
                copy.advance(sessions, self._settings.streams)
                if upload and copy.leftovers():
                    with contextlib.suppress(LinkDown):
                        sessions(0).target.remove(copy.leftovers())
            except LinkDown as error:
                refusal = login.refusal
                return refusal or str(error), bool(refusal or _PERMANENT.search(str(error)))
            finally:
                link.close()
                while self._stores:
                    self._stores.popitem()[1].close()
        return None

    def _open(self, link: Link) -> Store:
        if self._shell:
            try:
                return ShellStore(link)
            except NoShell:
                if self._stores:  # it has run our program before, so it allows no more sessions
                    raise LinkDown("the server refused a session: lower CONDOR_HOOKS_SCP_STREAMS") from None
                self._shell = False
        from condor_hooks.transfer.sftp import SftpStore  # paramiko takes 0.3 s and 30 MB

        return SftpStore(link)
