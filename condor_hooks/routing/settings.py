"""The routes' knobs."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from condor_hooks.common.errors import Error
from condor_hooks.condor import identity, knobs
from condor_hooks.condor.ads import is_expression
from condor_hooks.condor.knobs import BOOLEAN, KnobType, count, duration, knob, list_of, matching, one_of, split_list
from condor_hooks.routing import blahp

LIST = "CONDOR_HOOKS_ROUTES"
PREFIX = "CONDOR_HOOKS_ROUTES_"
ROUTE_PREFIX = "CONDOR_HOOKS_ROUTE_"
KINDS = ("request", "claim", "site", "federation")  # in the order in which the router tries them
NO_GATE = "false, since a gate needs a schedd that only the router writes to, in JOB_ROUTER_SCHEDD2_NAME"
# The pool's and the pilot's drop-ins set these.
_OTHER_KNOBS = [PREFIX + name for name in ("GATE", "ON_CE", "IO_BOUND")]

# The router parses a route's requirements in two syntaxes, which disagree on the backslash, and
# nothing can keep the configuration from expanding a $ in them.
_CLAIM = r"[^\s\\$\x00-\x1f\x7f\udc80-\udcff]+"  # the last range is bytes that are not UTF-8
_CLAIMS = list_of(matching(_CLAIM, ""), "a list of values without \\ or $")
_HOST = r"[A-Za-z0-9][A-Za-z0-9_.@-]*"
_ACCOUNT = r"[A-Za-z0-9_][A-Za-z0-9_.@-]*"
_PATH = matching(r"(/[A-Za-z0-9_./@+-]+)?", "an absolute path of letters, digits and _ . @ + -")
_NAME = matching(r"[A-Za-z0-9_.-]*", "a name of letters, digits and _ . -")
_ARCH = one_of("X86_64", "aarch64", "ppc64le")
_ARCH_OR_NONE = KnobType(_ARCH.expected, lambda text: text and _ARCH.parse(text))
_SYSTEM = one_of(*blahp.SYSTEMS, "condor")
_FEATURE = r"[A-Za-z0-9_.:+-]+"


class TokenRule(NamedTuple):
    issuer: str
    group: str
    account: str


def _rules(text: str) -> tuple[TokenRule, ...]:
    lines = [line.split() for line in text.splitlines() if line.strip()]
    if not all(re.fullmatch(f"{_CLAIM} {_CLAIM} {_ACCOUNT}", " ".join(words)) for words in lines):
        raise ValueError(text)
    return tuple(TokenRule(*words) for words in lines)


def _constraint(text: str) -> str:
    joined = re.sub(r"\s*([&|,()])\s*", r"\1", text).replace(",", "&")
    shape = re.sub(_FEATURE, "0", joined)
    if text and not (re.fullmatch(r"[0&|()]+", shape) and not re.search("[&|]{2}", shape) and is_expression(shape)):
        raise ValueError(text)
    return joined


@dataclass(frozen=True)
class Route:
    name: str
    kind: str = knob(
        one_of(*KINDS),
        "request",
        "What selects a job: its WantRoute, its claims, its DESIRED_Sites, or its claims while a peer has room.",
    )
    max_jobs: int = knob(count(1, 10**6), "100", "The quota: at most this many jobs are on the route.")
    max_idle_jobs: int = knob(count(1, 10**6), "50", "The route takes no job while this many of its own are idle.")

    arch: str = knob(_ARCH_OR_NONE, "", "Destination: the machines' architecture.")
    gpu_model: str = knob(
        matching(r"[A-Za-z0-9_. -]*", "letters, digits, spaces and _ . -"),
        "",
        "Destination: whole words of the GPU's DeviceName, such as A100.",
    )
    mixed_gpus: bool = knob(
        BOOLEAN,
        "false",
        "Whether to pick that model among a machine's other GPUs. Then machines with only CUDADeviceName do not match.",
    )
    partition: tuple[str, ...] = knob(
        list_of(matching(r"[A-Za-z0-9_.+-]+", ""), "a list of names of letters, digits and _ . + -"),
        "",
        "Destination: the batch system's partition or queue. Slurm's is found from the other destinations.",
    )
    constraint: str = knob(
        KnobType("features joined by &, | and parentheses", _constraint), "", "Destination: the Slurm nodes' features."
    )
    site: str = knob(_NAME, "", "Destination: the slots' GLIDEIN_CMSSite, which is a bridge's SITE_NAME.")
    schedd: str = knob(
        matching(f"({_HOST})?", "a schedd's name"),
        "",
        "Destination: a schedd or CE elsewhere, reached by Condor-C, instead of the router's own pool.",
    )
    collector: str = knob(
        matching(rf"({_HOST}(:[0-9]+)?)?", "HOST or HOST:PORT"),
        "",
        "The collector that knows SCHEDD, if not the port 9619 of its host.",
    )
    token_file: str = knob(_PATH, "", "The token that SCHEDD is shown, which only condor and root may read.")

    issuer: str = knob(matching(f"({_CLAIM})?", "a URL without spaces, \\ or $"), "", "Claim: the token's issuer.")
    groups: tuple[str, ...] = knob(_CLAIMS, "", "Claim: the token must have one of these in wlcg.groups.")
    scopes: tuple[str, ...] = knob(_CLAIMS, "", "Claim: the token must have one of these scopes.")
    subjects: tuple[str, ...] = knob(_CLAIMS, "", "Claim: the token must have one of these subjects.")
    voms_vos: tuple[str, ...] = knob(_CLAIMS, "", "Claim: a proxy of one of these VOs will do instead of a token.")
    accounts: tuple[str, ...] = knob(_CLAIMS, "", "Claim: the job's owner must be one of these, whatever else it has.")
    gate: bool = knob(BOOLEAN, "true", "Whether a route with claims closes its machines to all other jobs.")

    max_wait: float = knob(duration(5), "20m", "Federation: a job that is idle for this long at the peer runs at home.")
    lease: float = knob(
        duration(60), "40m", "Federation: after at most this long without contact, the peer's copy is given up."
    )

    @property
    def has_claims(self) -> bool:
        return bool(self.issuer or self.voms_vos or self.accounts)

    @property
    def machines(self) -> frozenset[tuple[str, str]]:
        """What the route demands of a machine."""
        demands = {"arch": self.arch, "gpu_model": self.gpu_model.lower(), "site": self.site.lower()}
        demands.update(partition=",".join(sorted(self.partition)), constraint=self.constraint)
        return frozenset(demand for demand in demands.items() if demand[1])

    @property
    def gated(self) -> bool:
        return self.gate and self.has_claims and not self.schedd

    def passes_gate_of(self, other: Route) -> bool:
        """A gate admits the routes with claims that are at least as narrow as its own."""
        return self.has_claims and self.machines >= other.machines

    def prefix(self) -> str:
        return f"{ROUTE_PREFIX}{self.name.upper()}_"


@dataclass(frozen=True)
class Names:
    routes: tuple[str, ...] = knob(
        list_of(
            matching(r"(?!(?i:names)$)[A-Za-z][A-Za-z0-9_]*", ""), "names of letters, digits and _, other than NAMES"
        ),
        "",
        "The routes. A job asks for one by its name.",
    )


@dataclass(frozen=True)
class Settings:
    routes: tuple[Route, ...]
    has_batch_schedd: bool  # whether the routed jobs go to another schedd than they come from
    condor_ids: str
    drop_in: str = knob(
        _PATH, "", "The router's drop-in, if not zz-condor-hooks-routes.conf in the last folder of LOCAL_CONFIG_DIR."
    )
    pool_drop_in: str = knob(
        _PATH,
        "/etc/condor/config.d/zz-condor-hooks-pool.conf",
        "The drop-in for all hosts of the batch pool. Only gates and tokens need one.",
    )
    batch_system: str = knob(
        KnobType(_SYSTEM.expected, lambda text: text and _SYSTEM.parse(text)),
        "",
        "What runs the routed jobs, if the site's own routes do not show it.",
    )
    libexec: str = knob(_PATH, "/usr/local/libexec/condor-hooks", "Where the routes' programs are installed.")
    ce_hosts: tuple[str, ...] = knob(
        list_of(matching(_HOST, ""), "a list of full host names"),
        "",
        "The hosts of all CEs that feed the batch pool, if this is not the only one.",
    )
    origin: str = knob(_NAME, "", "Federation: what this site is called at its peers, if not by this host's name.")
    token_users: tuple[TokenRule, ...] = knob(
        KnobType("lines of ISSUER GROUP ACCOUNT", _rules, verbatim=True),
        "",
        "The mapping plugin's rules. The first that fits wins, and the group * fits any token.",
    )


def load(config: Mapping[str, str]) -> Settings:
    problems: list[str] = []
    names = knobs.load(Names, LIST.removesuffix("ROUTES"), config, problems).get("routes", ())
    if problems:
        raise Error(problems[0])
    if len({name.upper() for name in names}) < len(names):
        raise Error(f"{LIST} = {config[LIST]!r}: expected each name once, whatever its case")
    values = knobs.load(Settings, PREFIX, config, problems)
    problems += knobs.unknown(config, PREFIX, [*knobs.names(Settings, PREFIX), *_OTHER_KNOBS])
    prefixes = {name: f"{ROUTE_PREFIX}{name.upper()}_" for name in names}
    declared = {name: knobs.load(Route, prefix, config, problems) for name, prefix in prefixes.items()}
    problems += _unknown(config, [knob for prefix in prefixes.values() for knob in knobs.names(Route, prefix)])
    routes = [] if problems else [Route(name, **fields) for name, fields in declared.items()]
    problems += [problem for route in routes for problem in _contradictions(route, routes, config)]
    if problems:
        raise Error("\n".join(problems))

    host = config.get("FULL_HOSTNAME", "")
    folder = (split_list(config.get("LOCAL_CONFIG_DIR", "")) or [""])[-1]
    if not (folder or values["drop_in"]):
        raise Error(f"{PREFIX}DROP_IN is not set: expected a path, since LOCAL_CONFIG_DIR names no folder")
    values["drop_in"] = values["drop_in"] or f"{folder}/zz-condor-hooks-routes.conf"
    for name in ("drop_in", "pool_drop_in"):
        if os.path.basename(values[name]) in ("", ".", ".."):
            raise Error(f"{PREFIX}{name.upper()} = {values[name]!r}: expected a file, not a folder")
    if os.path.realpath(values["drop_in"]) == os.path.realpath(values["pool_drop_in"]):
        raise Error(f"{PREFIX}POOL_DROP_IN = {values['drop_in']!r}: expected another file than the router's drop-in")
    values["ce_hosts"] = values["ce_hosts"] or (host,)
    batch = config.get("JOB_ROUTER_SCHEDD2_NAME", "").rpartition("@")[2].lower()
    if "." in batch and batch not in map(str.lower, values["ce_hosts"]):
        if any(route.gated for route in routes):
            raise Error(f"{PREFIX}CE_HOSTS lacks {batch}, whose schedd would then refuse the router's mark: add it")
        if any(route.token_file for route in routes):
            raise Error(f"{PREFIX}CE_HOSTS lacks {batch}, whose schedd would then present no token: add it")
    values["origin"] = values["origin"] or host
    routes = [
        replace(route, collector=route.collector or f"{route.schedd.rpartition('@')[2]}:9619") for route in routes
    ]
    routes.sort(key=lambda route: KINDS.index(route.kind))
    return Settings(tuple(routes), bool(batch), identity.condor_ids(config), **values)


def check(config: Mapping[str, str]) -> None:
    """Check the knobs, and that no START bypasses the gate. This is for hosts of the batch pool too."""
    load(config)
    gate = config.get(PREFIX + "GATE", "")
    starts = (name for name in config if re.fullmatch(r"(\w+\.)?(SLOT(_TYPE_)?\d+_)?START", name))
    if ungated := [name for name in starts if config[name] and gate not in config[name]]:
        raise Error(f"{', '.join(ungated)} would let any job past the routes' gate: add && $({PREFIX}GATE)")


def _unknown(config: Mapping[str, str], known: list[str]) -> Iterator[str]:
    pattern = re.compile(rf"{ROUTE_PREFIX}(\w+?)_(?:{'|'.join(knobs.names(Route, ''))})")
    for name, value in config.items():
        found = None if name in known else pattern.fullmatch(name)
        if found and f"{ROUTE_PREFIX}{found.group(1).partition('_')[0]}_KIND" not in known:
            yield f"{name} = {value!r}: expected the route {found.group(1)} in {LIST}"
        else:
            yield from knobs.unknown({name: value}, ROUTE_PREFIX, known)


def _may_have_blahp(config: Mapping[str, str]) -> bool:
    """Only the router's own tool can say for sure, and the hosts of a batch pool are checked without it."""
    routes = (text for name, text in config.items() if "JOB_ROUTER_" in name)
    return bool(config.get(PREFIX + "BATCH_SYSTEM")) or any(re.search("(?i)GridResource", text) for text in routes)


