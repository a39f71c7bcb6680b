"""Stands in for CMSSW, which cannot be installed: it finds a file by the rules of its FileLocator and PoolSource."""

import json
import re
import xml.etree.ElementTree as ET
from dataclasses import dataclass

# By itself, xrootd's client gives a dead server many minutes.
CLIENT = ("XRD_CONNECTIONWINDOW=3", "XRD_CONNECTIONRETRY=1", "XRD_REQUESTTIMEOUT=20", "XRD_TIMEOUTRESOLUTION=1")


@dataclass
class Attempt:
    volume: str
    content: str  # empty if it failed
    said: str

    @property
    def redirects(self):
        return re.findall(r"Redirected from: \S+ to: root://([^/]+)", self.said)


def physical_names(site_local_config, storage_json, name):
    site = ET.fromstring(site_local_config).find("site")
    for catalog in site.find("data-access").findall("catalog"):
        wanted = catalog.get("site", site.get("name")), catalog.get("volume")
        volume = next(entry for entry in json.loads(storage_json) if (entry["site"], entry["volume"]) == wanted)
        protocol = next(entry for entry in volume["protocols"] if entry["protocol"] == catalog.get("protocol"))
        yield volume["volume"], protocol["prefix"] + name


def fetch(host, url, volume=""):
    if url.startswith("file:"):
        done = host.attempt("cat", url.removeprefix("file:"), user="alice")
    else:
        done = host.attempt("env", *CLIENT, "XRD_LOGLEVEL=Debug", "xrdcp", "-s", url, "-", user="alice")
    return Attempt(volume, "" if done.returncode else done.stdout, done.stderr)


def read(host, catalogue, name):
    """Each attempt, up to the first that opens the file."""
    attempts = []
    for volume, url in physical_names(*catalogue, name):
        attempts.append(fetch(host, url, volume))
        if attempts[-1].content:
            break
    return attempts
