"""Knobs declared once, as the fields of a dataclass. Validation and the reference come from that."""

from __future__ import annotations

import dataclasses
import re
import shlex
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

from condor_hooks.common.durations import parse_duration
from condor_hooks.common.errors import Error

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class KnobType(Generic[T]):
    """The values that a knob takes."""

    expected: str  # completes "expected ..." in an error
    parse: Callable[[str], T]  # raises ValueError
    verbatim: bool = False  # quotes around the value are part of it


class Mistake(ValueError):
    """A parser raises this if it can say which part of a value is wrong."""


def knob(kind: KnobType[T], default: str | None, sentence: str) -> T:
    """Declare a knob. A default of None makes it required."""
    field: T = dataclasses.field(metadata={"kind": kind, "default": default, "sentence": sentence})
    return field


class Declaration(NamedTuple):
    name: str  # without its prefix
    kind: KnobType[Any]
    default: str | None
    sentence: str


def declared(settings: type[Any]) -> list[Declaration]:
    return [
        Declaration(field.name.upper(), **field.metadata) for field in dataclasses.fields(settings) if field.metadata
    ]


def names(settings: type[Any], prefix: str) -> list[str]:
    return [prefix + declaration.name for declaration in declared(settings)]


def load(
    settings: type[Any], prefix: str, config: Mapping[str, str], problems: list[str], parent: str = ""
) -> dict[str, Any]:
    """The values of the valid knobs, by field name. A line for each invalid knob is added to `problems`.

    A knob that is not set inherits the value of the knob with the same ending and the prefix `parent`.
    """
    values = {}
    for ending, kind, default, _ in declared(settings):
        name = prefix + ending
        if parent and name not in config and parent + ending in config:
            name = parent + ending
        given = config.get(name, "")
        text = (given if kind.verbatim else _unquote(given)) or default
        if text is None:
            problems.append(f"{name} is not set: expected {kind.expected}")
        elif not kind.verbatim and (problem := _typing_problem(given)):
            problems.append(f"{name} = {given!r}: expected {kind.expected}; {problem}")
        else:
            try:
                values[ending.lower()] = kind.parse(text)
            except ValueError as error:
                cause = f"; {error}" if isinstance(error, Mistake) else ""
                problems.append(f"{name} = {given!r}: expected {kind.expected}{cause}")
    return values


def unknown(config: Mapping[str, str], prefix: str, known: Iterable[str]) -> list[str]:
    """A problem for each knob that has this prefix but is not among the `known`."""
    endings = sorted(name[len(prefix) :] for name in known)
    problems = []
    for name, value in config.items():
        if name.startswith(prefix) and name[len(prefix) :] not in endings:
            import difflib  # The GPU script loads knobs, and must start fast.

            close = difflib.get_close_matches(name[len(prefix) :], endings, n=1)
            hint = f"did you mean {prefix}{close[0]}?" if close else "see the drop-in for the knobs that exist"
            problems.append(f"{name} = {value!r}: no such knob; {hint}")
    return problems


def load_alone(settings: type[T], prefix: str, config: Mapping[str, str], undeclared: Iterable[str] = ()) -> T:
    """Load settings that share their prefix only with the knobs `undeclared`. The Error has a line for each problem."""
    problems: list[str] = []
    values = load(settings, prefix, config, problems)
    problems += unknown(config, prefix, [*undeclared, *names(settings, prefix)])
    if problems:
        raise Error("\n".join(problems))
    return settings(**values)


def reference(settings: type[Any], prefix: str) -> str:
    """Each knob as a comment, with its default, for a drop-in."""
    import textwrap

    entries = []
    for ending, kind, default, sentence in declared(settings):
        text = f"{sentence} {'Required: ' if default is None else 'Takes '}{kind.expected}."
        lines = textwrap.wrap(text, 98, initial_indent="# ", subsequent_indent="# ", break_on_hyphens=False)
        entries.append("\n".join([*lines, f"#{prefix}{ending} = {default or ''}".rstrip()]))
    return "\n\n".join(entries) + "\n"


def _unquote(text: str) -> str:
    found = re.fullmatch(r""""([^"]*)"|'([^']*)'""", text.strip())
    return text.strip() if found is None else (found.group(1) or found.group(2) or "").strip()


