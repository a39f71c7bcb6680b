"""Job ads as the router finds them in its schedd."""

from __future__ import annotations

import getpass
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

import classad2

from condor_hooks.common import inputs
from condor_hooks.common.errors import Error
from condor_hooks.common.text import bytes_of
from condor_hooks.condor.ads import load_htcondor_functions, parse_ad, parse_ads
from condor_hooks.condor.tools import run, tool
from condor_hooks.routing.settings import TokenRule
from condor_hooks.routing.tokens import Token

_MOST_JOBS, _SUBMIT_SECONDS = 10_000, 60  # A busy host takes more than 10 s for that many.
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
        text, is_whole = _read(given)
    except OSError as error:
        raise Error(f"cannot read {given}: {error.strerror}. Give a job id, a job ad or a submit file") from None
    is_submit_file = re.search(r"^[ \t]*queue\b(?![ \t]*=)", text, re.IGNORECASE | re.MULTILINE)
    first, separator, _ = text.lstrip().partition("\n\n")
    # Of a long list of ads, the first is enough.
    if not is_whole and (is_submit_file or not (separator and re.search(r"(?im)^ClusterId = ", first))):
        raise Error(
            f"{given} is longer than {inputs.LIMIT >> 20} MiB, which is the limit for a job ad or a submit file"
        )
    if is_submit_file:
        return _submitted(given, text)
    load_htcondor_functions()
    try:
        job = classad2.parseOne(text.lstrip(), classad2.ParserType.New) if first.startswith("[") else parse_ad(first)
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
    """As in a route's REQUIREMENTS, where MY is the job and TARGET is undefined."""
    return evaluate(job, f"(({expression or 'true'}\n) ? true : false) =?= true") is True


def evaluate(job: classad2.ClassAd, expression: str) -> object:
    load_htcondor_functions()
    return classad2.ExprTree(_without("MY", expression)).eval(job)


def as_candidate(expression: str) -> str:
    """The expression as the router reads it while it looks for jobs. There, TARGET is the job too."""
    return _without("TARGET", expression)


def _without(scope: str, expression: str) -> str:
    return re.sub(rf'("(?:[^"\\]|\\.)*")|\b{scope}\.', r"\1", expression, flags=re.IGNORECASE)


def references(expression: str) -> list[str]:
    """The attributes that an expression names."""
    words = re.findall(r'"(?:[^"\\]|\\.)*"|\b([A-Za-z_]\w*)\b(?!\s*[(.])', expression)
    keywords = ("", "true", "false", "undefined", "error", "is", "isnt")
    return list(dict.fromkeys(word for word in words if word.lower() not in keywords))


def _read(path: str) -> tuple[str, bool]:
    """The bindings take only text that is UTF-8."""
    text, is_whole = inputs.read_start(path)
    return bytes_of(text).decode(errors="replace"), is_whole


def _submitted(path: str, text: str) -> classad2.ClassAd:
    with tempfile.TemporaryDirectory() as folder:
        ads, copy = Path(folder, "ads"), Path(folder, "job.sub")
        copy.write_text(text, "utf-8")
        # condor_submit reads an included file, or a queue statement's list, to its end.
        limits = ("timeout", str(_SUBMIT_SECONDS), "prlimit", f"--as={512 << 20}", "--core=0")
        options = ("-maxjobs", str(_MOST_JOBS), "-dry-run", str(ads), "-disable", "-file", str(copy))
        done = run([*limits, "condor_submit", *options], {}, timeout=2 * _SUBMIT_SECONDS)
        said = " ".join(done.stderr.decode(errors="replace").replace(str(copy), path).split())[:300]
        if "-maxjobs" in said:
            raise Error(f"{path} queues more than {_MOST_JOBS} jobs, which is the limit. Queue only the job to explain")
        if done.returncode not in (0, 1, 127):
            raise Error(f"condor_submit cannot read {path} within its limits, {_SUBMIT_SECONDS} s and 512 MiB")
        if done.returncode:
            raise Error(f"condor_submit failed: {said}")
        job = parse_ad(_read(str(ads))[0].lstrip().partition("\n\n")[0]) if ads.exists() else None
    if not job:
        raise Error(f"{path} submits no job")
    for name in ("Owner", *filter(_SET_BY_THE_SCHEDD.fullmatch, list(job.keys()))):
        if name in job:
            del job[name]
    return job
