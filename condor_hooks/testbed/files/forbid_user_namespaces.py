"""Runs a command, as root, so that neither it nor its descendants can make a user namespace.

Set-uid programs go on working, which they would not inside a user namespace whose limit is 0.
"""

import ctypes
import os
import sys
from errno import ENOSPC, ENOSYS

ALLOW, FAIL, NO_NEW_PRIVS, MASKED_EQUAL, NEW_USER = 0x7FFF0000, 0x50000, 3, 7, 0x10000000
library = ctypes.CDLL("libseccomp.so.2")
library.seccomp_init.restype = ctypes.c_void_p
rules = ctypes.c_void_p(library.seccomp_init(ALLOW))
condition = (ctypes.c_uint32 * 6)(0, MASKED_EQUAL, NEW_USER, 0, NEW_USER, 0)  # on the first argument
for name, number, conditions in ((b"unshare", ENOSPC, 1), (b"clone", ENOSPC, 1), (b"clone3", ENOSYS, 0)):
    call = library.seccomp_syscall_resolve_name(name)
    assert library.seccomp_rule_add_array(rules, FAIL | number, call, conditions, condition) == 0
assert library.seccomp_attr_set(rules, NO_NEW_PRIVS, 0) == library.seccomp_load(rules) == 0
os.execvp(sys.argv[1], sys.argv[1:])
