"""What the reports of a check's nodes mean, and what it means that there are none. It does no I/O."""

from __future__ import annotations

import re
from collections.abc import Iterator

from condor_hooks.backends import NO_LOG, NodeGroup
from condor_hooks.check import DOUBTFUL, FAILED, GOOD, Finding, sentences, sizes
from condor_hooks.check.node_exchange import PLAIN, STEPS, NodeExchange, TriedNode
from condor_hooks.config.settings import Site, site_prefix
from condor_hooks.protocol import gpu_ads
from condor_hooks.protocol.messages import LANDLOCK, UNCONFINED
from condor_hooks.provision.settings import NodeType

_SUBJECTS = dict(zip(STEPS, ("prologue", "image", "starter", "self-test", "images")))
_ARCHITECTURES = {"x86_64": "X86_64", "aarch64": "aarch64", "ppc64le": "ppc64le"}
# What a log may say when no agent has reported, the subject of that, and what to correct. The first match counts.
_CAUSES = (
    (r"SETUP has failed|login profile has ended", "setup", "SETUP", ""),
    (r"SCRATCH|scratch folder", "scratch", "SCRATCH", ""),
    (r"condor_startd is not|the startd|python3 is not on", "startd", "CONDOR_DIR", ", STARTD_IMAGE or STARTD_CONFIG"),
    (r"the PROLOGUE", "prologue", "PROLOGUE", " or STARTD_IMAGE"),
    (
        r"(?i)python|SyntaxError|ImportError|ModuleNotFound",
        "python",
        "PYTHON",
        ", or load Python 3.6 or newer in SETUP",
    ),
    (r"", "agent", "LAUNCHER", ", SETUP or PYTHON"),
)
_UNSEEN = re.compile(r"\.sh: No such file|open \S+\.sh|Read-only file system|cannot report")


def of_nodes(site: Site, node_type: NodeType, exchange: NodeExchange, threads: int) -> Iterator[Finding]:
    """All of the first node. Of the others, only what is wrong there alone."""
    seen: set[Finding] = set()
    for number, (host, node) in enumerate(sorted(exchange.nodes.items())):
        for finding in _NodeFindings(site, node_type, node, exchange.steps).all(threads):
            if not number or (finding.verdict != GOOD and finding not in seen):
                yield finding._replace(text=f"{host}: {finding.text}")
            seen.add(finding)


def of_silence(site: Site, node_type: NodeType, problem: str, log: str | None) -> Finding:
    """`log` is a sentence on the allocation's log, or None if the allocation has never started."""
    if log is None:
        return Finding(FAILED, "allocation", f"no node was tried, as {problem}")
    text = f"a node has not reported, and {problem}"
    if site.has_pods:
        advice = f"Correct {site.knob_name(node_type, 'POD_IMAGE')}, which needs HTCondor and python3, or PROLOGUE"
        return Finding(FAILED, "pod", sentences(text, log, advice))
    if log == NO_LOG or _UNSEEN.search(log):
        cause = f"So the nodes cannot see {site.directory}, or cannot write there"
        advice = f"Set {site_prefix(site.id)}DIRECTORY to a folder that they share with the login host"
        return Finding(FAILED, "directory", sentences(text, log, cause, advice))
    _, subject, knob, more = next(cause for cause in _CAUSES if re.search(cause[0], log))
    return Finding(FAILED, subject, sentences(text, log, f"Correct {site.knob_name(node_type, knob)}{more}"))


