"""All of a job's copies to or from one server, over one connection that is made again after each loss."""

from __future__ import annotations

import contextlib
import itertools
import random
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from condor_hooks.common.backoff import backoff
from condor_hooks.common.errors import Error
from condor_hooks.data.copy import Copy, CopyItem, SessionPair
from condor_hooks.data.storage.base import Storage, endpoint_for
from condor_hooks.data.storage.local import LocalStorage
from condor_hooks.ssh import LinkDown
from condor_hooks.ssh.login import Access, Login
from condor_hooks.transfer.settings import Settings

_LONGEST_PAUSE = 60


class _Permanent(Error):
    """Connecting again would not help."""


def transfer(items: Sequence[CopyItem], upload: bool, scheme: str, access: Access, settings: Settings) -> int:
    """Afterwards each item is done, or has an error. Returns how many connections that took."""
    copy = Copy(items, settings.checksum)
    progress, since, failures, problem = 0, time.monotonic(), 0, ""
    try:
        for connections in itertools.count(1):
            try:
                _connect_and_copy(copy, upload, scheme, access, settings.streams)
                break
            except _Permanent as error:
                problem = str(error)
                break
            except LinkDown as error:
                if copy.progress > progress:
                    progress, since, failures = copy.progress, time.monotonic(), 0
                failures += 1
                left = since + settings.retry_time - time.monotonic()
                if left <= 0:
                    problem = f"gave up after {connections} tries: {error}"
                    break
            # The pause is random, so that jobs which ended together do not all connect together again.
            time.sleep(min(left, random.uniform(0, backoff(failures, 2, _LONGEST_PAUSE))))
    finally:
        if not upload:
            LocalStorage().remove(copy.leftovers())
    for item in items:
        if not item.is_done and not item.error:
            item.problem = problem
    return connections


def _connect_and_copy(copy: Copy, upload: bool, scheme: str, access: Access, streams: int) -> None:
    # A socket's path must be short, which a sandbox's is not.
    with tempfile.TemporaryDirectory(prefix="condor-hooks.", dir="/tmp") as folder:
        endpoint = endpoint_for(scheme, "link", Login(access, Path(folder)), streams)
        remote: dict[int, Storage] = {}

        def sessions(number: int) -> SessionPair:
            if number not in remote:
                remote[number] = endpoint.open(number)
            pair = LocalStorage(), remote[number]
            return SessionPair(*(pair if upload else reversed(pair)))

        try:
            copy.advance(sessions, streams)
            if upload and copy.leftovers():
                with contextlib.suppress(LinkDown):
                    sessions(0).target.remove(copy.leftovers())
        except LinkDown as error:
            if cause := endpoint.permanent_cause(error):
                raise _Permanent(cause) from None
            raise
        finally:
            endpoint.close()
            for session in [*remote.values()]:
                session.close()
