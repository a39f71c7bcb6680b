"""The whole configuration of one node's startd."""

from __future__ import annotations

import re
import resource
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

from condor_hooks.common.text import assignment, quoted
from condor_hooks.condor import file_lists
from condor_hooks.config.settings import Bridge
from condor_hooks.protocol import gpu_slot
from condor_hooks.protocol.capabilities import CACHE, GRID_STORAGE, STREAMS
from condor_hooks.provision import slot as common
from condor_hooks.provision.records import SPLIT
from condor_hooks.slots import description, plugins
from condor_hooks.slots.records import Slot
from condor_hooks.slots.ssh_to_job import NO_SESSIONS, SshServer

# The knobs that a slot takes from the bridge's HTCondor. Any other might describe the bridge, or run things on it.
_INHERITED = re.compile(
    r"(STARTD|STARTER)\.FILETRANSFER_PLUGINS|((STARTD|STARTER)\.)?("
    r"(SEC|ALLOW|DENY|AUTH_SSL|CERTIFICATE|KERBEROS|SCITOKENS|TRUST|COLLECTOR|CCB|NETWORK|PRIVATE_NETWORK"
    r"|SHARED_PORT|TCP_FORWARDING|PROCD|DAEMON_SOCKET)_\w+"
    r"|RELEASE_DIR|LOCAL_DIR|ETC|BIN|SBIN|LIB|LIBEXEC|SHARE|LOCK|RUN|STARTER|CONDOR_HOST|CONDOR_IDS|UID_DOMAIN"
    r"|DEFAULT_DOMAIN_NAME|NO_DNS|BIND_ALL_INTERFACES|(ENABLE|PREFER)_IPV[46]|USE_SHARED_PORT|USE_PROCD"
    r"|(IN_|OUT_)?(LOW|HIGH)PORT|UPDATE_INTERVAL|POLLING_INTERVAL|KILLING_TIMEOUT"
    r"|MACHINEMAXVACATETIME|SHUTDOWN_GRACEFUL_TIMEOUT|CLAIM_WORKLIFE|DELEGATE_\w+|(ALL|STARTD|STARTER)_DEBUG)"
)
_COMMON = (resources.files("condor_hooks.slots") / "slot.conf").read_text()
_FILES_TRANSFORM = "\n".join(f"EVALSET {name} {test}" for name, test in file_lists.FINDINGS.items())
_SCP_PLUGIN = "CONDOR_HOOKS_SCP_PLUGIN"
# The plugin waits for its turn in the transfer queue, however long.
_STAGING = """FILETRANSFER_PLUGINS = $(FILETRANSFER_PLUGINS), $(CONDOR_HOOKS_NODE_DIR)/plugin.sh
MAX_FILE_TRANSFER_PLUGIN_LIFETIME = 100000000
"""


@dataclass(frozen=True)
class Host:
    """What slots take from the bridge's own HTCondor."""

    inherited: Mapping[str, str]
    full_name: str
    logs: Path
    startd: str
    advertise: str
    ssh_server: SshServer | None = None
    plugins: Sequence[str] = ()

    @classmethod
    def of(cls, knobs: Mapping[str, str], customised: Collection[str]) -> Host:
        inherited = {name: knobs[name] for name in knobs if name in customised and _INHERITED.fullmatch(name)}
        paths = re.findall(r"[^,\s]+", knobs.get("FILETRANSFER_PLUGINS", ""))
        usable = [path for path in paths if path != knobs.get(_SCP_PLUGIN)]  # That needs a user with an account.
        logs, advertise = Path(knobs["LOG"], "condor-hooks"), f"{knobs['SBIN']}/condor_advertise"
        return cls(inherited, knobs["FULL_HOSTNAME"], logs, knobs["STARTD"], advertise, SshServer.of(knobs), usable)


def url_schemes(bridge: Bridge, slot: Slot) -> list[str]:
    """Those of the slot's file transfer plugin."""
    return bridge.hpc_sites[slot.site].staging.schemes(with_grid=GRID_STORAGE in _capabilities(slot))


def _capabilities(slot: Slot) -> list[str]:
    return (slot.attributes or {}).get(common.AGENT_CAPABILITIES, "").strip('"').split(",")