class _NodeFindings:
    def __init__(self, site: Site, node_type: NodeType, node: TriedNode, steps: list[str]) -> None:
        self._site, self._type, self._node, self._steps = site, node_type, node, steps
        self._description = node.report.description

    def all(self, threads: int) -> Iterator[Finding]:
        yield from self._system()
        yield from self._sizes(threads)
        yield from self._gpus()
        yield from self._places()
        yield self._confinement()
        yield from self._split_steps() if self._type.workload.slots_on_bridge else self._connected_steps()
        for name, problem in self._node.services.items():
            is_unmade = "first copy" in problem or "no replica is whole" in problem
            text = f"{name} was not tried, as the daemon has yet to copy it" if is_unmade else f"{name}: {problem}"
            verdict = DOUBTFUL if is_unmade else FAILED
            yield Finding(verdict, "services", text) if problem else Finding(GOOD, "services", f"{name} works")
        if self._node.report.leaving and not self._node.is_done:
            yield Finding(FAILED, "agent", f"it has left early: {self._node.report.problem}")

    def _system(self) -> Iterator[Finding]:
        found, agent, knob = self._description, self._node.report.agent, self._site.own_knob(self._type, "NODE_ARCH")
        text = f"{found.os_name}, Linux {found.kernel} on {found.arch}"
        if (real := _ARCHITECTURES.get(found.arch, self._type.node_arch)) != self._type.node_arch:
            yield Finding(FAILED, "system", f"{text}, but {knob} is {self._type.node_arch}", f"{knob} = {real}")
        else:
            yield Finding(GOOD, "system", text)
        yield Finding(GOOD, "python", f"Python {agent.python if agent else 'of an unknown version'}")

    def _sizes(self, threads: int) -> Iterator[Finding]:
        site, kind, found = self._site, self._type, self._description
        groups, source = [NodeGroup(1, found.cpus, found.memory_mb, 0, threads)], "the node has"
        yield from [*sizes.cores(site, kind, groups, source)] or [Finding(GOOD, "cores", f"{found.cpus} cores")]
        yield from [*sizes.memory(site, kind, groups, source)] or [Finding(GOOD, "memory", f"{found.memory_mb} MB")]

    def _gpus(self) -> Iterator[Finding]:
        survey, kind = self._node.report.gpus, self._type
        devices = [*gpu_ads.devices(survey).values()] if survey else []
        for device in devices:
            if problem := device.problem or (device.findings.problem if device.findings else ""):
                yield Finding(FAILED if kind.node_gpus else DOUBTFUL, "GPUs", f"{device.name or device.id}: {problem}")
        groups = [NodeGroup(1, 0, 0, len(devices))]
        # A connected node's STARTD_CONFIG may declare other devices.
        for wrong in sizes.gpus(
            self._site, kind, groups, "the node shows", sure=kind.workload.slots_on_bridge or not kind.startd_config
        ):
            yield wrong._replace(text=sentences(wrong.text, survey.problem if survey else ""))
            return
        names = ", ".join(dict.fromkeys(device.name for device in devices))
        driver = f", with the driver {survey.driver_version}" if survey and survey.driver_version else ""
        yield Finding(GOOD, "GPUs", f"{len(devices)} of the model {names}{driver}" if devices else "none")

    def _places(self) -> Iterator[Finding]:
        report, result = self._node.report, self._node.results.get(PLAIN)
        problem = result.problem if result and self._type.workload.slots_on_bridge else ""
        if "shared filesystem" in problem:
            yield Finding(FAILED, "directory", sentences(problem, f"Correct {site_prefix(self._site.id)}DIRECTORY"))
            problem = ""
        elif not self._site.has_pods:
            yield Finding(GOOD, "directory", f"it reads and writes {self._site.directory}")
        text = f"{report.agent.scratch if report.agent else 'it'} has {self._description.disk_kb / 2**20:.1f} GB free"
        if "scratch space" in report.problem:
            yield Finding(FAILED, "scratch", sentences(text, report.problem, self._correct("SCRATCH")))
            return
        yield Finding(GOOD, "scratch", text)
        if problem:
            yield Finding(
                FAILED, "job", sentences(f"a plain job fails: {problem}", self._correct("SCRATCH") + " or BINDS")
            )

    def _confinement(self) -> Finding:
        found, owners = self._description, self._type.unconfined_owners
        if found.confinement == LANDLOCK:
            return Finding(GOOD, "confinement", "it has no user namespaces, so it serves one user, under Landlock")
        if found.confinement != UNCONFINED:
            return Finding(GOOD, "confinement", f"it confines jobs by {found.confinement}")
        takes = f"takes only those of {', '.join(owners)}" if owners else "takes none"
        advice = (
            f"Ask the centre for user namespaces, set {self._site.knob_name(self._type, 'CONTAINER_RUNTIME')} to a "
        )
        advice += "set-uid Apptainer, or name in UNCONFINED_OWNERS who may share the account"
        text = f"it cannot confine jobs, and {takes}: {found.confinement_problem}"
        return Finding(DOUBTFUL if owners else FAILED, "confinement", sentences(text, advice))

    def _split_steps(self) -> Iterator[Finding]:
        failed: list[str] = []
        for step, subject in _SUBJECTS.items():
            result, knob = self._node.results.get(step), step.upper()
            if step not in self._steps:
                if step in ("prologue", "default_image"):
                    yield Finding(GOOD, subject, f"no {knob} is set{self._runtime() if subject == 'image' else ''}")
            elif result is None:
                yield Finding(DOUBTFUL, subject, f"the {knob} was not tried")
            elif result.problem:
                without = f"It was tried without the {' and the '.join(failed)}" if failed else ""
                unsure = "" if result.conclusive else "A service that does not work may be the cause"
                verdict = FAILED if result.conclusive else DOUBTFUL
                yield Finding(verdict, subject, sentences(result.problem, without, unsure, self._correct(knob)))
                failed.append(knob)
            elif step == "images":
                yield self._images()
            else:
                text = f"a job runs in {self._type.default_image}" if subject == "image" else f"the {knob} works"
                yield Finding(GOOD, subject, text)

    def _images(self) -> Finding:
        if self._type.image_paths and not self._description.containers:
            advice = f"Load one in SETUP, or set {self._site.knob_name(self._type, 'CONTAINER_RUNTIME')}"
            return Finding(DOUBTFUL, "images", f"it has no Apptainer, so no job matches that needs IMAGES. {advice}")
        return Finding(GOOD, "images", "a job runs in each of the IMAGES")

    def _connected_steps(self) -> Iterator[Finding]:
        """A connected node reports only once its startd is up, which comes after these."""
        kind, result = self._type, self._node.results.get(PLAIN)
        yield Finding(GOOD, "prologue", "the PROLOGUE works" if kind.prologue else "no PROLOGUE is set")
        image = kind.pod_image or kind.startd_image
        yield Finding(GOOD, "image", f"the startd runs in {image}" if image else "no STARTD_IMAGE is set")
        if result is not None and result.problem:
            yield Finding(FAILED, "self-test", sentences(result.problem, self._correct("SELF_TEST")))
        elif result is not None:
            yield Finding(GOOD, "self-test", "the SELF_TEST works" if kind.self_test else "a confined job runs")
        if self._node.in_pool:
            yield Finding(GOOD, "pool", "its startd has joined the pool, closed to jobs")
        else:
            advice = (
                f"Open the way to the collector, or correct {site_prefix(self._site.id)}SIGNING_KEY or TRUST_DOMAIN"
            )
            yield Finding(FAILED, "pool", f"its startd runs, but the pool does not list it. {advice}")

    def _runtime(self) -> str:
        return f", and it has {'an' if self._description.containers else 'no'} Apptainer for jobs that bring an image"

    def _correct(self, name: str) -> str:
        return f"Correct {self._site.knob_name(self._type, name)}"
