"""Text that stands for bytes, and text that others have written."""

import os
import re


def text_of(data: bytes) -> str:
    return data.decode("utf-8", "surrogateescape")


def bytes_of(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def native(text: str) -> str:
    """A message's text as this Python names files, which in the C locale is not UTF-8."""
    return os.fsdecode(bytes_of(text))


def printable(text: str, limit: int = 400) -> str:
    """One bounded line, from text that a job may have written."""
    return "".join(char if char.isprintable() else " " for char in text[:limit])


def plain(text: str) -> str:
    """Text that means nothing to HTCondor's configuration language or to ClassAds."""
    return re.sub(r"[^A-Za-z0-9 _.,:;/()+'`@=-]", "?", text)


def quoted(text: str) -> str:
    return '"%s"' % plain(text)


def excerpt(output: str, most: int) -> str:
    """What a program has said, on one line. Both ends are kept, since Lmod names the cause first and others last."""
    line = " ".join(output.split())
    return line if len(line) <= most else "%s ... %s" % (line[: most // 2 - 5], line[-(most // 2) :])


def amount(hours: float) -> str:
    """Such as "1500000" or "12.25". Fractions are shown only where they matter."""
    return "%.0f" % hours if hours >= 1000 else ("%.2f" % hours).rstrip("0").rstrip(".")


def assignment(name: str, value: object) -> str:
    """HTCondor's configuration text that gives a knob this value, with nothing in it taken for a macro."""
    text = str(value).replace("$", "$(DOLLAR)")
    return "%s @=end\n%s\n@end\n" % (name, text) if "\n" in text or text.endswith("\\") else "%s = %s\n" % (name, text)
