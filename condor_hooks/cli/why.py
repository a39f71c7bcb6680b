"""The command that says why a job is not running."""

from __future__ import annotations

import argparse
import json
from typing import TYPE_CHECKING

from condor_hooks.cli.options import add_command
from condor_hooks.common.errors import Error
from condor_hooks.common.tables import visible
from condor_hooks.condor.job_id import FORMS, JobId

if TYPE_CHECKING:
    from condor_hooks.cli.options import Commands


def register(commands: Commands) -> None:
    why = add_command(commands, "why", _why, "say why a job is not running at this bridge's sites")
    why.add_argument("job", metavar="JOB", help=FORMS)
    why.add_argument("site", metavar="SITE", nargs="?", help="answer for this site alone")
    why.add_argument("--schedd", metavar="NAME", help="the schedd that has the job (default: ask all of the pool)")
    why.add_argument("--json", action="store_true", help="print JSON")


def _why(arguments: argparse.Namespace) -> None:
    from condor_hooks.admin import served_sites
    from condor_hooks.admin.why import why

    job = JobId.parse(arguments.job)
    bridge, sites = served_sites(arguments.site)
    if not sites:
        raise Error("this host serves no site: run this on the bridge")
    answers = why(bridge, sites, job._replace(schedd=arguments.schedd or job.schedd))
    if arguments.json:
        print(json.dumps([answer._asdict() for answer in answers], indent=2))
        return
    for answer in answers:
        print(visible(answer.sentence(with_schedd=len({other.schedd for other in answers}) > 1)))
