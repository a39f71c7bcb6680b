"""The knob reference, which is docs/knobs.md."""

from __future__ import annotations

import re

from condor_hooks.condor import knobs
from condor_hooks.install.declarations import Group, groups

_INTRODUCTION = """\
# Knobs

`condor-hooks knobs` prints this page from the knobs' declarations, and `condor-hooks knobs timeout` those with that
word in their name.

Set them in a file of `config.d` that sorts after the drop-in, such as the site file. `<SITE>` is a name in
`CONDOR_HOOKS_SITES`, and `<ROUTE>` one in `CONDOR_HOOKS_ROUTES`. A node type in `NODE_TYPES` has its site's value
unless `CONDOR_HOOKS_SITE_<SITE>_TYPE_<TYPE>_…` gives it its own.

| You may write | As in |
|---|---|
| names and choices in any case | `condor_hooks_sites = mn`, `Slurm`, `TRUE`, `yes`, `on` |
| quotes around a value, or around each item | `"/gpfs/my project"`, `'a', 'b'` |
| lists with commas or spaces | `a, b c` |
| times | `172800`, `48h`, `2 days`, `1h30m`, `48:00:00`, `2-00:00:00` |
| sizes, in powers of 1024 | `96GB`, `96 GiB`, `1.5T` |

An empty value gives the default. Windows line ends do no harm. HTCondor knows no comments at the end of a line, so
a value with one is refused, as is an expression in quotes, and any knob that starts like ours and does not exist.
`condor-hooks check --knobs` names each mistake.
"""


def page() -> str:
    return "\n".join([_INTRODUCTION, *map(_section, groups())])


def entries(pattern: str) -> list[str]:
    """As in a drop-in, the knobs that have this text in their name."""
    every = (entry for group in groups() for entry in knobs.reference(group.settings, group.prefix).split("\n\n"))
    return [entry.rstrip() for entry in every if pattern.upper() in entry.rstrip().splitlines()[-1].partition(" =")[0]]


def _section(group: Group) -> str:
    lines = [f"## {group.title}", "", f"These start with `{group.prefix}`.", ""]
    lines += ["| Knob | Default | Takes | Meaning |", "|---|---|---|---|"]
    for knob in knobs.declared(group.settings):
        default = "required" if knob.default is None else knob.default and f"`{knob.default}`".replace("|", r"\|")
        lines.append(f"| `{knob.name}` | {default} | {_literal(knob.kind.expected)} | {_literal(knob.sentence)} |")
    return "\n".join(lines) + "\n"


def _literal(text: str) -> str:
    """What stands between backticks is code already."""
    return re.sub(r"`[^`]*`|[\\*<$|]|(?<![A-Za-z0-9])_", lambda found: "\\" * (len(found[0]) == 1) + found[0], text)
