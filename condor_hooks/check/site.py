"""Tries a site as the bridge daemon will use it, under the knobs on disk. It submits nothing."""

from __future__ import annotations

import contextlib
import itertools
import os
import posixpath
import re
import secrets
from collections.abc import Generator, Iterator

from condor_hooks.admin.site_status import read_status
from condor_hooks.backends.batch import BatchJob
from condor_hooks.backends.commands import Commands, run_command
from condor_hooks.backends.registry import BATCH_SYSTEMS
from condor_hooks.check import DOUBTFUL, FAILED, GOOD, Finding, logins, pool, verdicts
from condor_hooks.common.errors import Error
from condor_hooks.config import access
from condor_hooks.config.settings import Bridge, Site, site_prefix, type_prefix
from condor_hooks.data.storage import urls
from condor_hooks.data.storage.base import Storage
from condor_hooks.data.storage.mounted import MountedStorage
from condor_hooks.data.storage.sftp import SftpStorage
from condor_hooks.provision.settings import NodeType
from condor_hooks.services import checks
from condor_hooks.ssh import LinkDown, sessions
from condor_hooks.ssh.link import Link, LocalShell, Shell
from condor_hooks.ssh.login import Login
from condor_hooks.ssh.site_shell import SiteShell
from condor_hooks.status.diagnosis import confinement_advice, order_advice

_OLDEST_PYTHON = (3, 6)
_NOT_A_PROGRAM = (126, 127)
_SCRIPT, _SCRIPT_TEXT = "script", b"#!/bin/sh\n"
_LOGIN_KNOBS = ("SSH_KEY", "SSH_KNOWN_HOSTS")


