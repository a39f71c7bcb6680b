"""Text that stands for bytes, and text that others have written."""


def text_of(data: bytes) -> str:
    return data.decode("utf-8", "surrogateescape")


def bytes_of(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def printable(text: str, limit: int = 400) -> str:
    """One bounded line, from text that a job may have written."""
    return "".join(char if char.isprintable() else " " for char in text[:limit])
