"""A Python that has imported the hook, and forks for each launcher. The imports take ten times as long as a fork.

It runs as root, and reads nothing that a caller sends. Each child first becomes the user whom the kernel names.
"""

from __future__ import annotations

import contextlib
import faulthandler
import fcntl
import gc
import importlib
import os
import pkgutil
import select
import signal
import socket
import struct
import sys

from condor_hooks import hook
from condor_hooks.condor.jobad import Ad
from condor_hooks.hook import launcher


def main() -> None:
    """usage: SOCKET FIRST_UID LAST_UID. It ends when its standard input does, and its children go on."""
    path, uids = sys.argv[1], range(int(sys.argv[2]), int(sys.argv[3]) + 1)
    for module in pkgutil.iter_modules(hook.__path__):
        importlib.import_module(f"{hook.__name__}.{module.name}")
    Ad(b"Parsed = true")  # At their first ad, the bindings import the rest of themselves.
    gc.freeze()  # A collection in a child would copy every page.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(path)
    os.chmod(path, 0o666)
    listener.listen(socket.SOMAXCONN)
    while sys.stdin not in select.select([sys.stdin, listener], [], [])[0]:
        with contextlib.suppress(OSError), listener.accept()[0] as connection:
            _, uid, gid = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
            if uid in uids and not os.fork():
                try:
                    listener.close()
                    _become(uid, gid)
                    _serve(connection)
                finally:
                    os._exit(0)


def _become(uid: int, gid: int) -> None:
    for descriptor in range(3):
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    os.setgroups([])
    os.setgid(gid)
    os.setuid(uid)


def _serve(connection: socket.socket) -> None:
    request, (stdout, stderr, lifeline, folder), _, _ = socket.recv_fds(connection, launcher.MAX_MESSAGE, 4)
    code, path, module, *arguments = launcher.split(request)
    os.chdir(path)
    # The launcher may be of another version, or have a sandbox that is mounted for its job alone.
    if code != launcher.__file__ or not os.path.samestat(os.stat("."), os.stat(folder)):
        return
    os.dup2(stdout, 1)
    os.dup2(stderr, 2)
    _die_when_closed(lifeline)
    launcher.to_launcher = connection
    connection.send(launcher.STARTED)
    faulthandler.enable(connection.fileno())  # A crash must not pass for a kill, after which a job runs again.
    connection.send(launcher.join(launcher.EXIT, str(launcher.run(module, arguments))))


def _die_when_closed(pipe: int) -> None:
    """The starter can kill only the launcher. When that ends, the kernel sends us SIGIO, which is fatal."""
    signal.signal(signal.SIGIO, signal.SIG_DFL)
    fcntl.fcntl(pipe, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)
