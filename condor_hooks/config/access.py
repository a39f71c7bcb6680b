"""How a site's hosts, its storage and its pool are reached, by the daemon and the operator's commands alike."""

from __future__ import annotations

import dataclasses
import posixpath
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from condor_hooks.backends import Backend
from condor_hooks.backends.batch import BatchBackend
from condor_hooks.backends.kubernetes import Cluster
from condor_hooks.backends.registry import BATCH_SYSTEMS
from condor_hooks.condor.pool import Pool
from condor_hooks.config.settings import Bridge, Site
from condor_hooks.data.rendezvous import Rendezvous
from condor_hooks.protocol import layout
from condor_hooks.provision.queues import DemandQuery, ScheddQueues
from condor_hooks.provision.requests import RequestBoard, entry_name
from condor_hooks.provision.settings import DEMAND, REQUEST
from condor_hooks.provision.sharing import Offers, no_offers
from condor_hooks.ssh.link import Link, Shell
from condor_hooks.ssh.login import Access, Login

if TYPE_CHECKING:
    from condor_hooks.backends.kubernetes.backend import KubernetesBackend

_EXPORT_RETRY = 60  # The site's own host locks no account after a refusal.


def backend(site: Site, shell: Shell, directory: Rendezvous, root: str) -> Backend:
    """`root` is the rendezvous directory of the allocations that it is to see."""
    if site.has_pods:
        return pods(site, root)
    return BatchBackend(BATCH_SYSTEMS[site.batch_system], shell, directory, root)


def pods(site: Site, root: str) -> KubernetesBackend:
    from condor_hooks.backends.kubernetes.backend import KubernetesBackend  # Only such a site needs the client.

    cluster = Cluster(site.kubeconfig, site.namespace, site.link_timeout, site.max_report_size)
    return KubernetesBackend(cluster, posixpath.basename(root))


def rendezvous(site: Site, control: Link, bulk: Link, root: str) -> Rendezvous:
    return Rendezvous(control, bulk, root, site.mounted_directory or ("" if site.has_link else site.directory))


def software_directory(bridge: Bridge, site: Site) -> str:
    return site.services.software_directory or f"{bridge.rendezvous(site, site.directory)}/{layout.SOFTWARE}"


def login(bridge: Bridge, site: Site) -> Login:
    answer = site.login_command
    if site.totp_secret:
        answer = (sys.executable, "-m", "condor_hooks.ssh.totp", site.totp_secret, f"{bridge.links_dir}/{site.id}.code")
    access = Access(
        site=site.id,
        hosts=site.login_hosts,
        options=_options(site.ssh_options, site.ssh_key, site.ssh_known_hosts),
        timeout=site.link_timeout,
        secrets=[path for path in (site.ssh_key, site.totp_secret) if path],
        answer=answer,
        attended=site.attended_login,
        retry=site.login_retry,
        setup=site.setup,
    )
    return Login(access, bridge.links_dir)


def transfer_login(site: Site, usual: Login) -> Login:
    """The hosts through which the transfer queue reaches the shared filesystem."""
    if not site.staging.transfer_hosts:
        return usual
    other = Login(
        dataclasses.replace(
            usual.access,
            hosts=site.staging.transfer_hosts,
            timeout=site.staging.stall_timeout,
            attended=False,
            role="transfer",
        ),
        usual.folder,
    )
    if usual.access.answer:  # two logins at once would use the same one-time password
        other.lock = usual.lock
    return other


def storage_logins(bridge: Bridge, site: Site) -> dict[str, Login]:
    knobs = site.staging
    options = _options(knobs.storage_options, knobs.storage_key, knobs.storage_known_hosts)
    access = Access(site.id, [], options, knobs.stall_timeout, [knobs.storage_key], retry=site.login_retry)
    return {
        host: Login(dataclasses.replace(access, hosts=[host], role=f"storage{number}"), bridge.links_dir)
        for number, host in enumerate(knobs.ssh_hosts)
    }


def export_login(bridge: Bridge, site: Site) -> Login:
    """The access point from which jobs are exported."""
    key = site.export_key or site.ssh_key
    options, secrets = _options((), key, site.ssh_known_hosts), [key] if key else []
    access = Access(site.id, [site.export_login_host], options, site.link_timeout, secrets, retry=_EXPORT_RETRY)
    return Login(dataclasses.replace(access, role="export"), bridge.links_dir)


def link_logins(bridge: Bridge, site: Site, usual: Login) -> dict[str, Login]:
    """By the name that the link's sockets have after the site's. Tunnels are the services' own."""
    found = {"control": usual, "bulk": usual} if site.has_link else {}
    if site.staging.storage:
        found["transfer"] = transfer_login(site, usual)
    if site.export_schedd:
        found["export"] = export_login(bridge, site)
    return found | {storage.access.role: storage for storage in storage_logins(bridge, site).values()}


def node_options(site: Site) -> list[str]:
    """For ssh to a node. The site's other options may name a jump host or a port, which are the login host's."""
    return _options(site.services.tunnel_ssh_options, site.ssh_key, site.ssh_known_hosts)


def pool(site: Site) -> Pool:
    return Pool(site.collector, site.query_token_directory)


def queues(site: Site, services: Callable[[], Mapping[str, str]], earlier: Offers = no_offers) -> ScheddQueues:
    counted = site.schedds, site.demand_constraint, site.min_idle_time
    survey = DemandQuery(pool(site), *counted, site.queue_poll_interval, site.export_schedd, site.limits.max_job_wait)
    staging = site.staging
    is_grid = staging.endpoints != staging.ssh_hosts
    storage = (staging.schemes(), staging.xrootd_servers) if is_grid else bool(staging.storage)
    return ScheddQueues(site.id, site.types, survey, storage, services, earlier)


def request_pool(bridge: Bridge, site: Site) -> Pool:
    """The bridge's own, if it has one."""
    return Pool("") if bridge.own_collector else pool(site)


def request_board(bridge: Bridge, site: Site) -> RequestBoard:
    following = [node_type for node_type in site.types.values() if node_type.policy == REQUEST]
    entries = {entry_name(site.id, node_type.id, node_type.site_name): node_type.id for node_type in following}
    times = site.request_timeout, site.queue_poll_interval
    return RequestBoard(request_pool(bridge, site), entries, site.requesters, *times)


def all_queues(site: Site, services: Callable[[], Mapping[str, str]]) -> ScheddQueues:
    """Unlike `queues`, these count the idle jobs under any policy."""
    types = {name: dataclasses.replace(node_type, policy=DEMAND) for name, node_type in site.types.items()}
    return queues(dataclasses.replace(site, types=types), services)


def _options(given: Sequence[str], key: str, known_hosts: str) -> list[str]:
    options = list(given)
    if key:
        options += ["-i", key, "-oIdentitiesOnly=yes"]
    if known_hosts:
        options.append(f'-oUserKnownHostsFile="{known_hosts}"')
    return options
