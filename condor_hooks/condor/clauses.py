"""Takes a ClassAd expression apart at && and ||, to tell which of its clauses decides a match.

The bindings do not show an expression's tree, so this works on the text that they print.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator

import classad2

from condor_hooks.condor.ads import evaluate

REQUIREMENTS = "Requirements"
_MARK = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|=\?=|&&|\|\||[][(){}?]""")
_ATTRIBUTE = re.compile(r"(?i)(?:MY\.)?([a-z_]\w*)")
_MAX_CLAUSES = 200  # A user's expression is taken apart this far. What is left counts as one clause.


def operands(expression: str) -> tuple[str, list[str]]:
    """The && or || that is applied last, and what it joins. For any other expression, "" and the expression."""
    text, depth, whole = expression.strip(), 0, True
    cuts: dict[str, list[int]] = {"?": [], "||": [], "&&": []}
    for found in _MARK.finditer(text):
        depth += (found[0] in ("(", "[", "{")) - (found[0] in (")", "]", "}"))
        whole = whole and (depth > 0 or found.end() == len(text))
        if not depth and found[0] in cuts:
            cuts[found[0]].append(found.start())
    if whole and text.startswith("(") and text.endswith(")"):
        return "&&", [text[1:-1].strip()]
    for operator in () if cuts["?"] else ("||", "&&"):
        if at := cuts[operator]:
            bounds = zip([0, *(cut + len(operator) for cut in at)], [*at, len(text)])
            return operator, [text[start:end].strip() for start, end in bounds]
    return "", [text]


class Clauses:
    """Expressions as `own` evaluates them in a match with `target`."""

    def __init__(self, own: classad2.ClassAd, target: classad2.ClassAd) -> None:
        self._own, self._target = own, target
        self._left = _MAX_CLAUSES

    def failing(self, expression: str = REQUIREMENTS) -> Iterator[str]:
        """The smallest parts of which each alone keeps the expression from being true."""
        pending = [expression]
        while pending:
            if not self.holds(clause := pending.pop()):
                operator, parts = self._parts(clause)
                if operator == "&&":
                    pending += reversed(parts)
                else:
                    yield clause

    def could_hold(self, clause: str, is_unknown: Callable[[str], bool]) -> bool:
        """Whether it is true, or may be once the references for which `is_unknown` is true have their real values."""
        if self.holds(clause):
            return True
        operator, parts = self._parts(clause)
        if not operator:
            return any(map(is_unknown, self.references(clause)))
        return (all if operator == "&&" else any)(self.could_hold(part, is_unknown) for part in parts)

    def holds(self, clause: str) -> bool:
        value = evaluate(classad2.ExprTree(clause), self._own, self._target)
        return type(value) in (bool, int, float) and bool(value)

    def shown_value(self, clause: str) -> str:
        """In ClassAd syntax."""
        try:
            return repr(classad2.ExprTree(clause).simplify(self._own, self._target))
        except Exception:  # The bindings of HTCondor 23 give up on an attribute that refers to itself.
            return "error"

    def references(self, clause: str) -> list[str]:
        """What a clause looks up and `own` lacks, also by way of its attributes. Each keeps its MY. or TARGET."""
        scoped = {name.lower() for name in re.findall(r"(?i)\bMY\.(\w+)", clause)}  # The bindings drop that scope.
        names = _listed(self._own.externalRefs, clause)
        return [f"MY.{name}" if name.lower() in scoped else name for name in names]

    def own_references(self, clause: str) -> list[str]:
        return _listed(self._own.internalRefs, clause)

    def _parts(self, clause: str) -> tuple[str, list[str]]:
        self._left -= 1
        if self._left < 0:
            return "", [clause]
        named = _ATTRIBUTE.fullmatch(clause)
        if named and named[1] in self._own:
            text = repr(self._own.lookup(named[1]))
            if text not in ("false", "undefined"):  # Such an attribute says more by its name than by its value.
                return "&&", [text]
        return operands(clause)


def _listed(references: Callable[[classad2.ExprTree], list[str]], clause: str) -> list[str]:
    try:
        return [name for name in references(classad2.ExprTree(clause)) if name]
    except Exception:  # The bindings give up on attributes that refer to each other.
        return []
