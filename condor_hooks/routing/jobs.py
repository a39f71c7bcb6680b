"""Job ads as the router finds them in its schedd."""

from __future__ import annotations

import getpass
import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

import classad2

from condor_hooks.common.errors import Error
from condor_hooks.condor.ads import load_htcondor_functions, parse_ad, parse_ads
from condor_hooks.condor.tools import tool
from condor_hooks.routing.settings import TokenRule
from condor_hooks.routing.tokens import Token

_ON_ARRIVAL = {"ClusterId": 1, "ProcId": 0, "JobUniverse": 5}
_SET_BY_THE_ROUTER = ("Managed", "ManagedManager", "RoutedToJobId", "StageInStart", "StageInFinish")
_SET_BY_THE_SCHEDD = re.compile(r"AuthToken.*|x509UserProxy(VOName|FirstFQAN|FQAN|Subject)", re.IGNORECASE)


def minimal_job(**attributes: str) -> classad2.ClassAd:
    job = parse_ad('Owner = "nobody"\nJobStatus = 1\nRequirements = TARGET.Arch == "X86_64"')
    job.update({**_ON_ARRIVAL, **attributes})
    return job


def find(given: str) -> classad2.ClassAd:
    """The first job that `given` names. It is a job id, a file of ads or a submit file."""
    if re.fullmatch(r"\d+(\.\d+)?", given):
        for command in ("condor_q", "condor_history"):
            text = tool(command, "-long", "-limit", "1", given).encode("latin-1").decode(errors="replace")
            if ads := parse_ads(text):
                return ads[0]
        raise Error(f"the schedd has no job {given}")
    try:
        text = Path(given).read_text("utf-8-sig", "replace").lstrip()
    except OSError as error:
        raise Error(f"cannot read {given}: {error.strerror}. Give a job id, a job ad or a submit file") from None
    if re.search(r"^\s*queue\b(?!\s*=)", text, re.IGNORECASE | re.MULTILINE):
        return _submitted(given)
    load_htcondor_functions()
    try:
        job = classad2.parseOne(text, classad2.ParserType.New) if text.startswith("[") else parse_ads(text)[0]
    except Exception:  # the class differs between versions of the bindings
        job = None
    if not job:
        raise Error(f"{given} is neither a job ad nor a submit file with a queue statement")
    return job


def on_arrival(job: classad2.ClassAd, token: Token | None, rules: Sequence[TokenRule]) -> classad2.ClassAd:
    """The job as it was before any routing, or as it would be if it came with this token."""
    attributes = {**_ON_ARRIVAL, "Owner": getpass.getuser(), "Requirements": True}
    arrived = classad2.ClassAd(repr(job))
    arrived.update({name: value for name, value in attributes.items() if name not in arrived})
    arrived["JobStatus"] = 1
    for name in list(arrived.keys()):
        if name in _SET_BY_THE_ROUTER or (token and name.lower().startswith("authtoken")):
            del arrived[name]
    if token:
        arrived.update(token.attributes())
        if account := token.account(rules):
            arrived["Owner"] = account
    return arrived


def satisfies(job: classad2.ClassAd, expression: str) -> bool:
    test = re.sub(r'("(?:[^"\\]|\\.)*")|\bTARGET\.', r"\1", expression or "true", flags=re.IGNORECASE)
    return classad2.ExprTree(f"(({test}) ? true : false) =?= true").eval(job) is True


def references(expression: str) -> list[str]:
    """The attributes that an expression names."""
    words = re.findall(r'"(?:[^"\\]|\\.)*"|\b([A-Za-z_]\w*)\b(?!\s*[(.])', expression)
    keywords = ("", "true", "false", "undefined", "error", "is", "isnt")
    return list(dict.fromkeys(word for word in words if word.lower() not in keywords))


def _submitted(path: str) -> classad2.ClassAd:
    with tempfile.TemporaryDirectory() as folder:
        ads = Path(folder, "ads")
        tool("condor_submit", "-dry-run", str(ads), "-disable", "-file", os.path.abspath(path))
        job = next(iter(parse_ads(ads.read_text("utf-8", "replace"))), None)
    if job is None:
        raise Error(f"{path} submits no job")
    for name in ("Owner", *filter(_SET_BY_THE_SCHEDD.fullmatch, list(job.keys()))):
        if name in job:
            del job[name]
    return job
