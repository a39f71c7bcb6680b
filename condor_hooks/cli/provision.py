"""Commands with which an operator follows a site's decisions, logs in to it, and revokes a token."""

from __future__ import annotations

import argparse
import functools
import json
import time
from typing import TYPE_CHECKING

from condor_hooks.cli.options import add_command
from condor_hooks.cli.steer import site_control
from condor_hooks.common.tables import visible

if TYPE_CHECKING:
    from condor_hooks.cli.options import Commands


def register(commands: Commands) -> None:
    add = functools.partial(add_command, commands)
    decisions = add("decisions", _decisions, "show the latest decisions, each with its reason")
    preview = add("preview", _preview, "show what would be decided now under the knobs on disk, and do nothing")
    for parser in (decisions, preview):
        parser.add_argument("site", metavar="SITE", nargs="?")
        parser.add_argument("--json", action="store_true", help="print JSON")
    login = add("login", _login, "type a one-time password, and open the link that all will share")
    logout = add("logout", _logout, "close that link")
    revoke = add("revoke", _revoke, "block a connected allocation's token, and remove its startds")
    for parser in (login, logout, revoke):
        parser.add_argument("site", metavar="SITE")
    login.add_argument("--host", help="one of LOGIN_HOSTS (default: the first)")
    revoke.add_argument("allocation", metavar="ALLOCATION", help="its name, which is CondorHooksAllocation in a slot")


def _decisions(arguments: argparse.Namespace) -> None:
    from condor_hooks.admin import served_sites
    from condor_hooks.admin.site_status import last_cycle
    from condor_hooks.provision.plan import sentence

    bridge, sites = served_sites(arguments.site)
    decisions = [(site.id, decision) for site in sites for decision in last_cycle(bridge, site).decisions]
    decisions.sort(key=lambda pair: pair[1].time)
    if arguments.json:
        print(json.dumps([{"site": site, **decision._asdict()} for site, decision in decisions], indent=2))
        return
    for site, decision in decisions:
        stamp = time.strftime("%m/%d/%y %H:%M:%S", time.localtime(decision.time))
        print(visible(f"{stamp} {site}: {sentence(decision)}"))


def _preview(arguments: argparse.Namespace) -> None:
    from condor_hooks.admin import load_sites
    from condor_hooks.admin.preview import preview
    from condor_hooks.provision.plan import sentence
    from condor_hooks.status.statistics import as_json

    bridge, sites = load_sites(arguments.site)
    plans = {site.id: preview(bridge, site) for site in sites}
    if arguments.json:
        shown = [{"site": site, "decisions": plan.decisions, "notes": plan.notes} for site, plan in plans.items()]
        print(json.dumps(as_json(shown), indent=2))
        return
    for site, plan in plans.items():
        for line in [*map(sentence, plan.decisions)] or ["change nothing"]:
            print(visible(f"{site}: would {line}"))
        for node_type, note in plan.notes.items():
            print(visible(f"  {node_type}: {note}"))


def _login(arguments: argparse.Namespace) -> None:
    is_new = site_control(arguments.site, prefer_disk=True).log_in(arguments.host)
    print(f"Logged in to {arguments.site.upper()}{'' if is_new else ' already'}")


def _logout(arguments: argparse.Namespace) -> None:
    site_control(arguments.site).log_out()
    print(f"Logged out of {arguments.site.upper()}")


def _revoke(arguments: argparse.Namespace) -> None:
    removed = site_control(arguments.site, prefer_disk=True).revoke(arguments.allocation)
    print(f"The token of {arguments.allocation} is blocked. Startds removed: {removed}")
