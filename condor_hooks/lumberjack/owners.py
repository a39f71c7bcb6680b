"""Does a piece of work as a job's owner."""

from __future__ import annotations

import os
import pwd
import sys
from collections.abc import Callable
from typing import TypeVar

from condor_hooks.agent.processes import quit_with_parent
from condor_hooks.common import codec
from condor_hooks.common.errors import Error, Refused
from condor_hooks.common.text import printable
from condor_hooks.config import accounts

T = TypeVar("T")


def find(name: str) -> pwd.struct_passwd | None:
    """None unless it is an ordinary user's account."""
    try:
        account = pwd.getpwnam(name)
    except KeyError:
        return None
    return account if account.pw_uid else None


def run_as(account: pwd.struct_passwd, kind: type[T], work: Callable[[], T]) -> T:
    """The child starts no program in its own place, so the user can neither trace it nor reach its descriptors.

    The bindings keep their sessions, which is why only such a child may use them.
    """
    reader, writer = os.pipe()
    sys.stdout.flush()
    if not (pid := os.fork()):
        status = 1
        try:
            with open(writer, "wb") as answer:
                try:
                    accounts.become(account)
                    quit_with_parent()
                    os.environ.update(USER=account.pw_name, LOGNAME=account.pw_name)
                    answer.write(codec.dumps(work()))
                    status = 0
                except Exception as error:
                    is_expected = isinstance(error, (Error, OSError, Refused))
                    answer.write(printable(str(error) if is_expected else repr(error), 1000).encode())
        finally:
            os._exit(status)
    os.close(writer)
    with open(reader, "rb") as source:
        said = source.read()
    if os.waitpid(pid, 0)[1]:
        raise Error(f"as {account.pw_name}: {said.decode(errors='replace')[:1000] or 'the process was killed'}")
    return codec.loads(kind, said)


def do_as(account: pwd.struct_passwd, work: Callable[[], None]) -> None:
    def done() -> bool:
        work()
        return True

    run_as(account, bool, done)
