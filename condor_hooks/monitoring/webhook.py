"""Posts each alarm to a webhook once when it is raised and once when it is cleared, even across restarts."""

from __future__ import annotations

import contextlib
import html
import os
import re
import time
from pathlib import Path

from condor_hooks.common import inputs
from condor_hooks.common.errors import Error, os_errors_as
from condor_hooks.common.state_files import load_state, save_state
from condor_hooks.monitoring.alarms import Alarms

FORMAT = 1
_TIMEOUT = 10


class Webhook:
    def __init__(self, record: Path) -> None:
        """`record` keeps the alarms that were posted as raised. If it is lost, they are posted again."""
        self._record = record
        stored = load_state(record, lambda state: {(site, name): text for site, name, text in state["raised"]})
        self.posted: Alarms = stored or {}

    def update(self, address: str, bridge: str, raised: Alarms) -> None:
        """Post what has changed since the last update, new alarms first."""
        for key in sorted(raised.keys() ^ self.posted.keys(), key=lambda key: (key in self.posted, key)):
            state, detail = ("raised", raised[key]) if key in raised else ("cleared", self.posted[key])
            _post(address, _message(bridge, *key, state, detail))
            if self.posted.pop(key, None) is None:
                self.posted[key] = detail
            with contextlib.suppress(OSError):  # A full disk must not hold back its own alarm.
                save_state(self._record, raised=[[*key, text] for key, text in self.posted.items()])


def _message(bridge: str, site: str, name: str, state: str, detail: str) -> dict[str, object]:
    """Slack and Mattermost show `text`, in which a job's words must not become links or mentions."""
    escaped = html.escape(" ".join(detail.replace("`", "'").split()), quote=False)
    text = f"{'ALARM' if state == 'raised' else 'Cleared'}: {site} on {bridge}: `{escaped}`"
    figures = {"bridge": bridge, "site": site, "alarm": name, "state": state, "detail": detail}
    return {"format": FORMAT, "time": round(time.time()), **figures, "text": text}


def _post(address: str, message: dict[str, object]) -> None:
    """No error quotes the URL, which may be a secret."""
    import requests

    try:
        url = read_url(address) if address.startswith("/") else address
        with requests.post(url, json=message, timeout=_TIMEOUT, stream=True, allow_redirects=False) as answer:
            if not 200 <= answer.status_code < 300:
                raise Error(f"it answers {answer.status_code}; alarms wait for it")
    except (requests.RequestException, ValueError) as error:
        raise Error(f"it cannot be reached ({type(error).__name__}); alarms wait for it") from None


def read_url(path: str) -> str:
    with os_errors_as(f"HTCondor's user cannot read {path}"):
        mode, url = os.stat(path).st_mode, inputs.read_text(path).strip()
    if mode & 0o077:
        raise Error(f"others may read {path}: give it the mode 0600")
    if not re.fullmatch(r"https?://[^\s/]\S*", url, re.IGNORECASE):
        raise Error(f"{path} must hold one http or https URL, and nothing else")
    return url
