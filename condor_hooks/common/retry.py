"""Waiting out a shared filesystem that shows a file late or in part, or that is full for a while."""

import math
from time import monotonic
from typing import Callable, Tuple, Type, TypeVar

from condor_hooks.common.backoff import backoff

T = TypeVar("T")
Errors = Tuple[Type[Exception], ...]


def retry(
    action: Callable[[], T], errors: Errors, timeout: float, sleep: Callable[[float], object], longest: float = 0
) -> T:
    """Repeat the action while it raises one of the errors, and let the error through once the timeout has passed.

    The timeout counts from the first failure, because one try may itself take longer. A pause between two tries
    is at most `longest`, or else a third of the timeout.
    """
    deadline, failures = math.inf, 0
    while True:
        try:
            return action()
        except errors:
            deadline, failures = min(deadline, monotonic() + timeout), failures + 1
            if monotonic() > deadline:
                raise
        sleep(backoff(failures, 0.1, longest or timeout / 3))
