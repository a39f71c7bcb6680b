"""Commands for the host of a job router."""

from __future__ import annotations

import argparse
import os
import sys
import time

from condor_hooks.common.errors import Error
from condor_hooks.condor import config
from condor_hooks.install.places import CE_CONFIG
from condor_hooks.routing import dropins, jobs
from condor_hooks.routing.checks import file_problems, statement_problems
from condor_hooks.routing.explanation import explain
from condor_hooks.routing.router import Router
from condor_hooks.routing.settings import PREFIX, Settings, load
from condor_hooks.routing.tokens import Token, protect


def register(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    routes = commands.add_parser(
        "routes",
        help="steer jobs with the JobRouter",
        epilog="On an HTCondor-CE, these read its configuration, unless CONDOR_CONFIG names another.",
    )
    actions = routes.add_subparsers(required=True, metavar="ACTION")
    render = actions.add_parser("render", help="write the drop-ins that the knobs describe")
    render.add_argument("--dry-run", action="store_true", help="print them instead")
    render.set_defaults(run=_render)
    actions.add_parser("check", help="find what the router would pass over in silence").set_defaults(run=_check)
    explain = actions.add_parser("explain", help="say which route takes a job, and what it changes")
    explain.add_argument("job", metavar="JOB", help="a job id, a file with a job ad, or a submit file")
    explain.add_argument("--token", metavar="FILE", help="as if the job were submitted with this token")
    explain.set_defaults(run=_explain)


def _settings() -> Settings:
    if CE_CONFIG.exists():  # the CE is an HTCondor of its own, and every tool that is run must see it
        os.environ.setdefault("CONDOR_CONFIG", str(CE_CONFIG))
    values = config.read()
    for problem in filter(None, map(config.encoding_problem, config.sources())):
        raise Error(problem)
    return load(values)


def _render(arguments: argparse.Namespace) -> None:
    settings = _settings()
    files, warnings = dropins.draft(settings)
    if not arguments.dry_run:
        dropins.write(files)
        token_files = (route.token_file for route in settings.routes if route.token_file)
        for path in (path for path in token_files if protect(path, settings.condor_ids)):
            print(f"Closed {path} to the accounts that could read it. If it has been in use, replace the token.")
    for warning in (*warnings, *file_problems(settings, time.time())):
        print(f"condor-hooks: warning: {warning}", file=sys.stderr)
    if arguments.dry_run:
        print("\n".join(f"## {path}\n{text}" for path, text in files.items()), end="")
        return
    routers, *pools = files
    print(f"Wrote {routers}. Reconfigure the router and its schedd.")
    if any(route.token_file for route in settings.routes):
        print("If a TOKEN_FILE is new, restart that schedd, so that it reports on the token.")
    for path in pools:
        print(f"Wrote {path}. Copy it to every host of the batch pool, and reconfigure them.")


def _check(_arguments: argparse.Namespace) -> None:
    dropins.check(_settings())
    print("The routes are good. In order:", ", ".join(entry.name for entry in Router().table()) or "none")


def _explain(arguments: argparse.Namespace) -> None:
    settings, job = _settings(), jobs.find(arguments.job)
    token = Token.read(arguments.token) if arguments.token else None
    if token and token.expiry <= time.time():
        print("The token has expired, so the schedd would refuse it.")
    if token and settings.token_users and not token.account(settings.token_users):
        print(
            f"No line of {PREFIX}TOKEN_USERS fits the token. Unless the map file maps it, the schedd would refuse it."
        )
    if "RoutedToJobId" in job:
        print(f"The job has been routed to {job['RoutedToJobId']}. This is for the job as it arrived.")
    with Router().with_file(settings.drop_in, "") as without:
        for warning in statement_problems(without):
            print(f"condor-hooks: warning: {warning}", file=sys.stderr)
    found = explain(jobs.on_arrival(job, token, settings.token_users), settings, Router())
    for name, reason in found.declined.items():
        print(f"Not {name}: {reason}")
    print(f"The route {found.route} takes the job, if it has room." if found.route else "No route takes the job.")
    for name, (old, new) in found.changes.items():
        print("\n".join(f"  {sign} {name} = {text}" for sign, text in (("-", old), ("+", new)) if text is not None))
    for note in found.notes:
        print(note)
    for failure in found.failures:
        print(f"A step fails: {failure}")
    if found.hold_reason:
        print(f"The schedd holds it: {found.hold_reason}")
