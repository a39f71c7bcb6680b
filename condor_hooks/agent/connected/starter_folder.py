"""One starter's folder, and the view and the environment in which that starter runs.

The folder has the name under which the startd knows it, so the startd removes it even if the wrapper is killed.
The job can read it, and can write only to `starter`, `tmp` and `var_tmp` in it.
"""

import contextlib
import os
import re
import sys
from typing import Dict, List, Tuple

from condor_hooks.agent.connected import setup
from condor_hooks.agent.isolation.namespaces import Namespaces
from condor_hooks.agent.isolation.view import View, is_within
from condor_hooks.agent.isolation.visibility import TEMPORARY, ViewBuilder
from condor_hooks.common.files import read_end

# The node's folder, for a confined starter. Its real path may lead through the job's own /tmp, where the job could
# supply the configuration, tokens and signing keys that the starter reads.
_NODE = "/.condor-hooks/node"
# A release's folder may also hold the keys of a personal pool.
_OF_A_RELEASE = ("bin", "sbin", "lib", "lib64", "libexec", "share", "include")
_NEEDED = re.compile(r"(?i)(PATH|LD_LIBRARY_PATH|LANG|LC_\w+|TZ|\w+_PROXY|SSL_CERT_\w+|X509_CERT_DIR)\Z")
_LOG, _KEPT_LOG = re.compile(r"StarterLog\.slot1_[0-9]{1,3}\Z"), 1 << 16
_WITHHELD = re.compile(r"(?i)(X509_USER_PROXY|CONDOR_PROCD_\w+|_CONDOR_\w+_AFFINITY)\Z")


class StarterFolder:
    def __init__(self, node: str, settings: setup.Setup, path: str) -> None:
        self._node, self._settings, self.path = node, settings, path
        self.writable = os.path.join(path, "starter")
        self.temporary = {place: os.path.join(path, place[1:].replace("/", "_")) for place in TEMPORARY}
        for folder in (path, self.writable, self.writable + "/execute", path + "/htcondor", *self.temporary.values()):
            os.mkdir(folder, 0o700)
        self.events, self._answers = open_fifo(path + "/events"), open_fifo(path + "/answers")
        setup.write_script(path + "/prepare", [node + "/bin/prepare.sh", path, settings.site_hook])
        site_wrapper = [settings.site_wrapper] if settings.site_wrapper else []
        job_wrapper = setup.python(node + "/bin/job_wrapper.py", path, *site_wrapper)
        setup.write_script(path + "/job_wrapper", job_wrapper, setup.python_libraries())

    def view(self) -> View:
        node, settings = self._node, self._settings
        private = [*settings.private, os.path.dirname(self.path)]
        builder = ViewBuilder(private, settings.closed)
        for place, folder in self.temporary.items():
            builder.add(folder, place, writable=True)
        builder.add_binds(settings.binds, at_targets=True)
        software = [os.path.join(settings.release, name) for name in _OF_A_RELEASE]
        software += [settings.site_hook, settings.site_wrapper, *os.environ.get("LD_LIBRARY_PATH", "").split(":")]
        for path in filter(os.path.isabs, software):
            if not any(is_within(os.path.realpath(own), os.path.realpath(path)) for own in private if own):
                builder.add_software(path)
        for program in (sys.executable, settings.container_runtime):
            builder.add_program(program)
        for name in ("/bin", "/address", "/condor_config"):
            builder.add(node + name, _NODE + name)
        for path in (node + "/bin", self.path):
            builder.add(path)
        if settings.confinement == Namespaces.NAME:
            builder.add(node + "/group", "/etc/group")
        if not settings.has_mounts:  # Only a read-only mount leaves a pipe open for writing.
            builder.add(self.path + "/events", writable=True)
        builder.add(self.writable, writable=True)
        # In the place of the original, from which it finds its libraries.
        builder.add(node + "/bin/sbin/condor_starter", self.program)
        return builder.view()

    @property
    def program(self) -> str:
        return os.path.realpath(self._settings.release + "/sbin/condor_starter")

    def environment(self) -> Dict[str, str]:
        """The starter hands it to the job's own transfer plugins, so it lacks the variables of the account."""
        settings = self._settings
        environment = {
            name: value
            for name, value in os.environ.items()
            if (_NEEDED.match(name) or settings.account_environment.get(name) != value) and not _WITHHELD.match(name)
        }
        if "CONDOR_INHERIT" in environment:  # It begins with the parent's pid, and a starter quits if that is absent.
            environment["CONDOR_INHERIT"] = re.sub("^[0-9]+", "1", environment["CONDOR_INHERIT"])
        knobs = {
            "LOG": "",  # With one, the starter would answer a SIGSEGV by opening its memory for a core dump.
            "STARTER_LOG": self.writable + "/StarterLog",
            "STARTER_STATS_LOG": self.writable + "/XferStatsLog",
            "FILE_TRANSFER_STATS_LOG": self.writable + "/transfer_history",
            "PROCD_LOG": "",
            "STARTER_KILL_CHILDREN_ON_EXIT": "false",  # It has a procd of its own, which it stops in good order.
            "LOCK": self.writable,
            "RUN": self.writable,
            "EXECUTE": self.writable + "/execute",
            "USER_JOB_WRAPPER": self.path + "/job_wrapper",
            "STARTER_JOB_HOOK_KEYWORD": settings.hook_keyword,
            settings.hook_keyword + "_HOOK_PREPARE_JOB_BEFORE_TRANSFER": self.path + "/prepare",
        }
        if settings.has_mounts:
            environment["CONDOR_CONFIG"], knobs["CONDOR_HOOKS_NODE_DIR"] = _NODE + "/condor_config", _NODE
        for prefix in ("_CONDOR_", "_CONDOR_STARTER."):  # A file's STARTER.KNOB outranks a plain variable.
            environment.update((prefix + name, value) for name, value in knobs.items())
        return environment

    def read(self, name: str, limit: int = 1 << 26) -> str:
        """The end of a file that the starter has written, or nothing. The job may have put a link in its place."""
        with contextlib.suppress(OSError):
            pinned = os.open(os.path.join(self.writable, name), os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
            try:
                return read_end("/proc/self/fd/%d" % pinned, limit)
            finally:
                os.close(pinned)
        return ""

    def log(self) -> Tuple[str, str]:
        """The name and the end of the starter's log. Both are empty if it has written none."""
        with contextlib.suppress(OSError):
            for name in filter(_LOG.match, os.listdir(self.writable)):
                return name, self.read(name, _KEPT_LOG)
        return "", ""

    def read_events(self) -> List[str]:
        """Each is a line. Once the job has begun, it can send whatever it likes."""
        return os.fsdecode(read_waiting(self.events)).split("\n")[:-1]

    def answer(self, refusal: str = "") -> None:
        """Let the prepare hook or the job's wrapper go on. With a refusal, the hook sends the job back."""
        with contextlib.suppress(BlockingIOError):
            os.write(self._answers, refusal.encode() + b"\n")


def open_fifo(path: str) -> int:
    os.mkfifo(path, 0o600)
    return os.open(path, os.O_RDWR | os.O_NONBLOCK)


def read_waiting(fifo: int) -> bytes:
    try:
        return os.read(fifo, 1 << 16)
    except BlockingIOError:
        return b""
