"""A site's transfer worker and sweeper without a daemon, against a real sshd."""

import collections
import random
import secrets

from condor_hooks.bridge.file_owners import FileOwners
from condor_hooks.common import disk
from condor_hooks.common.errors import StoreError
from condor_hooks.condor import knobs
from condor_hooks.data.grid.sessions import GridSessions
from condor_hooks.data.input_cache import InputCache
from condor_hooks.data.kept_output import KeptOutput, Run
from condor_hooks.data.owners import Owner
from condor_hooks.data.sessions import EndpointPool
from condor_hooks.data.settings import TransferSettings
from condor_hooks.data.storage.base import endpoint_for
from condor_hooks.data.sweeper import Sweeper
from condor_hooks.data.transfer_queue import TransferQueue
from condor_hooks.data.turns import TransferContext
from condor_hooks.data.worker import TransferWorker
from condor_hooks.protocol import layout
from condor_hooks.protocol.messages import OutputFile, TransferRequest
from condor_hooks.ssh.link import LocalShell
from condor_hooks.ssh.login import Access, Login

DATA = random.Random(1).randbytes(1_000_000)
ATTEMPT = "a" * 24
ALICE, BOB = (Owner(f"{name}@example.org", name) for name in ("alice", "bob"))


class Table(collections.UserDict):
    """Takes `room` more changes, and then fails."""

    room = float("inf")

    def __setitem__(self, key, record):
        self._spend()
        super().__setitem__(key, record)

    def __delitem__(self, key):
        self._spend()
        super().__delitem__(key)

    def _spend(self):
        if self.room <= 0:
            raise StoreError("the disk is full")
        self.room -= 1


class Site:
    """The test takes the place of the worker's and the sweeper's loops, and moves the clock.

    In `storage`, URL stands for that of the storage folder. Two sites with one folder share storage and records.
    """

    def __init__(self, sshd, folder, sockets, storage="URL", **more):
        self.now, self.told, self.held = 0.0, [], set()
        self.root, self.storage = folder / "shared", folder / "storage"
        self.area, self.url = self.root / layout.STAGE, f"scp://{sshd.host}{self.storage}"
        self.area.mkdir(parents=True, exist_ok=True)
        self.storage.mkdir(exist_ok=True)
        given = {"T_STORAGE": storage.replace("URL", self.url), "T_MIN_FREE_SPACE": "1MB", "T_MAX_INPUT_SIZE": "2MB"}
        given.update({f"T_{name}": str(value) for name, value in more.items()})
        settings = knobs.load_alone(TransferSettings, "T_", given)
        self.totals, self.kept, self.partials = Table(), Table(), Table()
        self.queue = TransferQueue(settings, self.totals, lambda: self.now)
        login = Login(Access("T", [sshd.host], sshd.options, 30), sockets)
        hpc, storage = (EndpointPool(endpoint_for("scp", name, login, 5), 2) for name in ("hpc", "storage"))
        cache = InputCache(settings, self.kept, lambda: self.now)
        self.owners, endpoints = FileOwners(folder / "owners.sqlite"), dict.fromkeys(settings.ssh_hosts, storage)
        self.in_use, self.quota = set(), 0
        parts = self.queue, cache, self.partials, hpc, endpoints, GridSessions(settings), self.owners
        self.context = TransferContext(str(self.root), LocalShell(), *parts, self.in_use.copy, lambda: self.quota)
        self.worker = TransferWorker(self.context, settings, 0, lambda: False)
        kept_output = KeptOutput(cache, lambda attempt: Run("ap#1.0#1", -1), lambda schedd: self.held, self.now)
        self.sweep = Sweeper(self.context, lambda attempt: False, kept_output, lambda: None).sweep

    def input(self, content=DATA):
        (self.storage / "input").write_bytes(content)
        return TransferRequest(f"{self.url}/input", "", [])

    def output(self, target="new/output"):
        """Stage a file as a node does."""
        folder = self.root / layout.staged(f"{ATTEMPT}.0")
        folder.mkdir()
        (folder / "output").write_bytes(DATA)
        checksum = disk.fingerprint([disk.digest("adler32", [DATA])])
        return TransferRequest("", "adler32", [OutputFile("output", f"{self.url}/{target}", len(DATA), checksum)])

    def turn(self, request, requester=ATTEMPT, owner=ALICE, credentials=None):
        """Give the transfer one turn. Returns its result, or None if it was postponed."""
        if not self.queue.want(requester, {"0": request}, owner, 0, credentials):
            self.now += 60
            self.worker.attempt(self.queue.take(), self.told.append)
        return self.queue.want(requester, {"0": request}, owner, 0, credentials).get("0")

    def stage(self, files, mode=0o644):
        """A new attempt's name and its request, for contents by their paths. None stands for an empty folder."""
        attempt, parcels = secrets.token_hex(12), []
        folder = self.root / layout.staged(f"{attempt}.0")
        folder.mkdir()
        for number, (target, text) in enumerate(files.items()):
            path, checksum = folder / str(number), ""
            if text is None:
                path.mkdir()
            else:
                path.write_text(text)
                path.chmod(mode)
                checksum = disk.fingerprint([disk.digest("adler32", [text.encode()])])
            parcels.append(OutputFile(path.name, f"{self.url}/{target}", len(text or ""), checksum))
        return TransferRequest("", "adler32", parcels), attempt

    def store(self, owner, target, text="text", mode=0o644):
        """Returns the error, if there is one."""
        return self.turn(*self.stage({target: text}, mode), owner).error

    def fetch(self, owner, name):
        """Returns a file's text, the texts in a folder by their names, or the error."""
        result = self.turn(TransferRequest(f"{self.url}/{name}", "", []), secrets.token_hex(12), owner)
        copy = self.root / result.source
        if result.is_folder:
            return {str(path.relative_to(copy)): path.read_text() for path in copy.rglob("*") if path.is_file()}
        return result.error or copy.read_text()

    def figures(self, direction):
        return self.queue.statistics().directions[direction]

    def close(self):
        self.context.grid.disconnect_if_idle(0)
        for pool in self.context.pools:
            pool.disconnect_if_idle(0)
