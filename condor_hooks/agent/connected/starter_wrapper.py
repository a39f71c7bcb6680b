"""The STARTER of a connected node. It runs the real starter inside the job's confinement, and stays outside.

An unprivileged starter acts for its job with all the account's rights. It follows the job's links and absolute
names, and runs the job's plugins, scripts and shells. Confined with the job, it can reach no more than the job can.
What it must keep from the job is its memory, which holds the keys of its sessions.
"""

import contextlib
import logging
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from typing import List, Optional, Set

from condor_hooks.agent import processes
from condor_hooks.agent.connected import setup
from condor_hooks.agent.connected.claim import Claim, admits, note_failure
from condor_hooks.agent.connected.starter_folder import StarterFolder
from condor_hooks.agent.errors import NodeError
from condor_hooks.agent.isolation.choice import MECHANISMS, OF_A_POD
from condor_hooks.agent.isolation.confinement import Command, Confinement, Room, Unconfined
from condor_hooks.agent.isolation.view import WHOLE_NODE
from condor_hooks.agent.limits import cores
from condor_hooks.agent.pipe import readable
from condor_hooks.common.files import read_end, remove_tree, write_atomically
from condor_hooks.common.text import bytes_of

_PASSED_ON = (signal.SIGTERM, signal.SIGQUIT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_EXCEPTION = 4  # The exit code of an HTCondor daemon that fails.
_TICK = 2.0


def main(arguments: List[str]) -> None:
    inherited = [number for number in map(int, os.listdir("/proc/self/fd")) if number > 2 and _is_open(number)]
    node, *arguments = arguments
    logging.basicConfig(filename=node + "/log/StarterWrapperLog", format="%(asctime)s (pid:%(process)d) %(message)s")
    try:
        code = StarterWrapper(node).run(arguments, inherited)
    except Exception as error:
        logging.exception("the starter cannot run")
        note_failure(node, str(error))
        code = _EXCEPTION
    sys.exit(code)


class StarterWrapper:
    def __init__(self, node: str) -> None:
        self._node, self._settings = node, setup.read(node)
        self._signals, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(writer)
        for number in (*_PASSED_ON, signal.SIGINT, signal.SIGCHLD):
            signal.signal(number, lambda *_: None)
        self._claim: Optional[Claim] = None

    def run(self, arguments: List[str], inherited: List[int]) -> int:
        """Returns the starter's exit code."""
        processes.adopt_orphans()
        execute = os.environ.get("_CONDOR_EXECUTE")  # It is not set when the startd asks what its starter can do.
        name = ("dir_%d" if execute else "query_%d") % os.getpid()
        with contextlib.ExitStack() as stack:
            path = os.path.join(execute or self._node, name)
            stack.callback(remove_tree, path)
            folder = StarterFolder(self._node, self._settings, path)
            stack.callback(self._finish, folder)
            confinement = confine(self._node, self._settings, folder, stack)
            command = Command(
                [folder.program, *_with_own_name(arguments)], folder.environment(), folder.writable, inherited
            )
            if not execute:
                return _describe(confinement, command)
            # Like the startd, we leave it to the starter to unblock its signals once it can handle them.
            signal.pthread_sigmask(signal.SIG_SETMASK, _PASSED_ON)
            with cores.running_on(_own_cpus(self._settings)):
                starter = confinement.start(command, [subprocess.DEVNULL] * 3)
            signal.pthread_sigmask(signal.SIG_SETMASK, ())
            for number in inherited:  # The shadow and the startd must notice when the starter closes them.
                os.close(number)
            return self._supervise(folder, starter)

    def _supervise(self, folder: StarterFolder, starter: int) -> int:
        is_vacating = False
        while True:
            for pid, status in iter(lambda: os.waitpid(-1, os.WNOHANG), (0, 0)):
                if pid == starter:
                    return os.WEXITSTATUS(status) if os.WIFEXITED(status) else _EXCEPTION
            claim = self._claim
            ready = readable([self._signals, folder.events, *([claim.samples] if claim else [])], _TICK)
            for number in os.read(self._signals, 4096) if self._signals in ready else b"":
                if number in _PASSED_ON:
                    os.kill(starter, number)
                is_vacating |= number == signal.SIGTERM
            events = folder.read_events()
            if claim is None and events and not admits(self._node, self._settings, folder):
                folder.answer("The pod has begun to serve another user")
            elif claim is None and events:
                self._claim = self._begin(folder)
            elif claim is not None:
                claim.follow(events)
                if is_vacating:
                    claim.hasten_vacating()
                if time.monotonic() >= claim.evict_at:
                    claim.evict_at = float("inf")
                    os.kill(starter, signal.SIGQUIT)

    def _begin(self, folder: StarterFolder) -> Claim:
        """The prepare hook is waiting, so the starter has its job, and nothing of the job's has run."""
        table = processes.ProcessTable()
        own = {process.pid for process in table.job(os.getpid())}
        starters = [pid for pid in own if _status(pid, "Name") == "condor_starter"]
        own -= {process.pid for pid in starters for process in table.descendants(pid)}
        if self._settings.confinement != Unconfined.NAME and not (starters and all(map(_is_closed, starters))):
            raise NodeError("A job could read its starter's memory, as it can if fs.suid_dumpable is 1")
        claim = Claim(self._node, self._settings, folder, _own_cpus(self._settings), own, starters)
        folder.answer()
        return claim

    def _finish(self, folder: StarterFolder) -> None:
        """No process of the job is left."""
        if self._claim is not None:
            self._claim.close(folder.read_events())
        name, text = folder.log()
        if name:
            with contextlib.suppress(OSError):
                write_atomically(os.path.join(self._node, "log", name), [bytes_of(text)])


def confine(node: str, settings: setup.Setup, folder: StarterFolder, stack: contextlib.ExitStack) -> Confinement:
    """It lasts as long as the stack, which then also kills all descendants."""
    mechanism = {known.NAME: known for known in (*MECHANISMS, *OF_A_POD, Unconfined)}[settings.confinement]
    view = WHOLE_NODE if mechanism is Unconfined else folder.view()
    own = tempfile.mkdtemp(dir=node)
    stack.callback(remove_tree, own)
    stack.callback(processes.kill_descendants)
    confinement = mechanism(Room(view, own, settings.memory_mb, settings.container_runtime))
    stack.callback(confinement.close)
    return confinement


def _describe(confinement: Confinement, command: Command) -> int:
    """The starter tries things such as Apptainer, so the slot advertises what works inside the confinement."""
    reader, writer = os.pipe()
    starter = confinement.start(command, [subprocess.DEVNULL, writer, subprocess.DEVNULL])
    os.close(writer)
    with open(reader, "rb") as ad:
        # Common input files would lie in another starter's folder.
        sys.stdout.buffer.writelines(line for line in ad if not line.startswith(b"HasCommonFilesTransfer"))
    return _EXCEPTION if os.waitpid(starter, 0)[1] else 0


def _with_own_name(arguments: List[str]) -> List[str]:
    """A starter names its hooks' sockets after its local name and its pid, and confined starters have the same pid."""
    if arguments[:1] != ["-f"]:
        return arguments
    rest = arguments[3:] if arguments[1] == "-local-name" else arguments[1:]
    return ["-f", "-local-name", "starter_" + os.urandom(8).hex(), *rest]


def _own_cpus(settings: setup.Setup) -> Set[int]:
    cpus = sorted(os.sched_getaffinity(0))
    if settings.is_pod:  # It has a share of the host's time. All pods of a host would crowd onto its first cores.
        return set(cpus)
    assigned = re.findall("[0-9]+", os.environ.get("_CONDOR_STARTD_ASSIGNED_AFFINITY", ""))
    return {cpus[int(number) % len(cpus)] for number in assigned} or set(cpus)


def _is_closed(pid: int) -> bool:
    """Whether the account can neither read that process's memory, nor have a handler of SIGSEGV open it."""
    handles_sigsegv = int(_status(pid, "SigCgt"), 16) >> (signal.SIGSEGV - 1) & 1
    return os.stat("/proc/%d/mem" % pid).st_uid != os.getuid() and not handles_sigsegv


def _status(pid: int, field: str) -> str:
    return "".join(re.findall(r"(?m)^%s:\t(.*)$" % field, read_end("/proc/%d/status" % pid)))


def _is_open(descriptor: int) -> bool:
    return os.path.exists("/proc/self/fd/%d" % descriptor)
