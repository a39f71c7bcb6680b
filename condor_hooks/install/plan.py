"""Decides, from the files that are there, what to write, what to remove and what to leave alone."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from condor_hooks.common.errors import Error
from condor_hooks.install import contents, stamp
from condor_hooks.install.contents import File
from condor_hooks.install.places import POOL_DROP_IN, Places
from condor_hooks.install.roles import ROLES, Role

CREATE, UPDATE, REMOVE, KEEP = "create", "update", "remove", "keep"


class Found(NamedTuple):
    text: str
    mode: int


class Step(NamedTuple):
    verb: str
    path: Path
    text: str = ""
    mode: int = 0o644
    why: str = ""  # it is kept
    stale: bool = False  # it is kept, though this version needs another


def installed(places: Places, present: Mapping[Path, Found]) -> list[Role]:
    return [role for role in ROLES.values() if places.config_dir_of(role) / role.drop_in in present]


def install(roles: Sequence[Role], places: Places, present: Mapping[Path, Found]) -> list[Step]:
    """The roles that are there already are brought up to date too, as they all run one package."""
    old = installed(places, present)
    steps = [step for path, file in _files([*old, *roles], places).items() for step in _put(path, file, present)]
    for role in roles:
        path = contents.site_file(role, places)
        # One that is missing later has been removed on purpose.
        if role.site_file and role not in old and path not in present:
            steps.append(Step(CREATE, path, role.site_file.read_text("utf-8")))
    names = {name for role in ROLES.values() for name in role.file_names}
    retired = [path for path, found in present.items() if _is_retired(path, found, names)]
    return steps + [Step(REMOVE, path) for path in retired]


def uninstall(roles: Sequence[Role], places: Places, present: Mapping[Path, Found]) -> list[Step]:
    needed = _files([role for role in installed(places, present) if role not in roles], places)
    ours = {
        path: _is_untouched(present[path], file)
        for path, file in reversed(_files(roles, places).items())
        if path in present and path not in needed
    }
    for role in roles:
        if role.site_file and (path := contents.site_file(role, places)) in present:
            ours[path] = present[path].text == role.site_file.read_text("utf-8")
    staying = {path: found for path, found in present.items() if not ours.get(path) and _is_configuration(path, places)}
    for path in (path for path, goes in ours.items() if goes):
        for user in (user for user, found in staying.items() if _names(found.text, path)):
            raise Error(f"{user} still uses {path}: move that file out of its folder first")
    steps = [Step(REMOVE, path) if goes else Step(KEEP, path, why="it has been edited") for path, goes in ours.items()]
    rendered = [path for path in staying if any(path.name in role.rendered for role in roles)]
    return steps + [Step(KEEP, path, why="it stays in force until you remove it") for path in rendered]


def _files(roles: Sequence[Role], places: Places) -> dict[Path, File]:
    return {path: file for role in roles for path, file in contents.files(role, places).items()}


def _put(path: Path, file: File, present: Mapping[Path, Found]) -> Iterator[Step]:
    found, text = present.get(path), stamp.stamped(path.name, file.body)
    if found is None:
        yield Step(CREATE, path, text, file.mode)
    elif not _is_untouched(found, file):
        origin = stamp.read(found.text)
        stale = origin is None or origin.checksum != stamp.checksum(file.body)
        yield Step(KEEP, path, why="it has been edited" + ", and is out of date" * stale, stale=stale)
    elif found != (text, file.mode):
        yield Step(UPDATE, path, text, file.mode)


def _is_untouched(found: Found, file: File) -> bool:
    """A plain copy of the shipped file holds nothing of the site's either."""
    return found.text == file.shipped or stamp.is_intact(found.text)


def _is_retired(path: Path, found: Found, names: set[str]) -> bool:
    """A file has the name that it was installed under, unless it is the site's own copy."""
    origin = stamp.read(found.text)
    return origin is not None and origin.name == path.name and path.name not in names and stamp.is_intact(found.text)


def _is_configuration(path: Path, places: Places) -> bool:
    return path.parent in (places.config_dir, places.ce_config_dir) or path == POOL_DROP_IN


def _names(text: str, path: Path) -> bool:
    return bool(re.search(rf"^[^#\n]*{re.escape(str(path))}(?![\w.-])", text, re.MULTILINE))
