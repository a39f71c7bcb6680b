"""The entries of a site's STORAGE: the folders that jobs may use, and on which terms. Nothing here does I/O."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple
from urllib.parse import quote

from condor_hooks.common.errors import Error
from condor_hooks.common.text import bytes_of
from condor_hooks.condor.knobs import Mistake, split_list
from condor_hooks.data.owners import Owner
from condor_hooks.data.storage import urls

_VALUES: Mapping[str, Callable[[Owner], str]] = {
    "owner": lambda owner: owner.account,
    "user": lambda owner: owner.user,
    "vo": lambda owner: owner.vo,
    "subject": lambda owner: owner.subject,
    "issuer": lambda owner: owner.issuer.removeprefix("https://").rstrip("/"),
}
_FIELD = re.compile(r"\{(\w*)\}")
_WORD = re.compile(r"(?i)shared\s*\([^()]*\)|read[ _-]?only\b|[^,\s]+")
# As part of a folder's name, these would leave the folder that was meant without its rule.
_GLUED_WORD = re.compile(r"(?i)[:;|?(\[](ro|read[_-]?only|shared)(?:$|[()\]])")
_OTHER_FIELD = re.compile(rf"(?i)(?:[$%]\(?|[<\[])({'|'.join(_VALUES)})\b")


class Prefix(NamedTuple):
    url: str  # which may have fields such as {owner}
    read_only: bool = False
    shared: bool = False
    members: tuple[str, ...] = ()  # of the group that shares it; if there are none, all who get this folder

    def __str__(self) -> str:
        return self.url + " read-only" * self.read_only

    @property
    def fixed_url(self) -> str:
        """Its folders above the first field."""
        head, brace, _ = self.url.partition("{")
        return head[: head.rindex("/") + 1] if brace else head

    @property
    def variable_steps(self) -> list[str]:
        return urls.steps(self.url[len(self.fixed_url) :])

    def for_owner(self, owner: Owner) -> Prefix | None:
        """The prefix with its fields filled in, or None if the job lacks one of their values."""
        if not all(_VALUES[name](owner) for name in _FIELD.findall(self.url)):
            return None
        percent = "%25" if urls.parse(self.url).protocol == urls.HTTP else "%"
        url = _FIELD.sub(lambda field: _as_name(_VALUES[field[1]](owner)).replace("%", percent), self.url)
        is_outsider = bool(self.members) and not any(map(owner.is_named_by, self.members))
        return Prefix(url, self.read_only or is_outsider, self.shared and not is_outsider)

    def is_anyones(self, steps: Sequence[str]) -> bool:
        """Whether these steps below `fixed_url` lead into the folder that this prefix gives to some owner."""
        patterns = [".+".join(map(re.escape, _FIELD.split(step)[::2])) for step in self.variable_steps]
        return len(steps) >= len(patterns) and all(re.fullmatch(*pair, re.DOTALL) for pair in zip(patterns, steps))


def parse(text: str) -> tuple[Prefix, ...]:
    """URLs, each of which may be followed by read-only, and by shared or shared(MEMBER, ...). Raises Mistake."""
    prefixes: list[Prefix] = []
    for word in (word.strip("\"'") for word in _WORD.findall(text)):
        shared = re.fullmatch(r"(?i)shared(?:\s*\(([^()]*)\))?", word)
        if not (shared or re.fullmatch(r"(?i)read[ _-]?only|ro", word)):
            prefixes += [Prefix(_checked(word))] if word else []
        elif not prefixes:
            raise Mistake(f"{word} belongs after a URL")
        elif not shared:
            prefixes[-1] = prefixes[-1]._replace(read_only=True)
        else:
            members = tuple(member.strip("\"'") for member in split_list(shared[1] or ""))
            if shared[1] is not None and not (members and all(re.fullmatch(r"[^*{}:]+", name) for name in members)):
                raise Mistake(f"{word} must list accounts, users such as alice@example.org, or groups such as /cms")
            prefixes[-1] = prefixes[-1]._replace(shared=True, members=prefixes[-1].members + members)
    _check_apart(prefixes)
    return tuple(prefixes)


def for_owner(prefixes: Sequence[Prefix], owner: Owner) -> list[Prefix]:
    return [own for prefix in prefixes if (own := prefix.for_owner(owner))]


def admit(url: str, prefixes: Sequence[Prefix], is_output: bool = False) -> urls.Url:
    """Choose the account for a URL among one owner's prefixes, by its spelling alone. Raises Error if none fits."""
    found = urls.admit(url, [prefix.url for prefix in prefixes])
    if not is_output:
        return found
    around = [prefix for prefix in prefixes if urls.is_below(url, prefix.url)]
    nearest = max(around, key=lambda prefix: (len(urls.steps(urls.parse(prefix.url).path)), prefix.read_only))
    if nearest.read_only:
        raise Error(f"{url} is in {nearest.url}, which is read-only for this job")
    return urls.admit(url, [prefix.url for prefix in around if not prefix.read_only])


def _as_name(value: str) -> str:
    """One step of a path, which differs for different values and is never . or .. or a hidden name."""
    return re.sub(r"^\.", "%2E", quote(bytes_of(value), safe="@+"))


def _checked(word: str) -> str:
    word += "/" * (re.fullmatch(r"(?i)(roots?|davs|https)://[^/]+", word) is not None)
    try:
        path = urls.parse(word).path
    except Error:
        raise Mistake(f"{word} is not such a URL") from None
    if urls.service(word):
        raise Mistake(f"{word} names a token's service, which only a job can do")
    if ".." in urls.steps(path) or urls.steps(path)[:1] == ["~"]:
        raise Mistake(f"{word} has .. or ~")
    if glued := _GLUED_WORD.search(path):
        raise Mistake(f"{word} needs a space before {glued[1]}")
    if other := _OTHER_FIELD.search(path):
        raise Mistake(f"{word} would be one folder for all jobs, so write the field as {{{other[1].lower()}}}")
    for step in urls.steps(path):
        fields = [name.lower() for name in _FIELD.findall(step)]
        if len(fields) > 1 or not {*fields} <= _VALUES.keys() or re.search(r"[{}]", _FIELD.sub("", step)):
            known = ", ".join(f"{{{name}}}" for name in _VALUES)
            raise Mistake(f"the name {step} may have only one of {known}")
        if re.search(r"[$%]\{", step):
            raise Mistake(f"the field in {step} takes no sign before its brace")
    return _FIELD.sub(lambda field: field[0].lower(), word)


def _check_apart(prefixes: Sequence[Prefix]) -> None:
    """With /data/{owner} and /data/{vo}, the VO alice would get the folder of the user alice."""
    seen: dict[object, Prefix] = {}
    words: dict[object, object] = {}
    for prefix in prefixes:
        url = urls.parse(_FIELD.sub("{}", prefix.url))
        folder = url.server, *urls.steps(url.path)
        other = seen.setdefault(folder, prefix)
        if _FIELD.findall(other.url) != _FIELD.findall(prefix.url):
            raise Mistake(f"{other.url} and {prefix.url} could be the same folder, so give each its own parent")
        if words.setdefault((url.user, folder), prefix[1:]) != prefix[1:]:
            raise Mistake(f"{prefix.url} is listed twice with different words, so join the two entries")
