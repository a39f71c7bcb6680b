"""The knobs of accounting. They apply when the ledger is read, so a correction also holds for the past."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import classad2

from condor_hooks.common.errors import Error
from condor_hooks.condor import knobs
from condor_hooks.condor.knobs import EXPRESSION, PATH, knob, matching
from condor_hooks.protocol.messages import IDENTITY

PREFIX = "CONDOR_HOOKS_ACCOUNTING_"
PLACE = ("CondorHooksSite", "CondorHooksNodeType")  # what an expression sees besides the job's attributes


@dataclass(frozen=True)
class Settings:
    # The parentheses let this expression be a plain string, which puts all jobs into that VO.
    vo: str = knob(
        knobs.KnobType(EXPRESSION.expected, lambda text: EXPRESSION.parse(f"({text})"), verbatim=True),
        'x509UserProxyVOName ?: split(AuthTokenGroups ?: orig_AuthTokenGroups, "/,")[0]',
        "A job's VO, from the attributes that the ledger keeps.",
    )
    apel_site: str = knob(
        matching(r"(?i)(?!(none|null)$)[\w.-]{0,200}", "a name of letters, digits, _, . and -"),
        "",
        "The grid site's name in GOCDB. Without it, no APEL records are written.",
    )
    apel_specs: str = knob(
        knobs.KnobType(EXPRESSION.expected, lambda text: text and EXPRESSION.parse(text), verbatim=True),
        "",
        "The score of a core, such as [HEPscore23 = 15.2], wherever SLOT_ATTRS has never given ApelSpecs.",
    )
    apel_directory: str = knob(PATH, "/var/spool/apel/outgoing", "The queue from which APEL's ssmsend takes messages.")
    apel_constraint: str = knob(
        EXPRESSION,
        'RoutedBy =!= "htcondor-ce"',
        "Which attempts get an APEL record. An HTCondor-CE reports its own jobs, and they must not count twice.",
    )


def load(config: Mapping[str, str]) -> Settings:
    found = knobs.load_alone(Settings, PREFIX, config)
    # Any other attribute would be undefined for every job, and nothing would say so.
    empty = classad2.ClassAd(dict.fromkeys((*IDENTITY, *PLACE), ""))
    for name, expression in (("VO", found.vo), ("APEL_CONSTRAINT", found.apel_constraint)):
        if others := [*filter(None, empty.externalRefs(classad2.ExprTree(expression)))]:
            raise Error(
                f"{PREFIX}{name} = {config.get(PREFIX + name)!r}: the ledger has no attribute {others[0]}. "
                f"Put a string in double quotes, or choose from {', '.join((*IDENTITY, *PLACE))}"
            )
    return found
