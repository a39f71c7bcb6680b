"""Lays a batch's jobs out on the shared filesystem, and writes the private schedd's queue.

The schedd and its shadows have all the account's rights, and an ad is its owner's text. So each job gets paths of
ours, loses the attributes that would make them act elsewhere, and has its shadow kept to its own files.
"""

import os
import pwd
import re
import time
from typing import Callable, Dict, Iterable, Iterator, Tuple

from condor_hooks.agent.errors import NodeError
from condor_hooks.agent.lumberjack.run_folder import RunFolder
from condor_hooks.common import codec
from condor_hooks.common.errors import Damaged
from condor_hooks.common.files import remove_tree
from condor_hooks.common.retry import retry
from condor_hooks.common.text import bytes_of, native, text_of
from condor_hooks.protocol import archive, batch
from condor_hooks.protocol.batch import ExportedJob
from condor_hooks.protocol.messages import Blob

DOMAIN = "connected.invalid"  # The startds' UID_DOMAIN.
_PATIENCE = 60  # For a part that the shared filesystem shows late, or has no room for.
_LEFT_OUT = re.compile(
    r"(?i)(OsUser|NTDomain|ProjectName|Acc(oun)?t(ing)?Group.*|NiceUser|(My|Target)Type|ServerTime|AutoCluster.*"
    r"|UserLog.*|DAGMan.*|NotifyUser|(Job)?StarterLog|(OtherJob|Child)Remove.*|FlockTo|LeaveJobInQueue|Managed.*"
    r"|(SUBMIT|MATCH|_x)_.*|JobMaterialize.*|JobSet.*|JobRequiresSandbox|Stage(In|Out).*|Spooled.*|RootDir"
    r"|Transfer(Input|InputRemaps|Intermediate|OutputRemaps|Plugins)|(Output|Checkpoint)Destination|Original(Out|Err)"
    r"|x509userproxy|ScitokensFile|OAuth.*|SendCredential|EC2.*|DataReuse.*|Manifest.*|CommonInput.*|RemoteIwd)\Z"
)
_SWITCHED_OFF = ("StreamIn", "StreamOut", "StreamErr", "WantIOProxy", "WantRemoteIO", "WantRemoteUpdates")


def unpack(run: RunFolder, index: batch.Index, is_wanted: Callable[[str], bool]) -> Iterator[Tuple[int, ExportedJob]]:
    """Each job with the number of its part. Its files are links to the part's, so that jobs share their inputs."""
    if "," in run.work:
        raise NodeError("HTCondor cannot transfer files from %s, whose path has a comma" % run.work)
    for number, blob in enumerate(index.parts):
        if blob is None:
            continue
        _extract(os.path.join(run.batch, batch.part_name(number)), blob, _inputs(run, number))
        with open(os.path.join(_inputs(run, number), batch.JOBS), "rb") as lines:
            for job in (codec.loads(ExportedJob, line) for line in lines):
                if is_wanted(job.id):
                    _lay_out(job, os.path.join(run.work, job.id), _inputs(run, number))
                    yield number, job


def write(path: str, run: RunFolder, jobs: Iterable[Tuple[int, ExportedJob]]) -> Dict[str, int]:
    """Write a job_queue.log, and return the part of each job in it."""
    account = pwd.getpwuid(os.getuid()).pw_name
    owner = {"Owner": _string(account), "User": _string("%s@%s" % (account, DOMAIN)), "JobUniverse": "5"}
    parts, clusters = {}, {0}
    with open(path, "wb") as queue:
        queue.write(b"107 1 CreationTimestamp %d\n" % time.time())
        for part, job in jobs:
            cluster, proc = job.id.split(".")
            if int(cluster) not in clusters:
                clusters.add(int(cluster))
                queue.write(_record("0%s.-1" % cluster, dict(owner, ClusterId=cluster)))
            own = dict(owner, ClusterId=cluster, ProcId=proc)
            queue.write(_record(job.id, private_ad(job, os.path.join(run.work, job.id), _inputs(run, part), own)))
            parts[job.id] = part
        queue.write(_record("0.0", {"NextClusterNum": str(max(clusters) + 1)}))
    return parts


def private_ad(job: ExportedJob, folder: str, inputs: str, own: Dict[str, str]) -> Dict[str, str]:
    """`own` are further attributes that take the place of the job's."""
    given = {name.lower(): value for name, value in job.attributes.items()}
    single = {name.partition("/")[0]: os.path.join(folder, native(name)) for name in job.files}
    paths = {"Iwd": os.path.join(folder, batch.OUTPUTS), "LimitDirectoryAccess": "%s,%s" % (folder, inputs)}
    for name, kind in (("Cmd", batch.EXECUTABLE), ("In", batch.STDIN), ("x509userproxy", batch.PROXY)):
        if kind in single:
            paths[name] = single[kind]
    if batch.INPUTS in job.folders:
        paths["TransferInput"] = os.path.join(folder, batch.INPUTS, "")
    for name, file in (("Out", batch.STDOUT), ("Err", batch.STDERR)):
        if given.get(name.lower(), '"/dev/null"') != '"/dev/null"':
            paths[name] = os.path.join(folder, batch.STDOUT if given[name.lower()] == given.get("out") else file)
    ours = {
        **own,
        **{name: _string(path) for name, path in paths.items()},
        **dict.fromkeys(_SWITCHED_OFF, "false"),
        "CondorHooksOwner": given.get("owner", "undefined"),
        "CondorHooksUser": given.get("user", "undefined"),
        "JobStatus": "1",
        "JobNotification": "0",
        "ShouldTransferFiles": '"YES"',
        "WhenToTransferOutput": '"ON_SUCCESS"' if given.get("whentotransferoutput") == '"ON_SUCCESS"' else '"ON_EXIT"',
    }
    taken = {name.lower() for name in ours}
    kept = {name: value for name, value in job.attributes.items() if name.lower() not in taken}
    return {**{name: value for name, value in kept.items() if not _LEFT_OUT.match(name)}, **ours}


def _inputs(run: RunFolder, part: int) -> str:
    return os.path.join(run.work, batch.part_name(part))


def _extract(path: str, blob: Blob, folder: str) -> None:
    def attempt() -> None:
        remove_tree(folder)
        os.makedirs(folder)
        with open(path, "rb") as source:
            archive.extract(source.read, blob, folder, blob.size)

    retry(attempt, (OSError, Damaged), _PATIENCE, time.sleep)


def _lay_out(job: ExportedJob, folder: str, inputs: str) -> None:
    for name in ("", batch.OUTPUTS, *job.folders):
        os.mkdir(os.path.join(folder, native(name)))
    for name, member in job.files.items():
        os.symlink(os.path.join(inputs, member), os.path.join(folder, native(name)))


def _record(key: str, attributes: Dict[str, str]) -> bytes:
    """An attribute has one line, whatever its value holds."""
    lines = ["103 %s %s %s\n" % (key, name, value.replace("\n", " ")) for name, value in attributes.items()]
    return bytes_of("101 %s Job Machine\n%s" % (key, "".join(lines)))


def _string(text: str) -> str:
    """In the queue's syntax, a backslash stands for itself except before a quote."""
    return '"%s"' % text_of(os.fsencode(text)).replace('"', '\\"')
