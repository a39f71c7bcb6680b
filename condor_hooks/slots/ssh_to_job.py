"""What a slot's starters need for condor_ssh_to_job. The bridge's sshd ends the connection, and the node runs all."""

from __future__ import annotations

import contextlib
import os
import shlex
import shutil
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

from condor_hooks.common.files import write_atomically
from condor_hooks.provision.slot import NOT_INTERACTIVE

NO_SESSIONS = f"START = $(START) && {NOT_INTERACTIVE}\n"
_SETUP = "condor_ssh_to_job_sshd_setup"
_FILES = {
    target: (resources.files("condor_hooks.hook") / name).read_text()
    for name, target in {
        "sshd_setup.sh": f"libexec/{_SETUP}",
        "sshd.sh": "sshd.sh",
        "session.sh": "session.sh",
        "sshd.conf": "sshd.conf",
    }.items()
}
_ENABLED = (resources.files("condor_hooks.slots") / "ssh_to_job.conf").read_text()


@dataclass(frozen=True)
class SshServer:
    program: str
    getpwnam: str  # HTCondor's library that makes up an account
    libexec: str
    policy: str  # the bridge's own ENABLE_SSH_TO_JOB

    @classmethod
    def of(cls, knobs: Mapping[str, str]) -> SshServer | None:
        """None if the bridge lacks a part, or allows no sessions."""
        program, policy = knobs.get("SSH_TO_JOB_SSHD") or "/usr/sbin/sshd", knobs.get("ENABLE_SSH_TO_JOB") or "true"
        lib, libexec = knobs.get("LIB", ""), knobs.get("LIBEXEC", "")
        libraries = (os.path.join(folder, "libgetpwnam.so") for folder in (lib, os.path.dirname(lib), "/usr/lib"))
        library = next(filter(os.path.isfile, libraries), "")
        is_whole = library and libexec and shutil.which(program) and shutil.which("ssh-keygen", path="/usr/bin:/bin")
        return cls(program, library, libexec, policy) if is_whole and policy.lower() != "false" else None

    def configuration(self) -> str:
        return f"ENABLE_SSH_TO_JOB = {self.policy}\n{_ENABLED}"

    def write_files(self, folder: Path, socket: Path) -> None:
        """The starter finds its setup script only in LIBEXEC, so the slot has a copy of that folder, made of links."""
        (folder / "libexec").mkdir(exist_ok=True)
        for name in {*os.listdir(self.libexec)} - {_SETUP}:
            with contextlib.suppress(FileExistsError):
                os.symlink(os.path.join(self.libexec, name), folder / "libexec" / name)
        places = {"node": folder, "python": sys.executable, "socket": socket}
        for name, text in _FILES.items():
            for mark, path in {**places, "sshd": self.program, "getpwnam": self.getpwnam}.items():
                text = text.replace(f"@{mark}@", shlex.quote(str(path)))
            write_atomically(str(folder / name), [text.encode()], 0o755)
