"""Records in which every field is used. This imports nothing of ours, so that it runs with any version's records."""

import typing


def filled(kind):
    arguments = typing.get_args(kind)
    if hasattr(kind, "_fields"):
        return kind(*map(filled, kind.__annotations__.values()))
    if typing.get_origin(kind) is list:
        return [filled(arguments[0])]
    if typing.get_origin(kind) is dict:
        return {"key": filled(arguments[1])}
    return filled(arguments[0]) if arguments else kind(1)
