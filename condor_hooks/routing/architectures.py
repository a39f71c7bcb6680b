"""What a job's requirements say about architectures, as ClassAd expressions over their text.

The router has no other way to look into an expression. The patterns have no backslash and no dollar
sign, which a route's requirements cannot hold.
"""

from __future__ import annotations

import re

_BACKSLASH = "(?=[Z-a])[^]-~ -[]"
_DEFINITIONS = (
    "(?(DEFINE)"
    f'(?<string>"(?:{_BACKSLASH}.|[^"])*+")'
    '(?<group>[[({](?:[^][(){}"]|(?&string)|(?&group))*+[])}])'
    "(?<arch>(?:TARGET[.])?Arch(?![[:word:]]))"
    ")"
)
_KEEP = "(*SKIP)(*FAIL)"

# `Arch == "…"`, where the whole requirement is false without it. The search enters a pair of
# parentheses only if that is a clause of a conjunction, and holds one itself.
_CONJUNCTION = '(?=[(](?:=[?]=|[^][(){}"?|]|(?&string)|(?&group))*+[)](?:[)]| &&|(?!.)))'
_DEMAND = (
    "(?:^|(?<=[(])|(?<=&& ))"
    f"(?:(?&arch) (?:==|=[?]=|is) (?&string)(?=[)]| &&)|{_CONJUNCTION}[(]{_KEEP})"
    f"|(?:(?&string)|(?&group)){_KEEP}"
)

# An operand of the logical operators that needs more than the architecture to be decided.
_OPERAND_END = "(?=[)&|:,]|[?][^:]|(?!.))"
_KNOWN = "(?&arch)|(?&string)|true|false|isnt|is|=[?]=|[[:space:]=!]"
_CALL = f"(?:regexp|member|stringListI?Member)[(](?:{_KNOWN}|[,{{}}])*+[)]"
_UNKNOWN = (
    f"[ !]*+(?:ifThenElse)?(?=(?&group) *{_OPERAND_END})[(]{_KEEP}"
    f"|(?:{_KNOWN}|{_CALL})++{_OPERAND_END}{_KEEP}"
    '|(?:(?&string)|(?&group)|=[?]=|[?]:|[^][(){}"&|?:,])++'
)


def _replaced(pattern: str, text: str, replacement: str) -> str:
    escaped = (pattern + _DEFINITIONS).replace('"', '\\"')
    return f'replaceAll("{escaped}", {text}, {replacement}, "i")'


# The job's requirements in parentheses, without their plain demands for an architecture.
WITHOUT_DEMAND = _replaced(_DEMAND, 'strcat("(", unparse(Requirements), ")")', '"true"')


def allows(arch: str) -> str:
    """False only if the job's requirements are false on every machine of this architecture."""
    logic = _replaced(_UNKNOWN, WITHOUT_DEMAND, '"undefined"')
    tests = f'replaceAll("TARGET[.]", {logic}, "", "i")'
    return f'eval(strcat("[Arch = \\"{arch}\\"; Result = ", {tests}, "].Result")) =!= false'


def tested_by(clause: str) -> str:
    """The architecture, if `allows` has made this clause."""
    found = re.match(r'eval\(strcat\("\[Arch = \\"(\w+)', clause)
    return found[1] if found else ""
