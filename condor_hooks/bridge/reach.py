"""How a site's login hosts and its pool are reached, by the daemon and by the operator's commands alike."""

from __future__ import annotations

import sys

from condor_hooks.bridge.settings import Bridge, Site
from condor_hooks.condor.pool import Pool
from condor_hooks.provision.queues import Queues, Survey
from condor_hooks.ssh.login import Access, Login


def login(bridge: Bridge, site: Site) -> Login:
    options = list(site.ssh_options)
    if site.ssh_key:
        options += ["-i", site.ssh_key, "-oIdentitiesOnly=yes"]
    if site.ssh_known_hosts:
        options.append(f'-oUserKnownHostsFile="{site.ssh_known_hosts}"')
    answer = site.login_command
    if site.totp_secret:
        answer = (sys.executable, "-m", "condor_hooks.ssh.totp", site.totp_secret, f"{bridge.links_dir}/{site.id}.code")
    access = Access(
        site=site.id,
        hosts=site.login_hosts,
        options=options,
        timeout=site.link_timeout,
        secrets=[path for path in (site.ssh_key, site.totp_secret) if path],
        answer=answer,
        attended=site.attended_login,
        retry=site.login_retry,
    )
    return Login(access, bridge.links_dir)


def queues(site: Site) -> Queues:
    pool = Pool(site.collector, site.query_token_directory)
    survey = Survey(pool, site.schedds, site.demand_constraint, site.min_idle_time, site.queue_poll_interval)
    return Queues(site.id, site.types, survey)
