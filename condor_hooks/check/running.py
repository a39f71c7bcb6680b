"""Repeats what the running daemon and its nodes have found, of what only a node can try."""

from __future__ import annotations

from collections.abc import Iterator

from condor_hooks.check import DOUBTFUL, FAILED, GOOD, Finding, sentences
from condor_hooks.config.settings import Site, site_prefix
from condor_hooks.status.diagnosis import confinement_advice, order_advice
from condor_hooks.status.records import SiteStatus
from condor_hooks.status.statistics import OPENING


def services(site: Site, status: SiteStatus) -> Iterator[Finding]:
    seen = status.statistics.services
    if not (seen and seen.nodes):
        yield Finding(DOUBTFUL, "services", f"no node has tried them yet: `condor-hooks check --node {site.id}` does")
        return
    for name, service in seen.services.items():
        text = f"{name} works on {service.nodes_up} of {seen.nodes} nodes"
        yield Finding(DOUBTFUL if service.problem else GOOD, "services", f"{text}: {service.problem}".rstrip(": "))
    for name, tunnel in seen.tunnels.items():
        text = f"the {name} reaches {tunnel.nodes_up} of {seen.nodes} nodes"
        if tunnel.nodes_up:
            yield Finding(GOOD if tunnel.nodes_up == seen.nodes else DOUBTFUL, "tunnels", text)
        elif tunnel.problem == OPENING:
            yield Finding(DOUBTFUL, "tunnels", f"the {name} is still being opened: check again in a minute")
        elif not status.daemon_runs:
            yield Finding(DOUBTFUL, "tunnels", f"the {name} was down when the daemon last ran")
        else:
            advice = f"Correct {site_prefix(site.id)}TUNNEL_VIA or TUNNEL_SSH_OPTIONS"
            yield Finding(FAILED, "tunnels", sentences(text, tunnel.problem, advice))


def confinement(site: Site, status: SiteStatus) -> Iterator[Finding]:
    """By the newest node of each type."""
    for name, found in status.statistics.confinement.items():
        if name in site.types and not found.problem:
            yield Finding(GOOD, "confinement", f"nodes of the type {name} confine jobs by {found.mechanism}")
        elif name in site.types:
            owners, knob = site.types[name].unconfined_owners, site.knob_name(site.types[name], "CONTAINER_RUNTIME")
            advice = f"Ask the centre for user namespaces, or set {knob} to a set-uid Apptainer"
            text = sentences(confinement_advice(name, found._replace(unconfined_owners=[*owners])), advice)
            yield Finding(DOUBTFUL if owners else FAILED, "confinement", text)


def self_tests(status: SiteStatus) -> Iterator[Finding]:
    """These are warnings, since the knobs on disk may have put it right."""
    for name, failure in status.statistics.self_tests.items():
        yield Finding(DOUBTFUL, "self-test", f"with the running knobs of the type {name}, {failure}")


def daemon(status: SiteStatus) -> Finding:
    if not status.daemon_runs:
        text = "it does not serve this site yet: run condor_reconfig, or else read CondorHooksBridgeLog"
        return Finding(DOUBTFUL, "daemon", text)
    problem = status.statistics.store_problem or status.problem
    if status.order != "running":
        problem = problem or order_advice(status)
    return Finding(DOUBTFUL if problem else GOOD, "daemon", problem or "the site is running")
