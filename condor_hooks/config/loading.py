"""Turns a host's configuration into settings, or into one line for each knob that is wrong."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from condor_hooks.common.errors import Error
from condor_hooks.common.text import quoted
from condor_hooks.condor import identity, knobs
from condor_hooks.config import pods
from condor_hooks.config.settings import NO_HOST, PREFIX, Bridge, Site, site_prefix, type_prefix
from condor_hooks.data.settings import TransferSettings
from condor_hooks.protocol.messages import usable
from condor_hooks.provision.settings import DEMAND, REQUEST, Limits, NodeType
from condor_hooks.services.settings import ServiceSettings
from condor_hooks.transfer import settings as transfer

_MAX_STARTER_UPDATES = 15000  # Their descriptors fit under the 32,768 of HTCondor's systemd unit.
# condor_master's own knobs for the daemons, and the collector's, whose host this may be too.
_OTHER_KNOBS = [
    *(
        PREFIX + daemon + ending
        for daemon in ("BRIDGE", "SLOTS", "MONITOR")
        for ending in ("", "_ARGS", "_ENVIRONMENT", "_LOG")
    ),
    PREFIX + "REVOKED",
    PREFIX + "ROUTES",
]
# Parts that stand alone and check their own knobs.
_OTHER_ROLES = (
    transfer.PREFIX,
    *(f"{PREFIX}{part}_" for part in ("ACCOUNTING", "GPU", "REPORT", "ROUTE", "ROUTES", "XROOTD")),
)
_SITE_KNOBS = (Site, Limits, NodeType, TransferSettings, ServiceSettings)


def load(config: Mapping[str, str]) -> Bridge:
    problems: list[str] = []
    known = [*_OTHER_KNOBS, *knobs.names(Bridge, PREFIX)]
    values = knobs.load(Bridge, PREFIX, config, problems)
    if "sites" not in values:  # every site's knobs would seem wrong too
        raise Error("\n".join(problems))
    ids = values["sites"] = _unique(values["sites"])
    sites = {name: _site(name, config, known, problems) for name in ids}
    unlisted = dict(_unlisted(config, known, ids))
    problems += [f"{name} = {config[name]!r}: expected {expected}" for name, expected in unlisted.items()]
    ours = [name for name in config if name not in unlisted and not name.startswith(_OTHER_ROLES)]
    problems += knobs.unknown({name: config[name] for name in ours}, PREFIX, known)
    good = {name: site for name, site in sites.items() if site is not None}
    problems = problems or [problem for site in good.values() for problem in _contradictions(site, config)]
    if problems:
        raise Error("\n".join(dict.fromkeys(problems)))
    values["bridge_name"] = values["bridge_name"] or config.get("FULL_HOSTNAME", "bridge")
    return Bridge(
        hpc_sites=good,
        thread_variables=tuple(re.findall(r"\w+", config.get("STARTER_NUM_THREADS_ENV_VARS", ""))),
        condor_ids=identity.condor_ids(config),
        own_collector=config.get("COLLECTOR_HOST", ""),
        own_token_directory=config.get("SEC_TOKEN_SYSTEM_DIRECTORY", ""),
        log_directory=config.get("LOG", ""),
        **values,
    )


def _site(name: str, config: Mapping[str, str], known: list[str], problems: list[str]) -> Site | None:
    prefix, before = site_prefix(name), len(problems)
    config = pods.completed(prefix, config, problems)
    values, limits, staging, services = (
        knobs.load(declared, prefix, config, problems) for declared in (Site, Limits, TransferSettings, ServiceSettings)
    )
    known += [knob for declared in _SITE_KNOBS for knob in knobs.names(declared, prefix)]
    types: dict[str, dict[str, Any]] = {}
    values["node_types"] = _unique(values.get("node_types", ()))
    for type_id in values["node_types"]:
        own = type_prefix(name, type_id) if config.get(prefix + "NODE_TYPES") else prefix
        types[type_id] = knobs.load(NodeType, own, config, problems, parent=prefix)
        types[type_id]["site_name"] = types[type_id].get("site_name") or name
        known += knobs.names(NodeType, own)
    # The site's own values need not be complete, but those that it gives must be right.
    site_problems: list[str] = []
    shared = knobs.load(NodeType, prefix, config, site_problems)
    problems += [problem for problem in site_problems if " is not set: " not in problem]
    if not types:
        problems.append(f"{prefix}NODE_TYPES = {config.get(prefix + 'NODE_TYPES')!r}: expected at least one name")
    if len(problems) > before:
        return None
    values["login_hosts"] = tuple(NO_HOST if host.lower() == NO_HOST else host for host in values["login_hosts"])
    for fields in (fields for fields in types.values() if fields["policy"] == REQUEST):
        fields["slot_attrs"] = _with_factory(fields["slot_attrs"], config.get("COLLECTOR_HOST") or values["collector"])
    values["trust_domain"] = values["trust_domain"] or config.get("TRUST_DOMAIN", "")
    offers_login_host = values["batch_system"] == "local" and not all(fields["cpus"] for fields in types.values())
    if offers_login_host and not config.get(prefix + "MAX_ALLOCATIONS"):  # Each allocation would offer all of it.
        uncapped = [types[kind] for kind in types if not config.get(type_prefix(name, kind) + "MAX_ALLOCATIONS")]
        if len(uncapped) == len(types):
            shared["max_allocations"] = max(1, sum(fields["allocations"] for fields in uncapped))
        else:  # A cap on the site would override a type's own.
            for fields in (fields for fields in uncapped if not fields["cpus"]):
                fields["max_allocations"] = max(1, fields["allocations"])
    return Site(
        id=name,
        types={type_id: NodeType(id=type_id, **types[type_id]) for type_id in types},
        limits=Limits(shared["max_allocations"], shared["max_cores"], **limits),
        staging=TransferSettings(**staging),
        services=ServiceSettings(**services),
        setup=shared["setup"],
        type_knobs=tuple(sorted(knob for knob in config if knob.startswith(prefix + "TYPE_"))),
        **values,
    )


def _with_factory(attributes: tuple[tuple[str, str], ...], collectors: str) -> tuple[tuple[str, str], ...]:
    """A frontend takes the host of a slot's GLIDEIN_Schedd for the factory's collector, and fails without one."""
    if any(name.lower() == "glidein_schedd" for name, _ in attributes):
        return attributes
    return ("GLIDEIN_Schedd", quoted("bridge@" + re.split(r"[\s,:?]", collectors)[0])), *attributes


def _unique(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name.upper() for name in names))


def _unlisted(config: Mapping[str, str], known: list[str], sites: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    """Well-spelt knobs of a site or a node type that no list names."""
    endings = "|".join(name for declared in _SITE_KNOBS for name in knobs.names(declared, ""))
    pattern = re.compile(site_prefix(r"(\w+?)") + rf"(?:TYPE_(\w+?)_)?(?:{endings})")
    for name in config:
        if name not in known and (found := pattern.fullmatch(name)):
            site, node_type = found.groups()
            if site in sites and node_type and type_prefix(site, node_type) + "NODES" not in known:
                yield name, f"the node type {node_type} in {site_prefix(site)}NODE_TYPES"
            elif not any(f"{site}_".startswith(f"{listed}_") for listed in sites):  # else it is misspelt
                yield name, f"the site {site} in {PREFIX}SITES"


def _contradictions(site: Site, config: Mapping[str, str]) -> Iterator[str]:
    def wrong(knob: str, expected: str, node_type: NodeType | None = None) -> str:
        name = site_prefix(site.id) + knob
        if node_type is not None and type_prefix(site.id, node_type.id) + knob in config:
            name = type_prefix(site.id, node_type.id) + knob
        return f"{name} {f'= {config[name]!r}' if config.get(name) else 'is not set'}: expected {expected}"

    for name, seconds in (("HEARTBEAT_TIMEOUT", site.heartbeat_timeout), ("LEASE", site.lease)):
        if seconds < 3 * site.heartbeat_interval:
            yield wrong(name, f"at least three heartbeat intervals, {3 * site.heartbeat_interval:g} s")
    if site.token_directory and not site.collector:
        yield wrong("TOKEN_DIRECTORY", "COLLECTOR with it")
    if site.has_link and NO_HOST in site.login_hosts:
        yield wrong("LOGIN_HOSTS", f"either hosts or {NO_HOST}")
    if site.staging.storage and not (site.has_link or site.staging.transfer_hosts):
        yield wrong("TRANSFER_HOSTS", "a host for STORAGE, such as USER@localhost, since the queue always uses SSH")
    yield from (wrong(name, expected) for name, expected in site.services.contradictions(site.has_link))
    has_period = bool(config.get(site_prefix(site.id) + "BUDGET_PERIOD"))
    yield from (wrong(*problem) for problem in site.limits.contradictions(site.types.values(), has_period))
    if sum(map(bool, (site.totp_secret, site.login_command, site.attended_login))) > 1:
        name = "TOTP_SECRET" if site.totp_secret else "LOGIN_COMMAND"
        yield wrong(name, "only one of TOTP_SECRET, LOGIN_COMMAND and ATTENDED_LOGIN")
    if site.batch_system == "local" and (len(site.login_hosts) > 1 or not site.has_link):
        yield wrong("LOGIN_HOSTS", "one host for the batch system local, such as USER@localhost, since jobs run there")
    if any(kind.workload.has_token for kind in site.types.values()):
        if os.path.basename(site.signing_key) in ("", "POOL"):
            yield wrong("SIGNING_KEY", "a key that is kept for connected allocations alone")
        if site.collector and not config.get(site_prefix(site.id) + "TRUST_DOMAIN"):
            yield wrong("TRUST_DOMAIN", "that of the pool which COLLECTOR names")
    if sum(kind.allocations for kind in site.types.values()) > site.limits.max_allocations:
        yield wrong("MAX_ALLOCATIONS", "at least the ALLOCATIONS of all node types together")

    for kind in site.types.values():
        if kind.drain_period >= usable(kind.lifetime):
            yield wrong("DRAIN_PERIOD", f"less than {usable(kind.lifetime):g} s for this LIFETIME", kind)
        if kind.backfill_lifetime and site.batch_system != "slurm":
            yield wrong("BACKFILL_LIFETIME", "0, since only Slurm takes a range of time limits", kind)
        elif 0 < kind.backfill_lifetime < max(2 * kind.drain_period, 60):
            least = math.ceil(max(2 * kind.drain_period, 60))
            yield wrong("BACKFILL_LIFETIME", f"at least {least} s, to take jobs for as long as it drains", kind)
        if kind.shrink and site.batch_system != "slurm":
            yield wrong("SHRINK", "false, since only Slurm takes some of a job's nodes back", kind)
        elif kind.shrink and kind.launcher:
            yield wrong("SHRINK", "false with a LAUNCHER, which may end on all nodes when it loses one", kind)
        if kind.workload.slots_on_bridge and site.starter_updates(kind) > _MAX_STARTER_UPDATES:
            least = math.ceil(kind.lifetime / _MAX_STARTER_UPDATES)
            yield wrong("USAGE_INTERVAL", f"at least {least} s for this LIFETIME")
        if kind.allocations > kind.max_allocations:
            yield wrong("MAX_ALLOCATIONS", f"at least ALLOCATIONS, {kind.allocations}", kind)
        if any(0 < cap < kind.cores for cap in (kind.max_cores, site.limits.max_cores)):
            yield wrong("MAX_CORES", f"room for one allocation of {kind.id}, {kind.cores} cores", kind)
        if kind.policy == REQUEST and not site.requesters:
            yield wrong("REQUESTERS", "the identities whose requests the POLICY request follows")
        if kind.lumberjack:
            if kind.connected:
                yield wrong("CONNECTED", "false with LUMBERJACK, whose nodes join a pool of their own", kind)
            if kind.policy != DEMAND or kind.allocations:
                name = "ALLOCATIONS" if kind.allocations else "POLICY"
                yield wrong(
                    name, "the POLICY demand and no ALLOCATIONS with LUMBERJACK, since each needs a batch", kind
                )
            if site.export_schedd not in (site.schedds or [site.export_schedd or None]):
                yield wrong("EXPORT_SCHEDD", "the schedd whose jobs LUMBERJACK exports, and one of any SCHEDDS")
        yield from (wrong(*problem, kind) for problem in pods.contradictions(site, kind))
        if kind.clusters and site.batch_system != "slurm":
            yield wrong("CLUSTERS", "Slurm as the BATCH_SYSTEM", kind)
        if kind.nodes > 1 and site.batch_system == "local":
            yield wrong("NODES", "1 for the batch system local", kind)
