"""A real OpenSSH server on 127.0.0.1, for the user who runs the tests."""

import contextlib
import os
import pwd
import shutil
import signal
import socket
import subprocess
import threading

import processes

_CONFIG = """\
HostKey {folder}/host_key
AuthorizedKeysFile {folder}/key.pub
AllowUsers {user}
AuthenticationMethods publickey
StrictModes no
UsePAM no
PermitUserRC no
LogLevel VERBOSE
Subsystem sftp internal-sftp -d {folder}/home
SetEnv HOME={folder}/home PATH={folder}/bin:/usr/local/bin:/usr/bin:/bin {mark}={folder}
"""


class Sshd:
    """Runs `sshd -i` for each connection, as inetd does, so that the port is never given up and links can be cut.

    Sessions have `home` as their HOME, and `bin` at the front of their PATH.
    """

    def __init__(self, folder):
        self._program = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
        assert self._program, "these tests need OpenSSH's server: apt-get install openssh-server"
        if os.geteuid() == 0:
            os.makedirs("/run/sshd", 0o755, exist_ok=True)  # root's sshd confines a part of itself there
        self.folder, self.home, self.bin = folder, folder / "home", folder / "bin"
        self.key, self.known_hosts, self.log = folder / "key", folder / "known_hosts", folder / "sshd.log"
        self.home.mkdir()
        self.bin.mkdir()
        self.log.touch()
        for key in (self.key, folder / "host_key"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.user, self.port = pwd.getpwuid(os.geteuid()).pw_name, self._listener.getsockname()[1]
        self.host = f"{self.user}@127.0.0.1:{self.port}"  # as LOGIN_HOSTS takes it
        self.known_hosts.write_text(f"[127.0.0.1]:{self.port} {(folder / 'host_key.pub').read_text()}")
        self.client_config = folder / "ssh_config"
        self.client_config.write_text(
            f"IdentityFile {self.key}\nIdentitiesOnly yes\nIdentityAgent none\nUserKnownHostsFile {self.known_hosts}\n"
            "KexAlgorithms curve25519-sha256\n"  # the default costs a fifth of a second for each login
        )
        self.options = ["-F", str(self.client_config)]  # all that ssh needs to log in
        self.prefix = []  # a command that starts sshd
        self.configure()
        self._connections, self._lock = [], threading.Lock()
        self._refusing, self._open = False, threading.Event()
        self._open.set()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def configure(self, *lines):
        """Give new connections these lines of sshd_config, which take precedence over the usual ones."""
        usual = _CONFIG.format(folder=self.folder, user=self.user, mark=processes.MARK)
        (self.folder / "sshd_config").write_text("\n".join([*lines, usual]))

    def logins(self):
        return self.log.read_text().count("Accepted publickey ")

    def pids(self):
        """The processes that serve connections and SFTP sessions."""
        family = processes.with_descendants(server.pid for server in self._connections if server.poll() is None)
        return {pid for pid in family if processes.read(pid, "comm").startswith(b"sshd")}

    def drop(self):
        """End every connection. New ones are served."""
        with self._lock:
            processes.send(self.pids(), signal.SIGKILL)
            for server in self._connections:
                server.wait()
            self._connections = []

    def cut(self):
        """End every connection, and hang up on new ones, until `heal`."""
        self._refusing = True
        self.drop()

    def freeze(self):
        """Answer nothing, as when packets are dropped, until `heal`."""
        self._open.clear()
        with self._lock:
            processes.send(self.pids(), signal.SIGSTOP)

    def heal(self):
        self._refusing = False
        processes.send(self.pids(), signal.SIGCONT)
        self._open.set()

    def close(self):
        """End the server, and all that its sessions have started."""
        self.cut()
        self._open.set()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._listener.close()
        processes.kill_marked(self.folder)

    def _serve(self):
        argv = [self._program, "-i", "-f", self.folder / "sshd_config", "-E", self.log]
        with contextlib.suppress(OSError):  # which `close` causes
            while True:
                connection, _ = self._listener.accept()
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._open.wait()
                with connection, self._lock:
                    if not self._refusing:
                        server = subprocess.Popen([*self.prefix, *argv], stdin=connection, stdout=connection)
                        self._connections.append(server)
