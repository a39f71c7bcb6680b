"""The files of a CVMFS server, as the fake cvmfs_preload reads them. Each top folder has a nested catalogue."""

import contextlib
import functools
import hashlib
import sqlite3
import subprocess
import tempfile
import zlib
from pathlib import Path


@functools.cache
def key_pair(_name):
    private = subprocess.check_output(["openssl", "genrsa", "2048"], stderr=subprocess.DEVNULL)
    return private, subprocess.check_output(["openssl", "pkey", "-pubout"], input=private).decode()


def digest(content):
    """Objects are named for their compressed content."""
    return hashlib.sha1(zlib.compress(content)).hexdigest()


class Server:
    def __init__(self, folder, name):
        self.name, self.folder = name, Path(folder, name)
        self.public_key = key_pair(name)[1]
        self.write(".cvmfs_master_replica", b"")
        self.sign()

    def write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        (self.folder / "next").write_bytes(content)
        (self.folder / "next").rename(path)

    def sign(self, expiry="29990101000000"):
        letter = f"20200101000000\nE{expiry}\nN{self.name}\n00:11\n".encode()
        summary = hashlib.sha1(letter).hexdigest().encode()
        with tempfile.NamedTemporaryFile() as key:
            Path(key.name).write_bytes(key_pair(self.name)[0])
            signature = subprocess.check_output(["openssl", "pkeyutl", "-sign", "-inkey", key.name], input=summary)
        self.write(".cvmfswhitelist", letter + b"--\n" + summary + b"\n" + signature)

    def store(self, content, suffix=""):
        content = content.encode() if isinstance(content, str) else content
        name = digest(content)
        self.write(f"data/{name[:2]}/{name[2:]}{suffix}", zlib.compress(content))
        return name

    def path_in_cache(self, text):
        name = digest(text.encode())
        return f"{name[:2]}/{name[2:]}"

    def publish(self, revision, files, lacking=None):
        """The object of the file `lacking` is not there yet."""
        folders = {"": {}}
        for path, text in files.items():
            folders.setdefault(path.partition("/")[0] if "/" in path else "", {})[f"/{path}"] = digest(text.encode())
            if path != lacking:
                self.store(text)
        nested = {f"/{folder}": self._catalogue(names, {}) for folder, names in folders.items() if folder}
        root = self._catalogue(folders[""], nested)
        self.write(".cvmfspublished", f"C{root}\nS{revision}\nN{self.name}\nT1700000000\n--\nS9\xff".encode())

    def _catalogue(self, files, nested):
        with tempfile.NamedTemporaryFile() as file, contextlib.closing(sqlite3.connect(file.name)) as database:
            for table, rows in (("catalog", files), ("nested_catalogs", nested)):
                database.execute(f"CREATE TABLE {table} (path, hash)")
                database.executemany(f"INSERT INTO {table} VALUES (?, ?)", rows.items())
            database.commit()
            return self.store(Path(file.name).read_bytes(), "C")
