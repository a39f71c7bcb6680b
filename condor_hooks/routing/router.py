"""What HTCondor's own condor_job_router_info makes of a configuration."""

from __future__ import annotations

import contextlib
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

_ROUTE = re.compile(
    r'^Route \d+\nName +: "(.*)"\n(?:.*\n)*?MaxJobs +: (-?\d+)\nMaxIdleJobs +: (-?\d+)\n'
    r"(?:.*\n)*?Requirements +: ?(.*)",
    re.MULTILINE,
)
_PROBLEM = re.compile(r"^.*(?:ERROR|failure|load error|is not valid).*", re.MULTILINE)


class LoadedRoute(NamedTuple):
    """A route that the router has accepted."""

    name: str
    has_quota: bool  # whether its limits let it take any job
    requirements: str


@dataclass(frozen=True)
class Router:
    """The router of this host's configuration, unless the environment names another."""

    environment: Mapping[str, str] = field(default_factory=dict)

    def knobs(self) -> dict[str, str]:
        return config.parse(self._run("condor_config_val", "-dump", "-expand"))

    def sources(self) -> list[str]:
        """The files and commands of the configuration, in the order in which HTCondor reads them."""
        return re.findall(r"^\t(.+)", self._run("condor_config_val", "-config"), re.MULTILINE)

    def table(self) -> list[LoadedRoute]:
        """The routes in the order in which they are tried."""
        found = _ROUTE.findall(self._run("condor_job_router_info", "-config"))
        return [
            LoadedRoute(name, int(most) > 0 and int(idle) != 0, "" if test == "(null)" else test.strip())
            for name, most, idle, test in found
        ]

    def problems(self) -> list[str]:
        """What the router logs about routes and transforms that it cannot read."""
        return _problems(self._run("condor_job_router_info", "-diagnostic"))

    def route(self, job: classad2.ClassAd) -> tuple[classad2.ClassAd | None, list[str]]:
        """The job as the router would submit it, if it would, and the steps that failed."""
        # stdin is used because the tool gives up root before it opens a file, and exits with 0 if it cannot.
        log = self._run(
            "condor_job_router_info", "-log-steps", "-route-jobs", "-", "-jobads", "-", stdin=job.printOld()
        )
        submitted = re.search(r"^submit_job as .*\n((?:.+\n)+)", log, re.MULTILINE)
        if submitted is None:
            return None, _problems(log)
        return parse_ad(submitted[1]), _problems(log.replace(submitted[0], ""))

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

    def _run(self, *argv: str, stdin: str = "") -> str:
        done = tools.run(argv, self.environment, stdin)
        output = (done.stdout + done.stderr).decode("utf-8", "replace")
        if done.returncode:
            raise Error(f"{argv[0]} failed: {' '.join(output.split())[-300:]}")
        return output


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
