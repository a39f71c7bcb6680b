"""What HTCondor's blahp does with a job's text, as ClassAd expressions and transform steps.

The gridmanager hands a grid job's attributes to the blahp, which joins them into a command line, has a shell split
that, and writes the words into a batch script. It quotes file names not at all, and arguments only in part.
"""

from __future__ import annotations

from collections.abc import Iterator

SYSTEMS = ("slurm", "pbs", "lsf", "sge")
# A GridResource that leads to one of them. The word "batch" is optional.
RESOURCE = f"^ *(?:batch +)?({'|'.join(SYSTEMS)})(?![^ ])"

QUEUES = ("BatchQueue", "queue", "remote_queue")
_WORDS = (
    "Cmd",
    "In",
    "Out",
    "Err",
    "Iwd",
    "RemoteIwd",
    "x509userproxy",
    "BatchProject",
    "GPUModel",
    "GPUMode",
    *QUEUES,
)
_LISTS = ("TransferInput", "TransferOutput", "TransferOutputRemaps")
_PLAIN = "[:alnum:][:^ascii:]_./@%+:,=~-"
_TEXTS = ("Args", "Arguments", "Env", "Environment", "BatchExtraSubmitArgs", "CERequirements")
_ONLY_REMOTE = ("gridtype", "JobDirectory", "ClientJobId")


def attributes() -> list[str]:
    """The attributes of a grid job whose text reaches the blahp's command line."""
    own = [name for name in (*_WORDS, *_LISTS, *_TEXTS) if not name.startswith("remote_")]
    return [*own, *(f"remote_{name}" for name in (*own, *_ONLY_REMOTE))]


def first_unsafe_attribute() -> str:
    """The name of an attribute that the blahp would take for more than one word or for shell code, or else ""."""
    tests = [(name, f"[^{_PLAIN}]") for name in _WORDS]
    tests += [(name, f"[^; {_PLAIN}]|[^,;= ] +[^,;= ]") for name in _LISTS]
    # The test is also on the attribute's text, since an expression could change its value later.
    branches = (
        f'!regexp("^(undefined|\\"[^\\"]*\\")?(?!.)", unparse({name})) || regexp("{odd}", {name} ?: "") ? "{name}"'
        for name, odd in tests
    )
    return f'({" : ".join(branches)} : "")'


def escaping(attribute: str, *, is_environment: bool) -> Iterator[str]:
    """The steps after which the job gets this list of arguments or variables as it is.

    Arguments pass two shells, and the environment passes three, each of which takes half of the backslashes.
    """
    shells = 3 if is_environment else 2

    def escaped(text: str) -> str:
        """What becomes `text` in the batch script."""
        for _ in range(shells - 1):
            text = "".join("\\" + char if char in "\\$`" else char for char in text)
        return text

    def replace(pattern: str, replacement: str) -> str:
        pattern, replacement = (text.replace("\\", "\\\\").replace('"', '\\"') for text in (pattern, replacement))
        return f'EVALSET {attribute} replaceAll("{pattern}", {attribute}, "{replacement}")'

    yield replace(r"[\\$`]", "\\" * (2**shells - 1) + r"\0")
    # The blahp puts a backslash before these, which no shell removes. So the script has to print them.
    printed = {f"[{char}]": char for char in "()&"}
    if is_environment:
        yield replace('"', "\\" * 4 + r"\0")  # The blahp adds three itself.
        # The variables also pass an unquoted `echo`, which expands patterns and joins blanks.
        printed.update({"[*]": "*", "[?]": "?", "[[]": "[", r"\t": "\t", " (?= )": " "})
    for pattern, char in printed.items():
        # Backquotes and the shell take two halves. In a replacement, a backslash before a digit is a group.
        yield replace(pattern, escaped(f"`printf${{IFS}}\\\\\\\\x{ord(char):02x}`"))
