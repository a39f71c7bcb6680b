"""Commands with which an operator follows and steers a site's allocations."""

from __future__ import annotations

import argparse
import json
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from condor_hooks.cli.screen import harmless

if TYPE_CHECKING:
    from condor_hooks.admin.operator import Operator

_ORDERS = {
    "pause": ("paused", "submit no more allocations; those that exist go on"),
    "drain": ("draining", "submit none, start no jobs, and end each allocation once it is empty"),
    "resume": ("running", "undo a pause or a drain, and try again after failures or a refused login"),
}


def register(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    def add(name: str, run: Callable[[argparse.Namespace], None], text: str, one: bool) -> argparse.ArgumentParser:
        parser = commands.add_parser(name, help=text, description=text)
        parser.add_argument("site", metavar="SITE", nargs=None if one else "?")
        parser.set_defaults(run=run, verb=name)
        if not one:
            parser.add_argument("--json", action="store_true", help="print JSON")
        return parser

    add("decisions", _decisions, "show the latest decisions, each with its reason", one=False)
    add("preview", _preview, "show what would be decided now under the knobs on disk, and do nothing", one=False)
    for verb, (_, text) in _ORDERS.items():
        add(verb, _order, text, one=True)
    login = add("login", _login, "type a one-time password, and open the link that all will share", one=True)
    login.add_argument("--host", help="one of LOGIN_HOSTS (default: the first)")
    add("logout", _logout, "close that link", one=True)
    revoke = add("revoke", _revoke, "block a connected allocation's token, and remove its startds", one=True)
    revoke.add_argument("allocation", metavar="ALLOCATION", help="its name, which is CondorHooksAllocation in a slot")


def _sites(arguments: argparse.Namespace) -> list[Operator]:
    from condor_hooks.admin.operator import sites

    return sites(arguments.site)


def _decisions(arguments: argparse.Namespace) -> None:
    from condor_hooks.provision.loop import sentence

    found = sorted(
        ((one, site.site.id) for site in _sites(arguments) for one in site.decisions()), key=lambda x: x[0].time
    )
    if arguments.json:
        print(json.dumps([{"site": site, **one._asdict()} for one, site in found], indent=2))
        return
    for one, site in found:
        _say(f"{time.strftime('%m/%d/%y %H:%M:%S', time.localtime(one.time))} {site}: {sentence(one)}")


def _preview(arguments: argparse.Namespace) -> None:
    from condor_hooks.provision.loop import sentence

    plans = {site.site.id: site.preview() for site in _sites(arguments)}
    if arguments.json:
        shown = [
            {"site": site, "decisions": [one._asdict() for one in plan.decisions], "notes": plan.notes}
            for site, plan in plans.items()
        ]
        print(json.dumps(shown, indent=2))
        return
    for site, plan in plans.items():
        for line in [*map(sentence, plan.decisions)] or ["change nothing"]:
            _say(f"{site}: would {line}")
        for node_type, note in plan.notes.items():
            _say(f"  {node_type}: {note}")


def _order(arguments: argparse.Namespace) -> None:
    (site,), order = _sites(arguments), _ORDERS[arguments.verb][0]
    site.order(order)
    print(f"{site.site.id} is {order}")


def _login(arguments: argparse.Namespace) -> None:
    (site,) = _sites(arguments)
    print(f"Logged in to {site.site.id}" + ("" if site.log_in(arguments.host) else " already"))


def _logout(arguments: argparse.Namespace) -> None:
    (site,) = _sites(arguments)
    site.log_out()
    print(f"Logged out of {site.site.id}")


def _revoke(arguments: argparse.Namespace) -> None:
    (site,) = _sites(arguments)
    print(f"The token of {arguments.allocation} is blocked. Startds removed: {site.revoke(arguments.allocation)}")


def _say(text: str) -> None:
    print(harmless(text))
