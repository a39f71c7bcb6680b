"""Checks the knobs of all parts together."""

from __future__ import annotations

import contextlib
import difflib
import re
from collections.abc import Iterator, Mapping, Sequence

from condor_hooks.common.errors import Error
from condor_hooks.config import accounts, loading
from condor_hooks.config.settings import PREFIX, Bridge
from condor_hooks.install import declarations
from condor_hooks.install.roles import BRIDGE, XROOTD, Role

_SLOTS = PREFIX + "SLOTS"


def load(config: Mapping[str, str], roles: Sequence[Role], problems: list[str]) -> Bridge | None:
    """The bridge's settings, if this host is one and they are right. What is wrong is added to `problems`."""
    problems += [*_misspelt_prefixes(config), *_problems_of_parts(config, roles), *_replaced(config, roles)]
    try:
        bridge = loading.load(config)  # On any host, this is what finds knobs that belong to no part.
        if not (bridge.sites or BRIDGE in roles):
            return None
        accounts.check(bridge)
    except Error as error:
        problems.append(str(error))
        return None
    split = any(
        node_type.workload.slots_on_bridge for site in bridge.hpc_sites.values() for node_type in site.types.values()
    )
    if PREFIX + "BRIDGE" not in config:
        problems.append(
            f"{PREFIX}SITES is set, but HTCondor reads no drop-in for it: run `condor-hooks install bridge`"
        )
    elif split and not _has(config, "DAEMON_LIST", _SLOTS):
        problems.append(_replacement_problem(config, "DAEMON_LIST", BRIDGE))
    return bridge


def _problems_of_parts(config: Mapping[str, str], roles: Sequence[Role]) -> Iterator[str]:
    """A part such as the routes or the GPU script is checked if any knob with its prefix is set."""
    for module in declarations.modules():
        load = getattr(module, "check", None) or getattr(module, "load", None)
        stem = getattr(module, "PREFIX", PREFIX).rstrip("S_")
        if load and any(name.startswith(stem) for name in config):
            try:
                load(config)
            except Error as error:
                yield str(error)
    if XROOTD in roles:
        from condor_hooks.xrootd import host, settings

        with contextlib.suppress(Error):  # The loop above has reported it.
            yield from host.account_problems(settings.load(config), config)


def _misspelt_prefixes(config: Mapping[str, str]) -> Iterator[str]:
    """No loader sees a knob whose prefix is misspelt."""
    for name in config:
        found = re.match(r"(?:HT)?CON\w{1,4}?_*H\w{1,5}?_+", name)
        if found and not name.startswith(PREFIX) and difflib.SequenceMatcher(None, found[0], PREFIX).ratio() > 0.85:
            yield f"{name} = {config[name]!r}: no such knob; did you mean {PREFIX}{name[found.end() :]}?"


def _replaced(config: Mapping[str, str], roles: Sequence[Role]) -> Iterator[str]:
    for role in roles:
        for name, addition in role.additions.items():
            if not _has(config, name, re.sub(r"\$\((\w+)\)", lambda knob: config.get(knob[1], ""), addition)):
                yield _replacement_problem(config, name, role)


def _has(config: Mapping[str, str], name: str, part: str) -> bool:
    return part.upper() in config.get(name, "").upper()


def _replacement_problem(config: Mapping[str, str], name: str, role: Role) -> str:
    advice = f"set it in an earlier file, or keep $({name}) in it"
    return f"{name} = {config.get(name, '')!r} has replaced the value from {role.drop_in}: {advice}"
