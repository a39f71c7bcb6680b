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
from condor_hooks.transfer import cleanup
from condor_hooks.transfer.settings import Settings

_LONGEST_PAUSE = 60


class _Permanent(Error):
    """Connecting again would not help."""


def transfer(
    items: Sequence[CopyItem], upload: bool, scheme: str, access: Access, settings: Settings, folder: Path, job: str
) -> int:
    """Afterwards each item is done, or has an error. Returns how many connections that took.

    `folder` is one that cleanup.py watches, and `job` is the GlobalJobId, if there is one.
    """
    copy = Copy(items, settings.checksum, tag=cleanup.job_tag(job))
    if upload:
        copy.survey(LocalStorage())
        cleanup.note_upload(folder, scheme, access, copy.leftovers())
    progress, since, failures, problem = copy.progress, time.monotonic(), 0, ""
    try:
        for connections in itertools.count(1):
            try:
                _connect_and_copy(copy, upload, scheme, access, settings, folder)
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


def _connect_and_copy(copy: Copy, upload: bool, scheme: str, access: Access, settings: Settings, parent: Path) -> None:
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        endpoint = endpoint_for(scheme, "link", Login(access, Path(folder)), settings.streams)
        remote: dict[int, Storage] = {}

        def sessions(number: int) -> SessionPair:
            if number not in remote:
                remote[number] = endpoint.open(number)
                if upload:  # By then this plugin has given up, if it still lives.
                    remote[number].remove_abandoned_after(settings.retry_time + 2 * settings.stall_timeout)
            pair = LocalStorage(), remote[number]
            return SessionPair(*(pair if upload else reversed(pair)))

        try:
            if upload:
                cleanup.remove_abandoned(sessions(0).target, copy.leftovers(), copy.tag)
            copy.advance(sessions, settings.streams)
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