def _contradictions(route: Route, routes: list[Route], config: Mapping[str, str]) -> Iterator[str]:
    def wrong(knob: str, expected: str) -> str:
        name = route.prefix() + knob
        return f"{name} {f'= {config[name]!r}' if config.get(name) else 'is not set'}: expected {expected}"

    if not route.issuer and (route.groups or route.scopes or route.subjects):
        yield wrong("ISSUER", "the issuer with GROUPS, SCOPES or SUBJECTS, since any issuer can name those")
    elif route.kind in ("claim", "federation") and not route.has_claims:
        yield wrong("ISSUER", f"ISSUER, VOMS_VOS or ACCOUNTS for the kind {route.kind}")
    if "," in route.issuer:
        yield wrong("ISSUER", "one issuer, and a route for each other one")
    if any("@" in account for account in route.accounts):
        yield wrong("ACCOUNTS", "names without @ and a domain, as in a job's Owner")
    if route.kind == "site" and not route.site:
        yield wrong("SITE", "the name that jobs have in DESIRED_Sites")
    elif route.kind == "federation":
        needs = {"SCHEDD": "the name of the peer's CE", "TOKEN_FILE": "this site's token for the peer"}
        yield from (wrong(knob, need) for knob, need in needs.items() if not getattr(route, knob.lower()))
    elif not (route.machines or route.schedd):
        yield wrong("ARCH", "a destination: ARCH, GPU_MODEL, PARTITION, CONSTRAINT, SITE or SCHEDD")
    elif not route.schedd and (route.collector or route.token_file):
        yield wrong("SCHEDD", "a schedd with COLLECTOR or TOKEN_FILE")
    if route.schedd:
        given = [knob for knob in ("PARTITION", "CONSTRAINT") if config.get(route.prefix() + knob)]
        yield from (wrong(knob, "nothing with SCHEDD, whose own routes choose the nodes") for knob in given)
    if route.mixed_gpus and not route.gpu_model:
        yield wrong("MIXED_GPUS", "GPU_MODEL with it")
    if route.kind != "federation":
        given = [knob for knob in ("MAX_WAIT", "LEASE") if config.get(route.prefix() + knob)]
        yield from (wrong(knob, "KIND = federation with it") for knob in given)
    if route.gated and route.machines and not (config.get("JOB_ROUTER_SCHEDD2_NAME") or _may_have_blahp(config)):
        yield wrong("GATE", NO_GATE)
    elif route.gated and route.machines == {("arch", "X86_64")} and not config.get(route.prefix() + "GATE"):
        yield wrong("GATE", "false, or true if every X86_64 machine is to refuse all other jobs")
    if not (route.has_claims or route.schedd):
        for other in (other for other in routes if other.gated and other.machines and other.machines <= route.machines):
            yield wrong("ISSUER", f"claims, since the route {other.name} closes these machines to jobs without them")
