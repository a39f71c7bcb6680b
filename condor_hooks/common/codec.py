"""Typed records as JSON, and the envelope that gives a file its version, size and checksum."""

import json
import os
import re
import zlib
from typing import Any, Dict, List, Optional, Type, TypeVar, Union, cast

from condor_hooks.common.errors import Damaged, Refused
from condor_hooks.common.files import write_atomically

T = TypeVar("T")
_Path = Union[str, "os.PathLike[str]"]
VERSION = 1
_HEADER = re.compile(rb"condor-hooks (\d{1,9}) (\d{1,18}) ([0-9a-f]{8})\n")
_LARGEST = 2 ** 62  # fmt: skip


def dumps(record: object) -> bytes:
    """One line of JSON, without its line end."""
    return json.dumps(_plain(record), separators=(",", ":")).encode("ascii")


def loads(kind: Type[T], text: bytes, unknown: Optional[List[str]] = None) -> T:
    """Read a record whose every field is of its declared type and, if a number, not negative.

    A field that the record does not declare is refused. If a list is given as `unknown`, such a field is
    left out instead, and its dotted name is added to the list.
    """
    try:
        value = json.loads(text.decode("ascii"))
    except (ValueError, RecursionError):
        raise Refused("it is not JSON") from None
    return cast(T, _typed(kind, value, kind.__name__, unknown))


def seal(record: object) -> bytes:
    """The record after a header line with the format's version, and the record's size and checksum."""
    body = dumps(record)
    return b"condor-hooks %d %d %08x\n" % (VERSION, len(body), zlib.crc32(body)) + body


def unseal(kind: Type[T], data: bytes, unknown: Optional[List[str]] = None) -> T:
    header = _HEADER.match(data)
    if header is None:
        raise Damaged("it has no header")
    if int(header.group(1)) != VERSION:
        raise Refused("it has format version %d, not %d" % (int(header.group(1)), VERSION))
    body = data[header.end() :]
    if len(body) != int(header.group(2)) or zlib.crc32(body) != int(header.group(3), 16):
        raise Damaged("it is truncated or fails its checksum")
    return loads(kind, body, unknown)


def read(kind: Type[T], path: _Path, unknown: Optional[List[str]] = None, limit: int = -1) -> T:
    """The sealed record in a file of at most `limit` bytes. Raises OSError or Refused."""
    with open(path, "rb") as source:
        return unseal(kind, source.read(limit), unknown)


def write(path: _Path, record: object, mode: int = 0o600) -> None:
    """Replace a file with a sealed record, atomically."""
    write_atomically(os.fspath(path), [seal(record)], mode)


def _plain(value: Any) -> Any:
    if hasattr(value, "_fields"):
        # A reader from before an optional field was added can then still read what does not use it.
        unused = [name for name, default in value._field_defaults.items() if default is getattr(value, name) is None]
        return {name: _plain(item) for name, item in zip(value._fields, value) if name not in unused}
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value


def _typed(kind: Any, value: Any, where: str, unknown: Optional[List[str]]) -> Any:
    found = type(value)
    if found is kind or (kind is float and found is int):
        if kind in (int, float) and not 0 <= value <= _LARGEST:
            raise Refused("%s is out of range" % where)
        return float(value) if kind is float else value
    origin: Any = getattr(kind, "__origin__", None)
    if origin is Union:  # The only union in use is Optional.
        return None if value is None else _typed(kind.__args__[0], value, where, unknown)
    if origin in (list, List) and found is list:
        return [_typed(kind.__args__[0], item, where, unknown) for item in value]
    if origin in (dict, Dict) and found is dict:
        return {name: _typed(kind.__args__[1], item, where, unknown) for name, item in value.items()}
    if hasattr(kind, "_fields") and found is dict:
        return _record(kind, value, where, unknown)
    raise Refused("%s has the wrong type" % where)


def _record(kind: Any, value: Dict[str, Any], where: str, unknown: Optional[List[str]]) -> Any:
    types = kind.__annotations__
    fields = {}
    for name, item in value.items():
        if name in types:
            fields[name] = _typed(types[name], item, where + "." + name, unknown)
        elif unknown is None:
            raise Refused("%s has the unknown field %a" % (where, name[:40]))
        else:
            unknown.append(where + "." + name[:40])
    try:
        return kind(**fields)
    except TypeError:
        raise Refused("%s lacks a field" % where) from None
