"""The values that a pod's knobs take, in the forms that kubectl has for them."""

from __future__ import annotations

import re

from condor_hooks.condor.knobs import KnobType, Mistake, matching, split_list

_VALUE = r"[A-Za-z0-9](?:[\w.-]{0,61}[A-Za-z0-9])?"
_KEY = rf"(?:[a-z0-9][a-z0-9.-]{{0,252}}/)?{_VALUE}"
_EFFECTS = {effect.lower(): effect for effect in ("", "NoSchedule", "PreferNoSchedule", "NoExecute")}


def _entries(pattern: str, text: str) -> list[tuple[str, ...]]:
    entries = []
    for entry in split_list(re.sub(r"\s*([=:])\s*", r"\1", re.sub(r"[\"']", "", text))):
        if (found := re.fullmatch(pattern, entry, re.ASCII)) is None:
            raise Mistake(f"{entry!r} is not one")
        entries.append(found.groups(""))
    return entries


def _selector(text: str) -> tuple[tuple[str, str], ...]:
    labels: dict[str, str] = {}
    for key, value in _entries(rf"({_KEY})(?:==?|:)({_VALUE})?", text):
        if labels.setdefault(key, value) != value:
            raise Mistake(f"{key} has two values")
    return tuple(labels.items())


def _tolerations(text: str) -> tuple[tuple[str, str, str], ...]:
    entries = _entries(rf"({_KEY})(?:=({_VALUE})?)?(?::((?i:{'|'.join(_EFFECTS)})))?", text)
    return tuple((key, value, _EFFECTS[effect.lower()]) for key, value, effect in entries)


_IMAGE = matching(r"(\w[\w.:/@-]*)?", "an image's name, such as registry.example.org/condor-node:25")
IMAGE = KnobType(_IMAGE.expected, lambda text: _IMAGE.parse(text.removeprefix("docker://")))
RESOURCE = matching(_KEY, "a resource's name")
SELECTOR = KnobType("a list of KEY=VALUE", _selector)
TOLERATIONS = KnobType("a list of KEY[=VALUE][:NoSchedule|PreferNoSchedule|NoExecute]", _tolerations)
