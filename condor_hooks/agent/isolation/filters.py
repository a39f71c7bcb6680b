"""Closes two ways to the account's credentials and daemons that no namespace of a job's covers."""

import errno
import os
import struct

from condor_hooks.agent.processes import call_libc

_PR_SET_DUMPABLE, _PR_SET_SECUREBITS, _PR_SET_NO_NEW_PRIVS = 4, 28, 38
_CAPABILITY_VERSION = 0x20080522
_NO_ROOT = 3  # SECBIT_NOROOT, and its lock.
_SECCOMP = {"x86_64": 317, "aarch64": 277, "ppc64le": 358}
# For each calling convention, by its AUDIT_ARCH, the first of add_key, request_key and keyctl.
_KEY_CALLS = {0xC000003E: 248, 0x40000003: 286, 0xC00000B7: 217, 0x40000028: 309, 0xC0000015: 269}
_X32 = 0x40000000
_LOAD, _AND, _IF_EQUAL, _IF_ABOVE, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x25, 0x35, 0x06
_ALLOW, _FAIL = 0x7FFF0000, 0x50000 | errno.ENOSYS
_SET_FILTER, _KEEP_SPECULATION = 1, 4  # Without that flag, kernels before 5.16 slow a filtered process down.
_LANDLOCK_CREATE, _LANDLOCK_RESTRICT, _SCOPE_ABSTRACT_SOCKETS = 444, 446, 1


def drop_privileges() -> None:
    """This process then has no capability, and gets none from an exec, even if the account is root."""
    call_libc("prctl", _PR_SET_SECUREBITS, _NO_ROOT, 0, 0, 0)
    call_libc("capset", struct.pack("Ii", _CAPABILITY_VERSION, 0), bytes(24))
    call_libc("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    call_libc("prctl", _PR_SET_DUMPABLE, 0, 0, 0, 0)  # Until that exec it is a copy of the agent, and not to be read.
    _close_keyrings()
    close_abstract_sockets()


def _close_keyrings() -> None:
    """The kernel's keyrings go by uid, and hold the account's Kerberos tickets."""
    import ctypes

    program = []
    for convention, first in _KEY_CALLS.items():
        program += [(_LOAD, 0, 0, 4), (_IF_EQUAL, 0, 5, convention), (_LOAD, 0, 0, 0), (_AND, 0, 0, _X32 - 1)]
        program += [(_IF_AT_LEAST, 0, 2, first), (_IF_ABOVE, 1, 0, first + 2), (_RETURN, 0, 0, _FAIL)]
    program.append((_RETURN, 0, 0, _ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    call_libc("syscall", _SECCOMP[os.uname().machine], _SET_FILTER, _KEEP_SPECULATION, header)


def close_abstract_sockets() -> None:
    """They belong to the network, which jobs share with the node. Linux can limit them since 6.12."""
    rules = struct.pack("QQQ", 0, 0, _SCOPE_ABSTRACT_SOCKETS)
    try:
        ruleset = call_libc("syscall", _LANDLOCK_CREATE, rules, len(rules), 0)
    except OSError:
        return
    call_libc("syscall", _LANDLOCK_RESTRICT, ruleset, 0)
    os.close(ruleset)
