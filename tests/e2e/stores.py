"""The storage host, as the jobs of one kind of slot use it."""

import contextlib
import secrets

from levers import extra_file

from condor_hooks.testbed.host import wait_for
from condor_hooks.testbed.pool import HELD, ORDINARY

NAMES = ["with space", "quo'te", 'dou"ble', "$(touch pwned)", "st*r", "-rf", "naïve-名前", "%41?x#y", "back\\slash"]
SESSIONS = "^sshd-session: (alice|dropbox)"
BIG = 100 << 20


class Storage:
    """A fresh folder on the storage host, through an account with a shell or one that has only SFTP."""

    def __init__(self, pool, user, site):
        self.pool, self.host, self.user, self.site = pool, pool.rig["storage"], user, site
        self._sender = pool.ap if site == ORDINARY else pool.bridge
        self._configured = False
        self.path = f"/data/{secrets.token_hex(4)}"
        self.url, self.folder = f"scp://{user}@storage{self.path}", self.host.path(self.path)

    def submit(self, script, commands, **options):
        return self.pool.submit(script, commands, site=self.site, **options)

    def put(self, script):
        self.host.shell(f"mkdir -p {self.path}; cd {self.path}; {script}", user=self.user)

    def files(self):
        return {str(path.relative_to(self.folder)): path for path in self.folder.rglob("*") if path.is_file()}

    def texts(self):
        return {name: path.read_text() for name, path in self.files().items()}

    def send(self, script, name, commands="", **options):
        commands += f'\ntransfer_output_files = x\ntransfer_output_remaps = "x = {self.url}/{name}"'
        return self.submit(script, commands, **options)

    def send_big(self):
        return self.send(f"head -c {BIG} /dev/urandom >x; cksum <x", "big")

    def partial(self, size):
        def grown():
            with contextlib.suppress(FileNotFoundError):
                return [path for path in self.folder.glob(".*.partial") if path.stat().st_size >= size]
            return []

        return wait_for("a partial file", grown, every=0.02)[0]

    def has_big(self, job):
        job.wait()
        return [*self.files()] == ["big"] and self.host.shell(f"cksum <{self.path}/big") == job.read()

    @contextlib.contextmanager
    def slow(self):
        """About 25 MB/s towards the server. Yields a count of the bytes since."""

        def total():
            return int(self.host.run("cat", "/sys/class/net/site/statistics/rx_bytes"))

        before = total()
        self._sender.shell("tc qdisc add dev site root tbf rate 200mbit burst 1mb latency 200ms")
        try:
            yield lambda: total() - before
        finally:
            self._sender.shell("tc qdisc del dev site root")

    def knobs(self, **knobs):
        """The plugin's, or their counterparts on the bridge."""
        if self.site == ORDINARY:
            text = "".join(f"CONDOR_HOOKS_SCP_{name} = {value}\n" for name, value in knobs.items())
            return extra_file(self.pool.ap, "/etc/condor/config.d/99-scp.conf", text, 0o644)
        self.configure(
            **{name.replace("CHECKSUM", "STORAGE_CHECKSUM"): knobs[name] for name in knobs.keys() - {"STREAMS"}}
        )
        return contextlib.nullcontext()

    def configure(self, **knobs):
        self._configured = True
        self.pool.configure(**knobs)

    def clear(self):
        self.pool.ap.attempt("condor_rm", "-all")
        wait_for("an empty queue", lambda: not self.pool.ap.run("condor_q", "-all", "-af", "ClusterId"))
        # After a failed upload, a starter of HTCondor 23 stays until its startd gives up on it.
        self.pool.bridge.kill("QUIT", self.pool.bridge.pids("^condor_starter"))
        self.host.run("rm", "-rf", self.path)
        if self._configured:
            self.pool.configure()


def held(job, code):
    job.wait(HELD)
    ad = job.held()
    assert ad["HoldReasonCode"] == code and "\n" not in ad["HoldReason"] and ad["NumShadowStarts"] == 1
    return ad["HoldReason"]
