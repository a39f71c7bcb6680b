"""Tries a site as the bridge daemon will use it, under the knobs on disk. It submits nothing."""

from __future__ import annotations

import contextlib
import itertools
import os
import posixpath
import re
import secrets
import time
from collections.abc import Generator, Iterator

from condor_hooks.admin.site_status import last_cycle, read_status
from condor_hooks.backends import Backend
from condor_hooks.backends.batch import BatchJob
from condor_hooks.backends.commands import run_command
from condor_hooks.bridge.housekeeping import disk_usage
from condor_hooks.bridge.trial_allocations import TrialAllocations, has_ended
from condor_hooks.check import (
    DOUBTFUL,
    FAILED,
    GOOD,
    Finding,
    batch,
    budget,
    cluster,
    grid_storage,
    images,
    logins,
    lumberjack,
    node_software,
    pool,
    proofs,
    running,
    sentences,
    verdicts,
)
from condor_hooks.check.node_software import NodeSoftware
from condor_hooks.common.errors import Error
from condor_hooks.config import access
from condor_hooks.config.settings import NO_HOST, Bridge, Site, site_prefix
from condor_hooks.data.storage import urls
from condor_hooks.data.storage.base import Storage
from condor_hooks.data.storage.mounted import MountedStorage
from condor_hooks.data.storage.sftp import SftpStorage
from condor_hooks.protocol.capabilities import RELEASE_AGENT
from condor_hooks.provision.settings import NodeType
from condor_hooks.services import checks
from condor_hooks.ssh import LinkDown, sessions
from condor_hooks.ssh.link import Link, LocalShell, Shell
from condor_hooks.ssh.login import Login
from condor_hooks.ssh.site_shell import SiteShell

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
        # What a check on a node starts from: a login host that answers, and the requests that the batch system takes.
        self.host = site.login_hosts[0]
        self.requests: dict[str, NodeType] = {}

    def findings(self) -> Iterator[Finding]:
        """Node types that share a knob would say the same of it."""
        seen: set[Finding] = set()
        for finding in self._findings():
            if finding not in seen or finding.subject == "storage":
                yield finding
            seen.add(finding)

    def _findings(self) -> Iterator[Finding]:
        site = self._site
        if site.has_pods:
            self.requests = yield from cluster.findings(self._bridge, site)
        else:
            yield from self._supercomputer()
        situation = last_cycle(self._bridge, site).situation._replace(now=time.time())
        yield from budget.findings(site, {**site.types, **self.requests}, situation)
        yield from pool.signing(site)
        yield from pool.demand(site)
        yield from lumberjack.findings(self._bridge, site)
        yield from self._services()
        yield from images.findings(self._bridge, site)
        yield from running.confinement(site, self._status)
        yield from running.self_tests(self._status)
        yield running.daemon(self._status)

    def _supercomputer(self) -> Iterator[Finding]:
        site = self._site
        yield from batch.options(site)
        yield from node_software.syntax(site)
        with self._opened:
            link = None
            if site.has_link:
                link = yield from self._ssh("ssh", self._login, "LOGIN_HOSTS")
            if link or not site.has_link:
                try:
                    yield from self._on_login_host(link)
                except LinkDown as error:
                    yield Finding(FAILED, "ssh", f"{error}. Try again, or change {self._prefix}LOGIN_HOSTS")
            else:
                yield Finding(DOUBTFUL, "directory", "not tried without a link, nor are the batch system and Python")
            yield from self._storage()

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
                if first is None and login is self._login:
                    self.host = host
                first = first or link
        return first

    def _on_login_host(self, link: Link | None) -> Iterator[Finding]:
        site, plain = self._site, link or LocalShell()
        shell = SiteShell(plain, site.setup)
        try:
            directory = self._directory(shell, link)
            yield directory
            job = BatchJob("condor-check", self._folder, f"{self._folder}/{_SCRIPT}", f"{self._folder}/log")
            requests = yield from batch.findings(site, shell, job if directory.verdict == GOOD else None)
        finally:
            with contextlib.suppress(LinkDown):
                shell.run(["rm", "-rf", "--", self._folder, *self._left_by_killed_checks(shell)])
        self.requests = requests if directory.verdict == GOOD else {}
        TrialAllocations(self._bridge, site).settle(lambda root: self._backend(shell, link, root), shell)
        pythons = {(kind.python, kind.node_arch, kind.setup, kind.prologue): kind for kind in site.types.values()}
        for node_type in pythons.values():
            yield self._python(SiteShell(plain, node_type.setup), node_type)
        is_proven = {name: self._is_proven(node_type) for name, node_type in site.types.items()}
        if directory.verdict == GOOD and not any(is_proven.values()):
            yield from node_software.directory(site, shell)
        software = access.software_directory(self._bridge, site)
        for name, node_type in site.types.items():
            yield from NodeSoftware(site, node_type, plain, software, is_proven[name]).findings()
        if site.quota_command:
            yield self._quota(shell)

    def _left_by_killed_checks(self, shell: Shell) -> list[str]:
        stem, listing = self._name.rstrip("0123456789"), shell.run(["ls", "-1a", "--", self._site.directory]).stdout
        pids = re.findall(rf"^{re.escape(stem)}(\d+)$", listing, re.MULTILINE)
        return [posixpath.join(self._site.directory, stem + pid) for pid in pids if has_ended(pid)]

    def _backend(self, shell: Shell, link: Link | None, root: str) -> Backend:
        link = link or self._link(self._login, NO_HOST)  # which is never opened
        return access.backend(self._site, shell, access.rendezvous(self._site, link, link, root), root)

    def _is_proven(self, node_type: NodeType) -> bool:
        """The nodes of version 0.1.0 have no self-test, but an upgrade should not be held up by what they run with."""
        agents = self._status.statistics.agents
        is_old = RELEASE_AGENT.version in agents or (self._status.nodes_alive and not agents)
        return bool(is_old) or proofs.exists(self._bridge, self._site, node_type)

    def _quota(self, shell: Shell) -> Finding:
        disk = disk_usage(self._site, shell, self._site.directory)
        if disk.problem:
            return Finding(FAILED, "quota", f"{disk.problem}. Correct {self._prefix}QUOTA_COMMAND")
        limit = f"{disk.limit_bytes / 2**30:.1f} GB" if disk.limit_bytes else "no limit"
        return Finding(GOOD, "quota", f"{(disk.used_bytes or 0) / 2**30:.1f} GB are used, of {limit}")

    def _directory(self, shell: Shell, link: Link | None, is_repeat: bool = False) -> Finding:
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
            if isinstance(error, FileNotFoundError) and not is_repeat:  # A purge may have taken the empty folder.
                files.close()
                return self._directory(shell, link, is_repeat=True)
            return Finding(FAILED, "directory", sentences(f"cannot pass a file through {way}: {error}", advice))
        return Finding(GOOD, "directory", f"{site.directory}, through {way}")

    def _python(self, shell: Shell, node_type: NodeType) -> Finding:
        """A node cannot be tried without an allocation, so Python is tried on the login host."""
        done = shell.run([node_type.python, "-V"])
        found = re.search(r"Python (\d+)\.(\d+)\S*", done.stdout + done.stderr)
        if found and (int(found[1]), int(found[2])) >= _OLDEST_PYTHON:
            return Finding(GOOD, "python", f"{node_type.python} is {found[0]} on the login host")
        output = found[0] if found else " ".join((done.stderr or done.stdout).split())[-200:]
        text = f"{self._site.knob_name(node_type, 'PYTHON')} = {node_type.python!r} gives {output!r} on the login host"
        if node_type.prologue:  # It is written for a job, so it is not run on a login host.
            return Finding(DOUBTFUL, "python", f"{text}: the nodes will look for it after the PROLOGUE too")
        alive = any(held.nodes_alive for held in self._status.allocations if held.node_type == node_type.id)
        alike = node_type.node_arch.lower() in shell.run(["uname", "-sm"]).stdout.split()
        wrong = alike and not alive and bool(found or done.returncode in _NOT_A_PROGRAM)
        advice = "set it to the full path of Python {}.{} or newer, or load one in SETUP, unless the nodes have that"
        return Finding(
            FAILED if wrong else DOUBTFUL, "python", f"{text}: {advice.format(*_OLDEST_PYTHON)}", is_guess=True
        )

    def _storage(self) -> Iterator[Finding]:
        staging = self._site.staging
        if staging.storage and staging.transfer_hosts:
            yield from self._ssh("storage", access.transfer_login(self._site, self._login), "TRANSFER_HOSTS")
        for host, login in access.storage_logins(self._bridge, self._site).items():
            link = self._link(login, host)
            folders = dict.fromkeys(prefix.fixed_url for prefix in staging.storage)
            for prefix in (prefix for prefix in folders if urls.parse(prefix).endpoint == host):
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
        yield from grid_storage.findings(self._site)

    def _services(self) -> Iterator[Finding]:
        if names := self._site.services.names:
            problems = [f"{self._prefix}{knob}: {problem}" for knob, problem in checks.problems(self._site.services)]
            yield from verdicts("services", problems, f"the bridge has its part of {', '.join(names)}")
            yield from running.services(self._site, self._status)

    def _link(self, login: Login, host: str) -> Link:
        return self._opened.enter_context(logins.link(login, host, next(self._numbers)))

    def _unreachable(self, subject: str, error: LinkDown, hosts: str, key: str, known_hosts: str) -> Finding:
        advice = logins.advice(str(error), self._prefix, hosts, key, known_hosts)
        return Finding(FAILED, subject, sentences(str(error), advice))
