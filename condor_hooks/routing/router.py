"""What HTCondor's own condor_job_router_info makes of a configuration."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import classad2

from condor_hooks.common.errors import Error
from condor_hooks.condor import config, tools
from condor_hooks.condor.ads import parse_ad
from condor_hooks.condor.knobs import split_list

GRID = 9
_PROBLEM = re.compile(r"^.*(?:ERROR|failure|load error|is not valid).*", re.MULTILINE)
_SETS_GRID_RESOURCE = re.compile(
    r'(?im)^\s+(?:(?:EVAL)?SET|DEFAULT|(?:COPY|RENAME)\s+\S+)\s+GridResource\b[\s=]*(?:"(.*)"\s*$)?'
)
_SUBSYSTEM = "JOB_ROUTER."


class LoadedRoute(NamedTuple):
    """A route that the router has accepted."""

    name: str
    has_quota: bool  # whether its limits let it take any job
    requirements: str
    universe: int
    grid_resource: str  # unless it is an expression
    sets_grid_resource: bool
    edits_in_place: bool


class Trial(NamedTuple):
    """What the router does with one job."""

    route: str | None
    routed: classad2.ClassAd | None  # the copy that it submits
    failures: list[str]
    edited: bool


@dataclass(frozen=True)
class Router:
    """The router of this host's configuration, unless the environment names another."""

    environment: Mapping[str, str] = field(default_factory=dict)

    def knobs(self) -> dict[str, str]:
        """The values that the router's daemon has."""
        values = config.parse(self._run("condor_config_val", "-dump", "-expand"))
        return {**values, **_daemons_own(values)}

    def definitions(self) -> dict[str, str]:
        """The same, unexpanded, which is how the router reads its routes and transforms."""
        return {**self._unexpanded, **_daemons_own(self._unexpanded)}

    def sources(self) -> list[str]:
        """The files and commands of the configuration, in the order in which HTCondor reads them."""
        return re.findall(r"^\t(.+)", self._run("condor_config_val", "-config"), re.MULTILINE)

    def table(self) -> list[LoadedRoute]:
        """The routes in the order in which they are tried."""
        listing = self._run("condor_job_router_info", "-config").partition("\nDisabled routes:")[0]
        return [*map(_loaded, re.split(r"(?m)^Route \d+\n", listing)[1:])]

    def problems(self) -> list[str]:
        """What the router logs about routes and transforms that it cannot read."""
        return _problems(self._run("condor_job_router_info", "-diagnostic"))

    def trial(self, job: classad2.ClassAd) -> Trial:
        # stdin is used because the tool gives up root before it opens a file, and exits with 0 if it cannot.
        log = self._run(
            "condor_job_router_info", "-log-steps", "-route-jobs", "-", "-jobads", "-", stdin=job.printOld()
        )
        submitted = re.search(r"^submit_job as .*\n((?:.+\n)+)", log, re.MULTILINE)
        steps = log.replace(submitted[0], "") if submitted else log
        applied = re.search(r"^\tApplying route: (.*)", steps, re.MULTILINE)
        # Only the daemon makes the tokens that a route sends.
        made = split_list(self._unexpanded.get("JOB_ROUTER_CREATE_IDTOKEN_NAMES", "").lower())
        failures = [line for line in _problems(steps) if line.partition("unknown IDTOKEN ")[2].lower() not in made]
        routed = parse_ad(submitted[1]) if submitted else None
        return Trial(applied[1] if applied else None, routed, failures, "Done editing job" in steps)

    @contextlib.contextmanager
    def with_file(self, path: str, text: str) -> Iterator[Router]:
        """The router as it would be if the configuration file `path` had this text."""
        sources = self.sources()
        with tempfile.TemporaryDirectory() as folder:
            draft, root = Path(folder, os.path.basename(path)), Path(folder, "root")
            draft.write_text(text, encoding="utf-8")
            lines = [f"CONFIG_ROOT = {os.path.dirname(sources[0])}"]
            for source in _sources_with(path, sources):
                name = str(draft) if source == path else source.strip()
                lines.append(f"include command : {name[:-1]}" if name.endswith("|") else f"include ifexist : {name}")
            root.write_text("\n".join([*lines, "LOCAL_CONFIG_DIR =", "LOCAL_CONFIG_FILE =", ""]), encoding="utf-8")
            yield Router({"CONDOR_CONFIG": str(root)})

    @functools.cached_property
    def _unexpanded(self) -> dict[str, str]:
        return config.parse(self._run("condor_config_val", "-dump"))

    def _run(self, *argv: str, stdin: str = "") -> str:
        environment = dict(self.environment)
        if argv[0] == "condor_job_router_info":  # It calls itself TOOL, and so would miss what is set for the daemon.
            own = _daemons_own(self._unexpanded)
            own["TOOL_CLASSAD_USER_MAP_NAMES"] = "$(JOB_ROUTER_CLASSAD_USER_MAP_NAMES)"
            environment.update((f"_condor_{name}", text) for name, text in own.items())
        done = tools.run(argv, environment, stdin)
        output = (done.stdout + done.stderr).decode("utf-8", "replace")
        if done.returncode:
            raise Error(f"{argv[0]} failed: {' '.join(output.split())[-300:]}")
        return output


def _daemons_own(values: Mapping[str, str]) -> dict[str, str]:
    return {name.removeprefix(_SUBSYSTEM): text for name, text in values.items() if name.startswith(_SUBSYSTEM)}


def _loaded(listing: str) -> LoadedRoute:
    """The route's fields come first, and then its steps, which are indented."""
    fields = {name: value.strip() for name, value in re.findall(r"(?m)^(\w+) *:(.*)", listing)}
    step = _SETS_GRID_RESOURCE.search(listing)
    return LoadedRoute(
        name=fields["Name"].strip('"'),
        has_quota=int(fields["MaxJobs"]) > 0 and int(fields["MaxIdleJobs"]) != 0,
        requirements="" if fields["Requirements"] == "(null)" else fields["Requirements"],
        universe=int(fields.get("Universe", GRID)),
        grid_resource=(step and step[1]) or fields["GridResource"],
        sets_grid_resource=bool(step or fields["GridResource"]),
        edits_in_place=bool(re.search(r"(?im)^\s+EditJobInPlace\s*=(?!\s*false\s*$)", listing)),
    )


def _sources_with(path: str, sources: Sequence[str]) -> list[str]:
    """The configuration's sources with this file among them, in its folder's alphabetical order or else last."""
    others = [source for source in sources if os.path.normpath(source) != os.path.normpath(path)]
    folder, name = os.path.split(os.path.normpath(path))
    siblings = [
        index for index, source in enumerate(others) if index and os.path.dirname(os.path.normpath(source)) == folder
    ]
    later = [index for index in siblings if os.path.basename(others[index]) > name]
    place = later[0] if later else siblings[-1] + 1 if siblings else len(others)
    return [*others[:place], path, *others[place:]]


def _problems(log: str) -> list[str]:
    lines = (" ".join(line.split()) for line in _PROBLEM.findall(log))
    # The log also quotes the routes and the values that they set. On 25, every transform logs an empty error.
    wanted = re.compile(r"(?!ERROR in \S+ \S+ :$)((CONFIGURATION )?ERROR|failure|route |JOB_)")
    return list(dict.fromkeys(filter(wanted.match, lines)))
