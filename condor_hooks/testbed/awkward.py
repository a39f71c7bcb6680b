"""The profile `centre`, which makes a running rig's supercomputer as awkward as a real one."""

from __future__ import annotations

from collections.abc import Callable

from condor_hooks.common.errors import Error
from condor_hooks.testbed import conda
from condor_hooks.testbed.boot import CONNECTED_NODE, FILES, NODES
from condor_hooks.testbed.host import wait_for
from condor_hooks.testbed.rig import Rig, apps

SITE_FILE = "/etc/condor/config.d/92-centre.conf"
_HOSTS = (*NODES, CONNECTED_NODE, "login")  # The login host comes last, and has Slurm read its files again.


def is_on(rig: Rig) -> bool:
    return rig["login"].path("/run/purge.pid").exists()


def switch(rig: Rig, on: bool) -> None:
    """The caller reconfigures the bridge, whose links then meet the new sshd."""
    if on == is_on(rig):
        return
    for name in _HOSTS:
        rig[name].run("bash", "/opt/testbed/centre.sh", "on" if on else "off", str(apps() / "apptainer/bin"))
    login = rig["login"]
    wait_for(
        "Slurm", lambda: ("= lua" in (shown := login.attempt("scontrol", "show", "config").stdout)) == on and shown
    )
    wait_for("sshd", lambda: login.run("ss", "-Hltn", "sport = 22"))
    if on:
        rig["bridge"].write(SITE_FILE, (FILES / "centre.conf").read_text())
    else:
        rig["bridge"].path(SITE_FILE).unlink(missing_ok=True)


def start(rig: Rig, progress: Callable[[str], None]) -> None:
    """For `testbed up`."""
    progress("Giving the supercomputer a centre's habits")
    try:
        conda.install("apptainer", "apptainer")
    except Error as error:
        progress(f"There will be no module apptainer, because {error}")
    switch(rig, True)
    rig["bridge"].run("condor_reconfig")
