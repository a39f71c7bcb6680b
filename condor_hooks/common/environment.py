"""The site's environment: the account's login profile, followed by the lines of the knob SETUP."""

import pkgutil
import shlex
from typing import Dict, List, Mapping, MutableMapping

BASH = ("bash", "--noprofile", "-l")  # A profile may ask whether its shell is a login shell.
SETUP_FAILED = 125  # The exit status then, which no shell gives for a command that it cannot run.
# It is read at import, since an upgrade replaces the file while the old daemon still runs.
_SCRIPT = (pkgutil.get_data("condor_hooks.common", "environment.sh") or b"").decode()
_CHANGED, _WAS, _SET = "HOOKS_CHANGED", "HOOKS_WAS_", "HOOKS_SET_"


def preparation(setup: str) -> str:
    """Lines for BASH that prepare the environment. Those that follow them should call hooks_note_changes."""
    return "hooks_setup=%s\n%s" % (shlex.quote(setup), _SCRIPT)


def changed(variables: Mapping[str, str]) -> List[str]:
    """The names of the variables that the preparation has set, changed or removed."""
    return variables.get(_CHANGED, "").split()


def prepare_further(variables: MutableMapping[str, str], name: str, value: str) -> None:
    """Set a variable as if the preparation had done it."""
    if variables.get(name, "") != variables.get(_SET + name):
        variables.pop(_WAS + name, None)
        variables.update({_WAS + name: variables[name]} if name in variables else {})
    variables[_CHANGED] = " ".join(sorted({*changed(variables), name}))
    variables[name] = variables[_SET + name] = value


def unprepared(variables: Mapping[str, str]) -> Dict[str, str]:
    """The variables as they were before the preparation."""
    found = {name: variables[name] for name in variables if not name.startswith((_CHANGED, _WAS, _SET))}
    for name in changed(variables):
        if found.get(name, "") == variables.get(_SET + name):
            found.pop(name, None)
            if _WAS + name in variables:
                found[name] = variables[_WAS + name]
    return found
