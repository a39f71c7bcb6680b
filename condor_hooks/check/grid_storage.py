"""Tries the prefixes of a site's STORAGE that are not reached by SSH."""

from __future__ import annotations

import contextlib
import errno
import os
import time
from collections.abc import Iterator

from condor_hooks.check import DOUBTFUL, FAILED, GOOD, Finding
from condor_hooks.common.errors import Error
from condor_hooks.config.settings import Site, site_prefix
from condor_hooks.data.credentials import ANONYMOUS, Credential
from condor_hooks.data.grid.sessions import GridSessions
from condor_hooks.data.storage import urls
from condor_hooks.ssh import LinkDown


def findings(site: Site) -> Iterator[Finding]:
    staging, knob = site.staging, f"{site_prefix(site.id)}STORAGE"
    folders = [urls.parse(folder) for folder in dict.fromkeys(prefix.fixed_url for prefix in staging.storage)]
    if not (folders := [url for url in folders if url.protocol != urls.SSH]):
        return
    sessions = GridSessions(staging)
    try:
        credential = sessions.site_credential()
    except Error as error:
        yield Finding(FAILED, "storage", f"{error}. Correct {knob}_TOKEN or {knob}_PROXY")
        return
    for path in filter(None, (staging.storage_token, staging.storage_proxy)):
        if os.stat(path).st_mode & 0o007:
            yield Finding(FAILED, "storage", f"every user of the bridge can read {path}: chmod 600 it")
    if credential.expires < time.time():
        yield Finding(FAILED, "storage", f"the token in {staging.storage_token} has expired: have it renewed")
        return
    with contextlib.ExitStack() as opened:
        opened.callback(sessions.disconnect_if_idle, 0)
        for url in folders:
            yield _of_folder(sessions, url, credential, knob)
    for url in (url for url in folders if url.protocol == urls.XROOTD):
        if "{}:{}".format(*url.address) not in staging.xrootd_servers:
            text = (
                f"jobs cannot open {url} by xrootd themselves, since that needs a host's name and a port from 1024 up"
            )
            yield Finding(DOUBTFUL, "storage", text)


def _of_folder(sessions: GridSessions, url: urls.Url, credential: Credential, knob: str) -> Finding:
    try:
        with sessions.take(url.endpoint, credential) as storage:
            storage.stat(url.path)
    except LinkDown as error:
        return Finding(FAILED, "storage", f"{error}. Correct {knob}, or open the way to that host")
    except OSError as error:
        text = f"cannot examine {url}: {error.strerror}"
        if "TLS" in text:
            return Finding(FAILED, "storage", f"{text}. Correct {knob}_CA, or the host's name in {knob}")
        if error.errno == errno.EACCES and credential == ANONYMOUS and "REDIRECTS" not in text:
            return Finding(GOOD, "storage", f"{url} answers, and serves only jobs with a credential of their own")
        return Finding(FAILED, "storage", f"{text}. Correct {knob}, or the site's credential")
    return Finding(GOOD, "storage", str(url))
