"""Moves a job's URLs with this host's own file transfer plugins, as the job's owner."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import subprocess
import time
from collections.abc import Sequence

from condor_hooks.common.errors import Error
from condor_hooks.common.files import read_end
from condor_hooks.condor.jobad import Ad
from condor_hooks.transfer import ads

_PLUGIN_TIME = 7200  # for all of one call's transfers, since the other owners' jobs wait meanwhile
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")


def is_url(name: str) -> bool:
    return bool(_URL.match(name))


class Plugins:
    def __init__(self, paths: Sequence[str], folder: str) -> None:
        """`folder` is for the files that a plugin is given."""
        self._paths, self._folder, self._deadline = paths, folder, time.monotonic() + _PLUGIN_TIME

    @functools.cached_property
    def by_scheme(self) -> dict[str, str]:
        found = {}
        for path in self._paths:
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                ad = subprocess.run([path, "-classad"], input="", capture_output=True, text=True, timeout=60).stdout
                methods = re.search(r'(?m)^SupportedMethods = "(.*)"', ad)
                if methods and re.search(r"(?mi)^MultipleFileSupport = true", ad):
                    found.update(dict.fromkeys(re.findall(r"[^,\s]+", methods[1].lower()), path))
        return found

    def transfer(self, job: Ad, files: Sequence[tuple[str, str]], upload: bool) -> None:
        """Each file is a URL and a local path."""
        for scheme in dict.fromkeys(url.partition(":")[0].lower() for url, _ in files):
            if scheme not in self.by_scheme:
                raise Error(f"the access point has no transfer plugin for {scheme}://")
            self._run(self.by_scheme[scheme], job, [f for f in files if f[0].lower().startswith(scheme + ":")], upload)

    def _run(self, plugin: str, job: Ad, files: Sequence[tuple[str, str]], upload: bool) -> None:
        infile, outfile, ad = (os.path.join(self._folder, name) for name in ("plugin.in", "plugin.out", "job.ad"))
        for path, content in ((infile, b""), (outfile, b""), (ad, job.data)):
            with open(path, "wb") as file:
                file.write(content)
        ads.write(infile, [{"Url": url, "LocalFileName": local} for url, local in files])
        iwd, variables = job.text("Iwd") or "/", {"_CONDOR_JOB_AD": ad}
        if proxy := job.text("x509userproxy"):
            variables["X509_USER_PROXY"] = os.path.join(iwd, proxy)
        argv = [plugin, "-infile", infile, "-outfile", outfile, *["-upload"] * upload]
        environment, null = {**os.environ, **variables}, subprocess.DEVNULL
        try:
            done = subprocess.run(
                argv,
                cwd=iwd,
                env=environment,
                timeout=max(0, self._deadline - time.monotonic()),
                stdin=null,
                stdout=null,
                stderr=null,
            )
        except subprocess.TimeoutExpired:
            raise Error(f"its owner's URLs have taken over {_PLUGIN_TIME} s, so {files[0][0]} was given up") from None
        results = read_end(outfile, 1 << 26)
        if done.returncode or len(re.findall(r"(?i)\bTransferSuccess = true", results)) < len(files):
            said = re.search(r'TransferError = "((?:[^"\\]|\\.)*)"', results)
            raise Error(said[1] if said else f"{os.path.basename(plugin)} exited {done.returncode} for {files[0][0]}")