def _typing_problem(text: str) -> str:
    """A common typing mistake that would otherwise become part of a path or of a list of words."""
    outside = re.sub(r""""[^"]*"|'[^']*'""", "''", text)
    if re.search(r"(^|\s)#", outside):
        return "HTCondor takes a comment for part of the value, so give it a line of its own"
    if re.search(r"(^|[\s=])[\u2010-\u201f\u2212]", outside):
        return "it has a word processor's quotes or dashes, so type plain ones"
    return ""


def matching(pattern: str, expected: str) -> KnobType[str]:
    def parse(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(text)
        return text

    return KnobType(expected, parse)


def one_of(*choices: str) -> KnobType[str]:
    spelt = [choice.lower() for choice in choices]
    return KnobType(f"{', '.join(choices[:-1])} or {choices[-1]}", lambda text: choices[spelt.index(text.lower())])


def split_list(text: str) -> list[str]:
    """The items of one of HTCondor's lists, which commas or white space separate."""
    return re.findall(r"[^,\s]+", text)


def list_of(item: KnobType[T], expected: str, least: int = 0) -> KnobType[tuple[T, ...]]:
    def parse(text: str) -> tuple[T, ...]:
        items = tuple(item.parse(_unquote(word)) for word in split_list(text))
        if len(items) < least:
            raise ValueError(text)
        return items

    return KnobType(expected, parse)


def duration(least: float) -> KnobType[float]:
    def parse(text: str) -> float:
        if (seconds := parse_duration(text)) < least:
            raise ValueError(text)
        return seconds

    return KnobType(f"a time of at least {least:g} s, in seconds or with s, m, h or d", parse)


def size(bare: str, least: int = 0) -> KnobType[int]:
    """A number of bytes, where `bare` is the unit of a plain number. As in HTCondor, units are powers of 1024."""

    def parse(text: str) -> int:
        found = re.fullmatch(r"(\d{1,15}(?:\.\d+)?)\s*(|b|[kmgt](?:i?b)?)", text.lower())
        if found is None or (value := float(found[1]) * 1024 ** "bkmgt".index((found[2] or bare.lower())[0])) < least:
            raise ValueError(text)
        return int(value)

    return KnobType(f"a size{' above 0' * bool(least)}, in {bare} or with B, KB, MB, GB or TB", parse)


def count(least: int, most: int) -> KnobType[int]:
    def parse(text: str) -> int:
        if not least <= int(text) <= most:
            raise ValueError(text)
        return int(text)

    return KnobType(f"a whole number from {least} to {most}", parse)


def _boolean(text: str) -> bool:
    return ["false", "true", "no", "yes", "off", "on", "0", "1", "f", "t", "n", "y"].index(text.lower()) % 2 == 1


def _expression(text: str) -> str:
    from condor_hooks.condor.ads import is_expression  # The GPU script loads knobs, and must not wait for classad2.

    if not is_expression(text := " ".join(text.splitlines())):
        raise ValueError(text)
    return text


def _condition(text: str) -> str:
    """An expression in quotes is refused, because a string is neither true nor a number."""
    if re.fullmatch(r""""([^"\\]|\\.)*"|'[^']*'""", text):
        raise ValueError(text)
    return _expression(text)


def _path(text: str) -> str:
    return text and (matching(r"/[^\n]*", "").parse(text).rstrip("/") or "/")


def _attributes(text: str) -> tuple[tuple[str, str], ...]:
    lines = [re.fullmatch(r"([A-Za-z_]\w*)\s*=(.+)", line.strip()) for line in text.splitlines() if line.strip()]
    if not all(lines):
        raise ValueError(text)
    return tuple((line.group(1), _expression(line.group(2).strip())) for line in lines if line)


BOOLEAN = KnobType("true or false", _boolean)
PATH = KnobType("an absolute path", _path)
TEXT = KnobType("any text", str, verbatim=True)
WORDS = KnobType(
    "words, quoted as in a shell", lambda text: tuple(shlex.split(text.replace("\N{NO-BREAK SPACE}", " ")))
)
EXPRESSION = KnobType("a ClassAd expression", _condition, verbatim=True)
ATTRIBUTES = KnobType('lines such as Name = "text" or Name = 42', _attributes, verbatim=True)
