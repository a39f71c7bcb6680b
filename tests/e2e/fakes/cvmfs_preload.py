#!/usr/bin/python3
"""A stand-in for cvmfs_preload, written from preload.cc and swissknife_pull.cc. It reads a real HTTP server.

It has the real program's options, refusals and messages, and like it skips a catalogue that the cache has. Its
catalogues have fewer columns, and of the signatures it checks only the whitelist's. If /tmp/preloads exists, each run
notes its start and its end there, and waits while /tmp/preload.wait exists.
"""

import contextlib
import fnmatch
import getopt
import os
import sqlite3
import subprocess
import sys
import time
import urllib.error
import urllib.request
import zlib
from pathlib import Path


class NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_):
        return None


def download(name):
    return urllib.request.build_opener(NoRedirects).open(f"{given['-u']}/{name}").read()


def note(word):
    if os.path.exists("/tmp/preloads"):
        with open("/tmp/preloads", "a") as notes:
            print(word, file=notes)


def place(name):
    return cache / name[:2] / name[2:]


def fetch(name, suffix, target):
    path = f"data/{name[:2]}/{name[2:]}{suffix}"
    try:
        target.write_bytes(zlib.decompress(download(path)))
    except urllib.error.HTTPError as error:
        print(f"failed to download {given['-u']}/{path} (9 - host returned HTTP error)", file=sys.stderr)
        print(f"unexpected HTTP error code {error.code} - please check the stratum 0 health", file=sys.stderr)
        sys.exit(1 if suffix else 134)  # The real program aborts on a file's object.
    return target


def rows(catalogue, table):
    with contextlib.closing(sqlite3.connect(catalogue)) as database:
        return database.execute(f"SELECT path, hash FROM {table}").fetchall()


def is_wanted(path):
    """A dirtab selects nested catalogues, with those above and below the ones that it names."""

    def fits(rule):
        return all(map(fnmatch.fnmatch, path.split("/"), rule.rstrip("/").split("/")))

    rules = [line.strip() for line in dirtab.splitlines() if line.strip() and not line.startswith("#")]
    refusals = [rule[1:].strip() for rule in rules if rule.startswith("!")]
    is_refused = any(fits(rule) and rule.count("/") <= path.count("/") for rule in refusals)
    return "-d" not in given or (any(map(fits, rules)) and not is_refused)


def pull(name, path):
    if place(name).exists():
        for nested_path, nested in rows(place(name), "nested_catalogs") if is_forced else []:
            pull(nested, nested_path)
    elif not path or is_wanted(path):
        catalogue = fetch(name, "C", cache / "txn" / name)
        for _, chunk in rows(catalogue, "catalog"):
            if not place(chunk).exists():
                fetch(chunk, "", cache / "txn/object").rename(place(chunk))
        for nested_path, nested in rows(catalogue, "nested_catalogs"):
            pull(nested, nested_path)
        catalogue.rename(place(name))


def is_signed(keys):
    letter, _, rest = download(".cvmfswhitelist").partition(b"\n--\n")
    summary, _, signature = rest.partition(b"\n")
    recover = ["openssl", "pkeyutl", "-verifyrecover", "-pubin", "-inkey"]
    said = [subprocess.run([*recover, key], input=signature, capture_output=True).stdout for key in keys]
    return summary in said and letter.split()[1][1:].decode() > time.strftime("%Y%m%d%H%M%S", time.gmtime())


def replicate():
    keys = given["-k"].split(":") if "-k" in given else []  # CERN's keys have signed nothing here.
    if os.path.isdir(given.get("-k", "")):
        keys = list(Path(given["-k"]).glob("*.pub"))
    if not all(map(os.path.isfile, keys)):
        sys.exit("failed to initialize CVMFS signatures")
    try:
        download(".cvmfs_master_replica")
    except OSError as error:
        if getattr(error, "code", 0) == 404:
            sys.exit("This is not a CernVM-FS server for replication")
        sys.exit("Failed to contact stratum 0 server (9 - host returned HTTP error)")
    manifest = {line[0]: line[1:] for line in download(".cvmfspublished").partition(b"\n--")[0].decode().splitlines()}
    if manifest["N"] != repository:
        sys.exit("failed to fetch manifest (3 - repository name mismatch)")
    if not is_signed(keys):
        sys.exit("failed to fetch manifest (8 - bad whitelist)")
    pull(manifest["C"], "")
    (cache / f"cvmfschecksum.{repository}").write_text(f"{manifest['C']}T{manifest['T']}R{manifest['S']}")
    known_dirtab.write_text(dirtab)


try:
    given = dict(getopt.gnu_getopt(sys.argv[1:], "u:r:k:m:x:d:n:t:a:vh")[0])
except getopt.GetoptError as error:
    print(f"cvmfs_preload: invalid option -- '{error.opt}'", file=sys.stderr)
    sys.exit(134)
if "-h" in given or "-v" in given:
    print("Usage:\ncvmfs_preload -u <Stratum 0 URL>", file=sys.stderr)
    sys.exit(0)
for option in {"-u", "-r"} - given.keys():
    print(f"Argument not included but necessary: {option}")
    sys.exit(2)
cache, repository = Path(given["-r"]), given.get("-m", os.path.basename(given["-u"]))
dirtab, known_dirtab = Path(given.get("-d", os.devnull)).read_text(), cache / f"dirtab.{repository}"
is_forced = not known_dirtab.exists() or known_dirtab.read_text() != dirtab
note("start")
try:
    if not (cache / "ff").is_dir():  # The last folder stands for all.
        for folder in ("txn", "quarantaine", *(f"{number:02x}" for number in range(256))):
            (cache / folder).mkdir(0o770, parents=True, exist_ok=True)
    while os.path.exists("/tmp/preloads") and os.path.exists("/tmp/preload.wait"):
        time.sleep(0.1)
    replicate()
finally:
    note("end")
