"""The rendered drop-ins on this host: writing them, and checking them against the knobs."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Mapping
from pathlib import Path

from condor_hooks.common.errors import Error, os_errors_as
from condor_hooks.common.files import remove_tree
from condor_hooks.routing import batch, checks, templates
from condor_hooks.routing.conditions import quoted
from condor_hooks.routing.router import Router
from condor_hooks.routing.settings import LIST, PREFIX, Settings


def draft(settings: Settings) -> tuple[dict[str, str], list[str]]:
    """The text of each drop-in, which HTCondor's router has been shown to accept, and warnings about other routes."""
    with Router().with_file(settings.drop_in, "") as without:
        knobs = without.knobs()
        others = {entry.name: entry.requirements for entry in without.table()}
        warnings = [*checks.statement_problems(without)]
        try:
            warnings += [*checks.other_route_problems(without), *batch.stranding_problems(settings, without)]
        except Error as error:  # Where the router's tool exits, so would the router.
            raise Error("\n".join([*warnings, str(error)])) from None
        # While Slurm is down, routes that follow its nodes are not replaced by guesses.
        plan = batch.plan(settings, without, needs_slurm=templates.FROM_SLURM in (_read(settings.drop_in) or ""))
        warnings += plan.problems if plan else []
    for name in (route.name for route in settings.routes if knobs.get(f"JOB_ROUTER_ROUTE_{route.name.upper()}")):
        raise Error(f"{LIST} names {name}, but the site has its own JOB_ROUTER_ROUTE_{name}: rename one of them")
    files = {settings.drop_in: templates.router_drop_in(settings, others, plan)}
    with Router().with_file(settings.drop_in, files[settings.drop_in]) as router:
        problems = [*checks.own_route_problems(settings, router), *checks.gate_problems(settings, router.knobs())]
        problems += checks.batch_problems(settings, router.knobs()) if plan else []
        if problems := problems or [*checks.lost_route_problems(others, router)]:
            raise Error("\n".join(dict.fromkeys(problems)))
    if writes_pool_drop_in(settings):
        files[settings.pool_drop_in] = templates.pool_drop_in(settings)
        with Router().with_file(settings.pool_drop_in, files[settings.pool_drop_in]) as reader:
            reader.knobs()  # This raises an Error where condor_master would exit.
    return files, warnings


def writes_pool_drop_in(settings: Settings) -> bool:
    """Where no route needs the pool's drop-in, it is rewritten only to empty it. It may be another CE's."""
    if settings.has_batch_schedd and any(route.gated or route.token_file for route in settings.routes):
        return True
    old = _read(settings.pool_drop_in) or ""
    return any(quoted(host).lower() in old.lower() for host in settings.ce_hosts)


def write(files: Mapping[str, str]) -> None:
    """No file is replaced until all have been written."""
    # HTCondor reads every file of a config.d whose name does not start with a dot.
    partials = {path: Path(path).with_name(f".{os.path.basename(path)}.partial") for path in files}
    try:
        for path, text in files.items():
            if not (_read(path) or templates.SIGNATURE).startswith(templates.SIGNATURE):
                raise Error(f"{path} was not written by this command: move it, or name another with {PREFIX}DROP_IN")
            with partials[path].open("w", encoding="utf-8") as partial:
                partial.write(text)
                partial.flush()
                os.fchmod(partial.fileno(), 0o644)
                os.fsync(partial.fileno())
        for path in files:
            partials[path].rename(path)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None
    finally:
        for leftover in partials.values():
            remove_tree(str(leftover))


def check(settings: Settings) -> None:
    files, problems = draft(settings)
    problems += checks.file_problems(settings, time.time())
    if settings.routes or settings.token_users or os.path.exists(settings.drop_in):
        stale = [path for path, text in files.items() if _read(path) != text]
        problems += [f"{path} is missing or out of date: run `condor-hooks routes render`" for path in stale]
        if not stale and os.path.realpath(settings.drop_in) not in map(os.path.realpath, Router().sources()):
            problems.append(f"HTCondor does not read {settings.drop_in}: set {PREFIX}DROP_IN to a file in its config.d")
    if problems:
        raise Error("\n".join(dict.fromkeys(problems)))


def _read(path: str) -> str | None:
    with os_errors_as(f"cannot read {path}"), contextlib.suppress(FileNotFoundError):
        return Path(path).read_text("utf-8", "replace")
    return None