def _starter_descriptors(updates: int) -> int:
    """A starter leaks two at each update. It exits at once if it may not have the limit that it asks for."""
    return min(2 * updates + 2048, resource.getrlimit(resource.RLIMIT_NOFILE)[1])


def render(bridge: Bridge, host: Host, slot: Slot) -> str:
    site, folder = bridge.hpc_sites[slot.site], bridge.slots_dir / str(slot.node)
    node_type = site.node_type(slot.node_type)
    users = {f"condor-hooks-{uid}": uid for uid in range(slot.first_uid, slot.first_uid + slot.description.cpus)}
    knobs: dict[str, object] = {
        "CONDOR_HOOKS_NODE_DIR": folder,
        "STARTD_NAME": f"{slot.node}@{host.full_name}",
        "FILESYSTEM_DOMAIN": f"{slot.node}.invalid",
        "LOG": host.logs / str(slot.node),
        "EXECUTE": folder / "execute",
        "SPOOL": folder / "spool",
        "FILETRANSFER_PLUGINS": plugins.listed(host.plugins, folder),
        "STARTER_UPDATE_INTERVAL": round(site.usage_interval),
        "STARTER_MAX_FILE_DESCRIPTORS": _starter_descriptors(site.starter_updates(node_type)),
        "CHIRP_DELAYED_UPDATE_PREFIX": ",".join(site.chirp_attrs),
        "JOB_EXECUTION_TRANSFORM_Files": _FILES_TRANSFORM,
        # HTCondor takes users from this map without asking the system, so they need no accounts.
        "USERID_MAP": " ".join(f"{name}={uid},{uid}" for name, uid in users.items()),
        **{f"SLOT1_{number}_USER": name for number, name in enumerate(users, 1)},
        **description.knobs(slot.description),
    }
    if site.collector:
        knobs.update(COLLECTOR_HOST=site.collector, CCB_ADDRESS=site.collector if site.ccb else "")
        # The bridge's shared port daemon and its tokens belong to its own pool.
        knobs.update(USE_SHARED_PORT=False, SEC_TOKEN_SYSTEM_DIRECTORY=site.token_directory or folder / "spool")
        knobs.update(SEC_TOKEN_DIRECTORY=knobs["SEC_TOKEN_SYSTEM_DIRECTORY"])
    attributes = {
        **description.attributes(slot.node.host, slot.description),
        **common.attributes(site.id, node_type, slot.site_name),
        "GLIDEIN_ToRetire": slot.retires,
        "GLIDEIN_ToDie": slot.dies,
        "CondorHooksNode": quoted(slot.node.host),
        "CondorHooksAllocation": quoted(slot.node.allocation),
        "CondorHooksBatchId": quoted(slot.batch_id),
    }
    capabilities, schemes = _capabilities(slot), url_schemes(bridge, slot)
    servers = site.staging.xrootd_servers_of_node(GRID_STORAGE in capabilities, slot.description.confinement)
    attributes.update(HasXrootd=bool(servers), CondorHooksXrootdServers=quoted(",".join(servers)))
    attributes["HasDockerURL"] = bool(node_type.registries and slot.description.containers and CACHE in capabilities)
    has_sessions = node_type.ssh_to_job and STREAMS in capabilities
    parts = [
        "# Written by condor-hooks, which replaces it at any time.\nLOCAL_CONFIG_FILE =\nLOCAL_CONFIG_DIR =\n",
        *(assignment(name, value) for name, value in host.inherited.items()),
        _COMMON,
        *(assignment(name, value) for name, value in knobs.items()),
        f"# The plugin has {', '.join(schemes)}.\n{_STAGING}" if schemes else "",
        common.configuration(node_type, SPLIT, attributes),
        host.ssh_server.configuration() if host.ssh_server and has_sessions else NO_SESSIONS,
        gpu_slot.configuration(slot.gpus, node_type.gpu_prefix, node_type.gpu_reserved_cpus) if slot.gpus else "",
        common.own_include(node_type),
        common.HOLD_POLICY,
    ]
    return "".join(parts)