class SiteCheck:
    """This process must be HTCondor's user. The caller adds the site's name to each finding's subject."""

    def __init__(self, bridge: Bridge, site: Site) -> None:
        self._bridge, self._site, self._prefix = bridge, site, site_prefix(site.id)
        self._login, self._status = access.login(bridge, site), read_status(bridge, site)
        self._opened, self._numbers = contextlib.ExitStack(), itertools.count()
        # The check's folder lies beside the daemon's folder, in which the daemon expects only its own files.
        self._name = f"{posixpath.basename(bridge.rendezvous(site, '/'))}.check{os.getpid()}"
        self._folder = posixpath.join(site.directory, self._name)

    def findings(self) -> Iterator[Finding]:
        with self._opened:
            link = None
            if self._site.has_link:
                link = yield from self._ssh("ssh", self._login, "LOGIN_HOSTS")
            if link or not self._site.has_link:
                try:
                    yield from self._on_login_host(link)
                except LinkDown as error:
                    yield Finding(FAILED, "ssh", f"{error}. Try again, or change {self._prefix}LOGIN_HOSTS")
            else:
                yield Finding(DOUBTFUL, "directory", "not tried without a link, nor are the batch system and Python")
            yield from self._storage()
        yield from pool.signing(self._site)
        yield from pool.demand(self._site)
        yield from self._services()
        yield from self._confinement()
        yield self._daemon()

    def _confinement(self) -> Iterator[Finding]:
        """Only a node can try it, so this repeats what the newest of each type has found."""
        for name, found in self._status.statistics.confinement.items():
            if name in self._site.types and not found.problem:
                yield Finding(GOOD, "confinement", f"nodes of the type {name} confine jobs by {found.mechanism}")
            elif name in self._site.types:
                owners, knob = self._site.types[name].unconfined_owners, self._knob(self._site.types[name], "")
                advice = f"Ask the centre for user namespaces, or set {knob}CONTAINER_RUNTIME to a set-uid Apptainer"
                text = _sentences(confinement_advice(name, found._replace(unconfined_owners=[*owners])), advice)
                yield Finding(DOUBTFUL if owners else FAILED, "confinement", text)

    def _daemon(self) -> Finding:
        if not self._status.daemon_runs:
            text = "it does not serve this site yet: run condor_reconfig, or else read CondorHooksBridgeLog"
            return Finding(DOUBTFUL, "daemon", text)
        problem = self._status.statistics.store_problem or self._status.problem
        if self._status.order != "running":
            problem = problem or order_advice(self._status)
        return Finding(DOUBTFUL if problem else GOOD, "daemon", problem or "the site is running")

    def _ssh(self, subject: str, login: Login, knob: str) -> Generator[Finding, None, Link | None]:
        """Returns the first link that works."""
        first = None
        for host in logins.hosts(login):
            link = self._link(login, host)
            try:
                link.connect()
            except LinkDown as error:
                yield self._unreachable(subject, error, knob, *_LOGIN_KNOBS)
                if logins.need(login):
                    break
            else:
                yield Finding(GOOD, subject, "through a person's link" if login.is_shared else host)
                if (limit := login.shared_limit) is not None:
                    has_room = limit > (0 if self._site.mounted_directory else 1)  # beside the daemon's own session
                    yield Finding(DOUBTFUL if has_room else FAILED, subject, sessions.shortage(limit))
                    if not has_room:
                        break
                first = first or link
        return first

    def _on_login_host(self, link: Link | None) -> Iterator[Finding]:
        shell = SiteShell(link or LocalShell(), self._site.setup)
        try:
            directory = self._directory(shell, link)
            yield directory
            yield from self._batch(shell, test_submit=directory.verdict == GOOD)
        finally:
            with contextlib.suppress(LinkDown):
                shell.run(["rm", "-rf", "--", self._folder])
        pythons = {(kind.python, kind.node_arch, kind.setup, kind.prologue): kind for kind in self._site.types.values()}
        for node_type in pythons.values():
            yield self._python(SiteShell(link or LocalShell(), node_type.setup), node_type)

    def _directory(self, shell: Shell, link: Link | None) -> Finding:
        site, knob = self._site, f"{self._prefix}DIRECTORY"
        try:
            run_command(shell, "mkdir", "-p", "-m", "700", self._folder)
        except Error as error:
            return Finding(FAILED, "directory", f"{error}. Set {knob} to a folder in which the account can write")
        files: Storage
        if link and not site.mounted_directory:
            files = SftpStorage(link, self._folder)
            self._opened.callback(files.close)
            way, advice = "SFTP", f"Free some space in {knob}, allow SFTP, or set MOUNTED_DIRECTORY"
        else:
            way = site.mounted_directory or site.directory
            files = MountedStorage(way, posixpath.join(way, self._name))
            advice = f"Mount {site.directory} at {self._prefix}MOUNTED_DIRECTORY, for HTCondor's user"
        mark = f"# {secrets.token_hex(8)}"
        try:
            for failure in files.write_files({_SCRIPT: _SCRIPT_TEXT + f"{mark}\n".encode()}).values():
                raise failure
            files.close()  # A person's link may have no second session to spare.
            if mark not in run_command(shell, "tail", "-c", "600", posixpath.join(self._folder, _SCRIPT)):
                raise Error("the login host sees other contents")
        except (Error, OSError) as error:
            return Finding(FAILED, "directory", _sentences(f"cannot pass a file through {way}: {error}", advice))
        return Finding(GOOD, "directory", f"{site.directory}, through {way}")

    def _batch(self, shell: Shell, test_submit: bool) -> Iterator[Finding]:
        site, system = self._site, BATCH_SYSTEMS[self._site.batch_system]
        run = Commands(shell, system.environment)
        clusters = {name for node_type in site.types.values() for name in node_type.clusters or [""]}
        try:
            listed = system.listing(run, clusters)
        except Error as error:
            advice = f"Correct {self._prefix}BATCH_SYSTEM or CLUSTERS, or load its commands in SETUP"
            yield Finding(FAILED, "batch", f"{error}. {advice}")
            return
        yield Finding(GOOD, "batch", f"{site.batch_system} lists {len(listed)} of the account's jobs")
        job = BatchJob("condor-check", self._folder, f"{self._folder}/{_SCRIPT}", f"{self._folder}/log")
        # Only Slurm can judge a request without queueing it.
        for node_type in site.types.values() if test_submit and site.batch_system == "slurm" else ():
            ((program, *options),) = system.submit_commands(job, node_type.request(node_type.lifetime))
            try:
                run(program, "--test-only", *options)
            except Error as error:
                knobs = f"{self._knob(node_type, 'SUBMIT_OPTIONS')}, PARTITION, NODES, NODE_GPUS or LIFETIME"
                yield Finding(FAILED, "batch", f"{error}. Correct {knobs}")
            else:
                yield Finding(GOOD, "batch", f"sbatch would take an allocation of the type {node_type.id}")

    def _python(self, shell: Shell, node_type: NodeType) -> Finding:
        """A node cannot be tried without an allocation, so Python is tried on the login host."""
        done = shell.run([node_type.python, "-V"])
        found = re.search(r"Python (\d+)\.(\d+)\S*", done.stdout + done.stderr)
        if found and (int(found[1]), int(found[2])) >= _OLDEST_PYTHON:
            return Finding(GOOD, "python", f"{node_type.python} is {found[0]} on the login host")
        output = found[0] if found else " ".join((done.stderr or done.stdout).split())[-200:]
        text = f"{self._knob(node_type, 'PYTHON')} = {node_type.python!r} gives {output!r} on the login host"
        if node_type.prologue:  # It is written for a job, so it is not run on a login host.
            return Finding(DOUBTFUL, "python", f"{text}: the nodes will look for it after the PROLOGUE too")
        alive = any(held.nodes_alive for held in self._status.allocations if held.node_type == node_type.id)
        alike = node_type.node_arch.lower() in shell.run(["uname", "-sm"]).stdout.split()
        wrong = alike and not alive and bool(found or done.returncode in _NOT_A_PROGRAM)
        advice = "set it to the full path of Python {}.{} or newer, or load one in SETUP, unless the nodes have that"
        return Finding(FAILED if wrong else DOUBTFUL, "python", f"{text}: {advice.format(*_OLDEST_PYTHON)}")

    def _storage(self) -> Iterator[Finding]:
        staging = self._site.staging
        if staging.storage and staging.transfer_hosts:
            yield from self._ssh("storage", access.transfer_login(self._site, self._login), "TRANSFER_HOSTS")
        for host, login in access.storage_logins(self._bridge, self._site).items():
            link = self._link(login, host)
            folders = dict.fromkeys(prefix.fixed_url for prefix in staging.storage)
            for prefix in (prefix for prefix in folders if urls.parse(prefix).host == host):
                try:
                    with contextlib.closing(SftpStorage(link, urls.parse(prefix).path)) as folder:
                        folder.list("", 1)
                except LinkDown as error:
                    yield self._unreachable("storage", error, "STORAGE", "STORAGE_KEY", "STORAGE_KNOWN_HOSTS")
                    break
                except OSError as error:
                    text = f"cannot list {prefix}: {error.strerror or error}. Correct {self._prefix}STORAGE"
                    yield Finding(FAILED, "storage", f"{text}, or make that folder")
                else:
                    yield Finding(GOOD, "storage", prefix)

    def _services(self) -> Iterator[Finding]:
        knobs, seen = self._site.services, self._status.statistics.services
        if not knobs.names:
            return
        problems = [f"{self._prefix}{knob}: {problem}" for knob, problem in checks.problems(knobs)]
        yield from verdicts("services", problems, f"the bridge has its part of {', '.join(knobs.names)}")
        if not (seen and seen.nodes):
            yield Finding(DOUBTFUL, "services", "no node has tried them yet: check again when an allocation runs")
            return
        for name, service in seen.services.items():
            text = f"{name} works on {service.nodes_up} of {seen.nodes} nodes"
            yield Finding(DOUBTFUL if service.problem else GOOD, "services", f"{text}: {service.problem}".rstrip(": "))
        for name, tunnel in seen.tunnels.items():
            text = f"the {name} reaches {tunnel.nodes_up} of {seen.nodes} nodes"
            if tunnel.nodes_up:
                yield Finding(GOOD if tunnel.nodes_up == seen.nodes else DOUBTFUL, "tunnels", text)
            else:
                advice = f"Correct {self._prefix}TUNNEL_VIA or TUNNEL_SSH_OPTIONS"
                yield Finding(FAILED, "tunnels", _sentences(text, tunnel.problem, advice))

    def _link(self, login: Login, host: str) -> Link:
        return self._opened.enter_context(logins.link(login, host, next(self._numbers)))

    def _unreachable(self, subject: str, error: LinkDown, hosts: str, key: str, known_hosts: str) -> Finding:
        advice = logins.advice(str(error), self._prefix, hosts, key, known_hosts)
        return Finding(FAILED, subject, _sentences(str(error), advice))

    def _knob(self, node_type: NodeType, name: str) -> str:
        return (type_prefix(self._site.id, node_type.id) if len(self._site.types) > 1 else self._prefix) + name


def _sentences(*parts: str) -> str:
    return ". ".join(part.rstrip(".") for part in parts if part).replace("?. ", "? ")
