"""Runs where the startd will, after the site's prologue. It finds out how to confine jobs, and becomes the startd."""

import os
import re
import secrets
import shutil
import subprocess
import sys
from typing import List

from condor_hooks.agent import processes
from condor_hooks.agent.connected import setup
from condor_hooks.agent.context import bundled
from condor_hooks.agent.isolation import account, choice
from condor_hooks.agent.streams import sessions
from condor_hooks.common.files import read_end, write_atomically
from condor_hooks.common.text import bytes_of, quoted
from condor_hooks.protocol.stream import SFTP

_START_TIME = 300


def main(arguments: List[str]) -> None:
    node, release = arguments
    libexec = use_configuration(node, release)
    try:
        _install_programs(node, release)
        _prepare_sessions(node)
        _complete_setup(node, release)
        if setup.read(node).self_test is not None:
            subprocess.Popen(
                setup.python(node + "/lib", "connected.trial", node), preexec_fn=processes.quit_with_parent
            )
        _start_shared_port(node, libexec)
        write_atomically(node + "/pid", [b"%d" % os.getpid()])
        os.execv(release + "/sbin/condor_startd", [release + "/sbin/condor_startd", "-f"])
    except OSError as error:
        sys.exit("the startd cannot be started: %s" % error)


def use_configuration(folder: str, release: str) -> str:
    """Have HTCondor's programs read this folder's, and return their LIBEXEC."""
    libexec = next(filter(os.path.isdir, (release + "/libexec/condor", release + "/libexec")), release + "/libexec")
    os.environ.update(CONDOR_CONFIG=folder + "/condor_config", _condor_RELEASE_DIR=release, _condor_LIBEXEC=libexec)
    return libexec


def _install_programs(node: str, release: str) -> None:
    setup.write_script(node + "/bin/starter", setup.python(node + "/lib", "connected.starter_wrapper", node))
    # If the batch system's SIGTERM ended a procd, the starters would die without a word to their shadows.
    setup.write_script(node + "/bin/procd", [release + "/sbin/condor_procd"], 'trap "" TERM')
    # The kernel lets no process of the same uid trace, or read the memory of, a program that the uid cannot read.
    os.mkdir(node + "/bin/sbin")
    os.chmod(shutil.copy(release + "/sbin/condor_starter", node + "/bin/sbin"), 0o111)
    for name in ("lib", "lib64"):  # Without mounts the copy runs from here, and seeks its libraries beside its folder.
        os.symlink(os.path.join(release, name), os.path.join(node, "bin", name))


def _prepare_sessions(node: str) -> None:
    """For condor_ssh_to_job. sshd insists on giving a terminal to the group tty if it finds one, and no job can."""
    sftp = setup.write_script(node + "/bin/sftp-server", setup.python(sessions.install(node + "/bin"), SFTP))
    write_atomically(
        node + "/bin/sshd.conf", [bundled("connected/sshd.conf"), os.fsencode("Subsystem sftp %s\n" % sftp)]
    )
    write_atomically(node + "/group", [bytes_of(re.sub(r"(?m)^tty:.*\n", "", read_end("/etc/group", 1 << 26)))], 0o644)


def _complete_setup(node: str, release: str) -> None:
    def knob(name: str) -> str:
        argv = [release + "/bin/condor_config_val", "-subsystem", "STARTER", name]
        done = subprocess.run(argv, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, check=False)
        return "" if done.returncode else os.fsdecode(done.stdout).strip()

    given = setup.read(node)
    processes.adopt_orphans()
    mechanisms = choice.OF_A_POD if given.is_pod else choice.MECHANISMS
    mechanism, problem = choice.choose(node, given.private, given.container_runtime, mechanisms)
    processes.adopt_orphans(False)  # The startd would inherit that.
    with open(node + "/condor_config", "a") as configuration:
        configuration.write("CondorHooksConfinement = %s\n" % quoted(mechanism.NAME))
    keyword = knob("STARTER_JOB_HOOK_KEYWORD") or knob("STARTER_DEFAULT_JOB_HOOK_KEYWORD")
    found = given._replace(
        confinement=mechanism.NAME,
        confinement_problem=problem,
        closed=account.closed_paths(),
        release=release,
        hook_keyword=keyword or "CONNECTED",
        site_hook=knob(keyword + "_HOOK_PREPARE_JOB_BEFORE_TRANSFER") if keyword else "",
        site_wrapper=knob("USER_JOB_WRAPPER"),
    )
    setup.write(node, found)


def _start_shared_port(node: str, libexec: str) -> None:
    """It registers with CCB for the startd and all starters, so that no starter needs the token."""
    os.environ["CONDOR_PRIVATE_SHARED_PORT_COOKIE"] = secrets.token_hex(16)  # As condor_master would.
    daemon = subprocess.Popen([libexec + "/condor_shared_port", "-f"], preexec_fn=processes.quit_with_parent)
    write_atomically(node + "/shared_port_pid", [b"%d" % daemon.pid])
    if not processes.wait_for_file(node + "/address/shared_port_ad", daemon, _START_TIME):
        raise OSError("condor_shared_port did not start")
