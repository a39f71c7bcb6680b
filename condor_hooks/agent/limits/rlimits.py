"""The resource limits that HTCondor's starter gives a job. The allocation's own often are those of a login shell."""

import contextlib
import resource
from typing import Iterator, Optional

_LIFTED = (resource.RLIMIT_CPU, resource.RLIMIT_FSIZE, resource.RLIMIT_DATA)
_LEAST_STACK = 1 << 20  # The programs that start a job have its limits too.


@contextlib.contextmanager
def of_job(core_size: Optional[int], stack_size: Optional[int]) -> Iterator[None]:
    """A process that is started meanwhile inherits them. None stands for as much as the node allows."""
    stack = resource.getrlimit(resource.RLIMIT_STACK)
    for kind in _LIFTED:
        _set(kind, None)
    core = _set(resource.RLIMIT_CORE, core_size)
    resource.setrlimit(resource.RLIMIT_CORE, (core, core))
    _set(resource.RLIMIT_STACK, stack_size and max(stack_size, _LEAST_STACK))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_STACK, stack)


def _set(kind: int, wanted: Optional[int]) -> int:
    _, ceiling = resource.getrlimit(kind)
    limit = ceiling if wanted is None or 0 <= ceiling < wanted else wanted
    resource.setrlimit(kind, (limit, ceiling))
    return limit
