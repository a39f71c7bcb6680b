"""A storage server with an sshd of its own, behind a relay that counts bytes and lets a test act in mid-transfer."""

import contextlib
import hashlib
import random
import socket
import threading

import classad2
from jobs import EXECUTE, HELD, TERMINATED
from openssh import Sshd
from processes import wait_for

BIG = 100 << 20


class Relay:
    """A second port of an sshd. Before it passes on bytes towards the server, it calls `on_upload`."""

    def __init__(self, sshd):
        self._sshd, self._listener = sshd, socket.create_server(("127.0.0.1", 0))
        port = self._listener.getsockname()[1]
        self.host = f"{sshd.user}@127.0.0.1:{port}"
        with sshd.known_hosts.open("a") as known:
            known.write(f"[127.0.0.1]:{port} {(sshd.folder / 'host_key.pub').read_text()}")
        self.uploaded = self.downloaded = 0
        self.on_upload = lambda: None
        self._lock = threading.Lock()
        threading.Thread(target=self._serve, daemon=True).start()

    @contextlib.contextmanager
    def paused_after(self, size):
        """Yields an event that is set once this many bytes have gone to the server. No more go until the block ends."""
        reached, resumed = threading.Event(), threading.Event()

        def pause():
            if self.uploaded > size:
                reached.set()
                resumed.wait()

        self.on_upload = pause
        try:
            yield reached
        finally:
            resumed.set()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _serve(self):
        with contextlib.suppress(OSError):  # which `close` causes
            while True:
                threading.Thread(target=self._carry, args=self._listener.accept()[:1], daemon=True).start()

    def _carry(self, client):
        with client, contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self._sshd.port)) as server:
            answers = threading.Thread(target=self._copy, args=(server, client, False), daemon=True)
            answers.start()
            self._copy(client, server, True)
            answers.join()

    def _copy(self, source, target, is_upload):
        with contextlib.suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while chunk := source.recv(1 << 20):
                with self._lock:
                    self.uploaded += len(chunk) * is_upload
                    self.downloaded += len(chunk) * (not is_upload)
                if is_upload:
                    self.on_upload()
                target.sendall(chunk)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)


class StorageHost:
    """It serves the folder `bridge.storage`, under `url`."""

    def __init__(self, bridge, folder):
        self.bridge, self.folder, self.sshd = bridge, bridge.storage, Sshd(folder)
        self.relay = Relay(self.sshd)
        self.url = f"scp://{self.relay.host}{self.folder}"

    def close(self):
        self.relay.close()
        self.sshd.close()

    def start_bridge(self, **knobs):
        return self.bridge.start(STORAGE=self.url, STORAGE_OPTIONS=" ".join(self.sshd.options), **knobs)

    def files(self):
        return {str(path.relative_to(self.folder)): path for path in self.folder.rglob("*") if path.is_file()}

    def texts(self):
        return {name: path.read_text() for name, path in self.files().items()}

    def has_only(self, name, digest):
        return [*self.files()] == [name] and sha256(self.folder / name) == digest

    def send(self, script, name, **options):
        """Submit a job whose file x goes to this name."""
        return self.bridge.submit(script, TransferOutput="x", TransferOutputRemaps=f"x = {self.url}/{name}", **options)

    def upload_by_queue(self, source, name, **knobs):
        """Returns why the job was held, if it was. Each call starts the bridge's daemon."""
        self.start_bridge(BINDS=f"{source}:{source}:ro", **knobs)
        job = self.send(f"cp {source} x", name, RequestDisk=BIG >> 10)
        wait_for(lambda: job.events[1:], "the job to end")
        assert job.events in ([EXECUTE, HELD], [EXECUTE, TERMINATED])
        return job.hold_reason

    def upload_by_plugin(self, source, name, **knobs):
        """Call the plugin as a starter does, and return the error in its answer."""
        knobs = {"SSH_OPTIONS": " ".join(self.sshd.options), **knobs}
        self.bridge.write_knobs(**{f"CONDOR_HOOKS_SCP_{knob}": value for knob, value in knobs.items()})
        asked, answered = self.bridge.folder / "plugin.in", self.bridge.folder / "plugin.out"
        asked.write_text(repr(classad2.ClassAd({"Url": f"{self.url}/{name}", "LocalFileName": str(source)})))
        done = self.bridge.attempt("scp-plugin", "-infile", asked, "-outfile", answered, "-upload")
        (answer,) = classad2.parseAds(answered.read_text(), classad2.ParserType.New)
        assert answer["TransferSuccess"] == (done.returncode == 0) == ("TransferError" not in answer), done.stderr
        return answer.get("TransferError", "")


def write_random(path, size):
    """Returns the file's SHA-256."""
    path.write_bytes(random.Random(size).randbytes(size))
    return sha256(path)


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()
