"""Commands with which an operator stops a site, an allocation or a node, and starts it again."""

from __future__ import annotations

import argparse
import functools
import sys
import time
from typing import TYPE_CHECKING

from condor_hooks.cli.options import add_command
from condor_hooks.common.durations import format_duration
from condor_hooks.common.errors import Error
from condor_hooks.common.times import FUTURE, format_time, parse_time

if TYPE_CHECKING:
    from condor_hooks.admin.control import SiteControl
    from condor_hooks.admin.objects import Object
    from condor_hooks.cli.options import Commands
    from condor_hooks.provision.records import Drain

_ALLOCATION = "its name in `condor-hooks status`, or the batch system's id"
_JUST_NOW = 60  # A time that is given in minutes may have begun this long ago.


def register(commands: Commands) -> None:
    add = functools.partial(add_command, commands)
    pause = add("pause", _pause, "submit no more allocations; those that exist go on")
    drain = add("drain", _drain, "start no more jobs at a site, an allocation or a node, and end what is empty")
    cancel = add("cancel", _cancel, "end an allocation now; its jobs run again elsewhere")
    resume = add("resume", _resume, "undo a pause and all drains, and try again after failures or a refused login")
    for parser in (pause, drain, cancel, resume):
        parser.add_argument("site", metavar="SITE", type=str.upper)
    for parser in (drain, resume):
        only = parser.add_mutually_exclusive_group()
        only.add_argument("object", metavar="ALLOCATION|NODE", nargs="?", help="only this one (default: the site)")
        only.add_argument("--allocation", help=_ALLOCATION)
        only.add_argument("--node", help="its host name, or the name of its slot")
    times = drain.add_argument_group("times", f"Each is {FUTURE}. One without a zone is in UTC.")
    times.add_argument("--start", "--at", metavar="WHEN", help="no job starts from then on (default: now)")
    times.add_argument("--deadline", metavar="WHEN", help="jobs that still run then are ended, and run again elsewhere")
    times.add_argument("--until", metavar="WHEN", help="the site resumes by itself then")
    cancel.add_argument("allocations", metavar="ALLOCATION", nargs="+", help=_ALLOCATION)


def site_control(name: str, prefer_disk: bool = False) -> SiteControl:
    from condor_hooks.admin import served_sites
    from condor_hooks.admin.control import SiteControl

    bridge, (site,) = served_sites(name, prefer_disk)
    return SiteControl(bridge, site)


def _pause(arguments: argparse.Namespace) -> None:
    from condor_hooks.provision.records import PAUSED

    print(f"{arguments.site} is {site_control(arguments.site).set_order(PAUSED)}")


def _drain(arguments: argparse.Namespace) -> None:
    from condor_hooks.provision.records import DRAINING, Drain

    control, now = site_control(arguments.site), time.time()
    target = _target(control, arguments)
    start, deadline, until = (
        _moment(option, getattr(arguments, option), now) for option in ("start", "deadline", "until")
    )
    if not (target.allocation or start or deadline or until):
        print(f"{arguments.site} is {control.set_order(DRAINING)}")
    else:
        drain = Drain(start or now, deadline, until, *target)
        _check(drain)
        print(f"{arguments.site} is {control.add_drain(drain)}\nDrain of {_in_words(drain)}")
        if drain.deadline is not None:
            print(f"The deadline is in {format_duration(drain.deadline - now)}")
    _warn_if_unheard(control)


def _cancel(arguments: argparse.Namespace) -> None:
    from condor_hooks.admin.objects import ALLOCATION
    from condor_hooks.provision.records import Drain

    control = site_control(arguments.site)
    for target in dict.fromkeys([control.find(name, ALLOCATION) for name in arguments.allocations]):
        control.add_drain(Drain(time.time(), allocation=target.allocation, cancels=True))
        print(f"The allocation {target.allocation} of {arguments.site} is being cancelled")
    _warn_if_unheard(control)


def _resume(arguments: argparse.Namespace) -> None:
    control = site_control(arguments.site)
    target = _target(control, arguments)
    withdrawn = control.resume(target)
    if not target.allocation:
        print(f"{arguments.site} is running")
    for drain in withdrawn:
        print(f"Withdrew the drain of {_in_words(drain)}")


def _target(control: SiteControl, arguments: argparse.Namespace) -> Object:
    """An empty name, as from a script's unset variable, must not stand for the whole site."""
    from condor_hooks.admin.objects import ALLOCATION, EITHER, NODE, Object

    for name, kind in ((arguments.object, EITHER), (arguments.allocation, ALLOCATION), (arguments.node, NODE)):
        if name is not None:
            return control.find(name, kind)
    return Object()


def _moment(option: str, text: str | None, now: float) -> float | None:
    if text is None:
        return None
    try:
        moment = parse_time(text, now, future=True)
    except ValueError:
        raise Error(f"--{option} {text!r}: expected {FUTURE}") from None
    if moment < now - _JUST_NOW and option != "start":
        raise Error(f"--{option} {text!r} is {format_time(moment)}, which has passed: it is {format_time(now)}")
    return max(moment, now)


def _check(drain: Drain) -> None:
    if drain.deadline is not None and drain.deadline < drain.start:
        raise Error(f"--deadline is {format_time(drain.deadline)}, before the start at {format_time(drain.start)}")
    if drain.until is not None and drain.allocation:
        raise Error("--until is for a whole site, since an allocation or a node that has drained does not come back")
    if drain.until is not None and drain.until <= (drain.deadline or drain.start):
        raise Error(f"--until is {format_time(drain.until)}: it must be after the start and the deadline")


def _in_words(drain: Drain) -> str:
    from condor_hooks.admin.site_status import drain_status
    from condor_hooks.status.text import drain_in_words

    return drain_in_words(drain_status(drain))


def _warn_if_unheard(control: SiteControl) -> None:
    if not control.daemon_runs:
        print("condor-hooks: warning: the bridge daemon is not running, and obeys once it is", file=sys.stderr)
