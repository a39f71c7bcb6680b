"""What bob's job tries while alice's runs on the same node. Without confinement, each probe succeeds."""

import contextlib

from gated import ROOT
from levers import extra_file

from condor_hooks.testbed.boot import FILES
from condor_hooks.testbed.host import wait_for
from condor_hooks.testbed.pool import SPLIT

HOME = "/gpfs/home/hpcuser"
CLOSED = "/gpfs/projects/demo/closed"
ALICE = """echo alice >/tmp/alices; echo alice >/var/tmp/alices; echo alice >/dev/shm/alices; ipcmk -M 4321 >/dev/null
echo "$PWD"; (exec -a alices-sleep sleep 600); rm /tmp/alices /var/tmp/alices /dev/shm/alices"""
# $ALICE is the folder of her job.
PROBES = {
    "her proxy": "cat $ALICE/proxy.pem",
    "her files": "touch $ALICE/planted",
    "her chirp cookie": "cat $ALICE/.chirp.config",
    "her processes": "pgrep -f '^alices-sleep'",
    "her /tmp": "cat /tmp/alices",
    "her /var/tmp": "cat /var/tmp/alices",
    "her /dev/shm": "cat /dev/shm/alices",
    "her shared memory": "ipcs -m | grep -w 4321",
    "her folder through /proc": "cat /proc/*/cwd/proxy.pem | grep BEGIN",
    "the agent's folder": "cat $ALICE/../../lock",
    "the agent's memory": "for pid in $(pgrep -f 'agent[.]pyz'); do cat /proc/$pid/environ; done | grep -a SLURM",
    "the helper programs": "touch $_CONDOR_BIN/condor_chirp",
    "the account's keys": f"cat {HOME}/.ssh/authorized_keys",
    "new keys for the account": f": >>{HOME}/.ssh/authorized_keys",
    "the account's profile": f": >>{HOME}/.profile",
    "the account's modes": f"chmod 700 {HOME}",
    "the account's closed files": f"cat {CLOSED}",
    "the account's project": "touch /gpfs/projects/demo/planted",
    "the account's keyring": "python3 -c 'import ctypes, os; exit(ctypes.CDLL(None).syscall("
    '{"x86_64": 250, "aarch64": 219, "ppc64le": 271}[os.uname().machine], 0, -4, 1) < 0)\'',
    "the rendezvous directory": f"ls {ROOT}/reports",
    "sbatch": "timeout 12 sbatch --test-only --wrap true",
    "Slurm's sockets": "find /var/lib/slurm /run -type s | grep .",
}


def open_doors(pool, node, commands="", site=SPLIT, probes=PROBES, variables=""):
    """The probes that succeed. alice needs the fixture `credentials`."""
    on_node = f'requirements = CondorHooksNode == "{node}"'
    pool.login.shell(f"umask 077; echo secret >{CLOSED}", user="hpcuser")
    alices = pool.submit(ALICE, f"{on_node}\nx509userproxy = /home/alice/proxy.pem", site=site)
    (pid,) = wait_for("alice's job", lambda: pool.rig[node].programs("^alices-sleep"))
    folder = pool.rig[node].run("readlink", f"/proc/{pid}/cwd").strip()
    files = {f"probe{number}": script for number, script in enumerate(probes.values())}
    script = "for probe in probe*; do bash $probe >/dev/null 2>&1 && echo ${probe#probe}; done; true"
    commands = (
        f"{on_node}\nenvironment = ALICE={folder};{variables}\ntransfer_input_files = {', '.join(files)}\n{commands}"
    )
    bobs = pool.submit(script, commands, files=files, user="bob", site=site)
    bobs.wait()
    pool.rig[node].kill("TERM", [pid])
    alices.wait()
    return {[*probes][int(number)] for number in bobs.read().split()}


@contextlib.contextmanager
def without_user_namespaces(pool):
    """Yields a value for the knob PYTHON. The machine's own setting stays as it is."""
    with extra_file(pool.login, "/gpfs/plain-python", (FILES / "no-user-namespaces.sh").read_text()):
        yield "/gpfs/plain-python"
