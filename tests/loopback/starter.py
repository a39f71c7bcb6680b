"""A stand-in for condor_starter. It runs the real prepare.sh, plugin.sh and hook.sh, and moves a job's files."""

import contextlib
import os
import re
import shutil
import signal
import socketserver
import subprocess
import threading
import time
from pathlib import Path

import classad2
import processes
from jobs import EVICTED, EXECUTE, HELD, TERMINATED, format_ad, parse_ad

from condor_hooks.common import codec
from condor_hooks.condor import file_lists
from condor_hooks.condor.jobad import Ad
from condor_hooks.hook.holds import HOLD_REQUEST, StartdHold

STANDINS = Path(__file__).parent / "standins"
_RESULT = ".job.ad.out"


class _Hold(Exception):
    pass


class _Chirp(socketserver.StreamRequestHandler):
    def handle(self):
        for line in self.rfile:
            if found := re.match(r"set_job_attr(?:_delayed)? (\S+) (.*)", line.decode()):
                self.server.chirps[found[1]] = re.sub(r"\\(.)", r"\1", found[2])
            elif line.startswith(b"ulog "):
                self.server.notes.append(re.sub(r"\\(.)", r"\1", line.decode()[5:-1]))
            self.wfile.write(self._on_access_point(*line.split()) or b"0\n")

    def _on_access_point(self, verb, *words):
        """A file's descriptor is its place in a list of names."""
        opened, job = self.server.opened, self.server.job
        if verb == b"get_job_attr":
            value = job.chirps[words[0].decode()].encode()
            return b"%d\n%s" % (len(value), value)
        if verb == b"open":
            opened.append(job.folder / words[0].decode())
            opened[-1].touch()
            return b"%d\nstatus\n" % (len(opened) - 1)
        if verb == b"pwrite":
            with opened[int(words[0])].open("r+b") as file:
                return b"%d\n" % os.pwrite(file.fileno(), self.rfile.read(int(words[1])), int(words[2]))
        return b""


class Starter(threading.Thread):
    """One run of a job. Unlike HTCondor's starter, it takes no exit of the hook for the job's success by itself."""

    def __init__(self, node, job, uid):
        super().__init__(daemon=True)
        self.node, self.job, self.uid, self._bridge = node, job, uid, job.bridge
        self._path = node.path / "execute" / f"dir_{os.getpid()}.{job.id}.{len(job.nodes)}"
        self.sandbox = self._bridge.view(self._path)
        self._ending, self._fast = "", False  # if it has been told to stop
        self._children, self._is_killed = [], False

    def stop(self, event=EVICTED, fast=False):
        """As when the job is vacated or removed. When fast, the job is killed at once and nothing is transferred."""
        self._ending, self._fast = self._ending or event, fast

    def kill(self):
        """The hook dies too, and tells nobody."""
        self._is_killed = True
        self.stop(fast=True)
        for child in [child for child in self._children if child.poll() is None]:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)

    def news(self):
        """What the hook says of the running job."""
        return parse_ad((self.sandbox / _RESULT).read_text())

    def run(self):
        job = self.job
        with socketserver.TCPServer(("127.0.0.1", 0), _Chirp) as self._chirp:
            self._chirp.chirps, self._chirp.notes, self._chirp.timeout = job.chirps, job.notes, 0.02
            self._chirp.job, self._chirp.opened = job, []
            try:
                event = self._run_job()
            except _Hold as reason:
                event, job.hold_reason = (self._ending, "") if self._ending else (HELD, str(reason))
            except OSError:  # on a full disk
                event = EVICTED
        for child in self._children:
            child.communicate()
        shutil.rmtree(self.sandbox, ignore_errors=True)
        if event == EVICTED and EXECUTE not in job.events[-1:]:
            time.sleep(0.5)  # a shadow's failure to start a job is no eviction, and it does not try again at once
        else:
            job.events.append(event)
        job.is_idle = event == EVICTED and not job.is_cut_off

    def _run_job(self):
        ad = self._prepare()
        if ad.get("HookStatusCode", 0) >= 300:
            return EVICTED
        for name in self.job.inputs:
            (self.sandbox / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(self.job.folder / name, self.sandbox / name)
        urls = re.findall(r"\w+://[^,]+", ad.get("TransferInput", ""))
        self._plugin({url.rpartition("/")[2]: url for url in urls})
        before = self._catalogue()
        self.job.events.append(EXECUTE)
        status = self._run_hook()
        if self._fast:
            self.job.vacate_reason = self.news().get("VacateReason", "")
            return self._ending
        if status:
            reason = self.sandbox / ".worker_stdout"
            raise _Hold(reason.read_text() if reason.exists() else f"the hook ended with {status}")
        self.job.result = self.news()
        at_eviction = ad.get("WhenToTransferOutput") == "ON_EXIT_OR_EVICT" or ad.get("WantFTOnCheckpoint")
        if not self._ending or (self._ending == EVICTED and at_eviction):
            self._return_output(ad, {name for name, state in self._catalogue().items() if before.get(name) != state})
        return self._ending or TERMINATED

    def _prepare(self):
        slot, parsed = self.node.slot, Ad(format_ad(self.job.ad).encode())
        findings = {name: classad2.ExprTree(str(parsed.holds(test))) for name, test in file_lists.FINDINGS.items()}
        ad = {**self.job.ad, **findings}
        self.sandbox.mkdir(0o700)
        machine = {"Name": f"slot1_{self.uid - slot['first_uid'] + 1}@{self.node.name}"}
        machine.update(Cpus=ad["RequestCpus"], Memory=ad["RequestMemory"], Disk=ad["RequestDisk"])
        (self.sandbox / ".machine.ad").write_text(format_ad({**machine, "CondorHooksNode": self.node.host}))
        (self.sandbox / ".job.ad").write_text(format_ad(ad))
        (self.sandbox / ".chirp.config").write_text(f"127.0.0.1 {self._chirp.server_address[1]} cookie\n")
        changes = parse_ad(format_ad(ad) + self._spawn(self.node.path / "prepare.sh").communicate(format_ad(ad))[0])
        self._children.pop()
        if "HookStatusMessage" in changes and "HookStatusCode" not in changes:
            raise _Hold(changes["HookStatusMessage"])
        return {name: value for name, value in {**ad, **changes}.items() if value is not classad2.Value.Undefined}

    def _run_hook(self):
        shell = self._spawn(STANDINS / "starter.sh", self.node.path, self._path)
        hook, removals = int(shell.stdout.readline() or 0), 0
        requests = self.node.folder / "evictions"
        while processes.is_alive(hook):
            for request in requests.glob(f"{shell.pid}*"):  # the supervisor's part, and the startd's
                if request.suffix == ".hold":
                    hold = codec.read(StartdHold, self.node.folder / "hooks" / str(self.uid) / HOLD_REQUEST)
                    self.job.hold_reason, self.job.hold_codes = hold.reason, (21, hold.subcode)
                self.stop(HELD if request.suffix == ".hold" else EVICTED, fast=not request.suffix)
                request.unlink()
            if removals < bool(self._ending) + self._fast and not self._is_killed:
                removals += 1
                with contextlib.suppress(BrokenPipeError):
                    os.write(shell.stdin.fileno(), b"\n")
            self._chirp.handle_request()
        self._children.remove(shell)
        shell.communicate()
        return shell.returncode

    def _return_output(self, ad, changed):
        streams = {ad[name]: ad[f"Original{name}"] for name in ("Out", "Err") if f"Original{name}" in ad}
        names = re.findall(r"[^,\s]+", ad["TransferOutput"]) if "TransferOutput" in ad else changed - {*streams}
        remaps = dict(re.findall(r"([^;=\s]+) *= *([^;\s]+)", ad.get("TransferOutputRemaps", "")))
        if "OutputDestination" in ad:
            remaps = {name: f"{ad['OutputDestination'].rstrip('/')}/{name}" for name in names}
        targets = {**streams, **{name: remaps.get(name, os.path.basename(name)) for name in names}}
        targets = {name: target for name, target in targets.items() if not (self.sandbox / name).is_socket()}
        if self._ending:  # the next run gets them
            for path in (path for name in targets if name.endswith("/") for path in (self.sandbox / name).rglob("*")):
                if path.is_file():
                    self.job.inputs.setdefault(str(path.relative_to(self.sandbox).relative_to(".condor_hooks")), "")
        self._plugin({name: target for name, target in targets.items() if "://" in target}, "-upload")
        for name, target in targets.items():
            source = self.sandbox / name
            if "://" in target:
                continue
            if not source.exists():
                raise _Hold(f"Transfer output files failure: {name}: No such file or directory")
            if source.is_dir():
                shutil.copytree(source, self.job.folder / target, dirs_exist_ok=True)
            else:
                shutil.copy(source, self.job.folder / target)
            if self._ending and source.is_file() and name not in streams:
                self.job.inputs.setdefault(target, "")

    def _plugin(self, urls, *options):
        if not urls:
            return
        asked, answered = (self.job.folder.with_name(f"{self.job.id}.plugin.{end}") for end in ("in", "out"))
        ads = [classad2.ClassAd({"Url": url, "LocalFileName": f"{self._path}/{name}"}) for name, url in urls.items()]
        asked.write_text("".join(map(repr, ads)))
        plugin = self._spawn(self.node.path / "plugin.sh", "-infile", asked, "-outfile", answered, *options)
        while plugin.poll() is None:
            if self._ending:
                plugin.kill()
            self._chirp.handle_request()
        if plugin.returncode:
            ads = classad2.parseAds(answered.read_text(), classad2.ParserType.New) if answered.exists() else []
            raise _Hold(next((ad["TransferError"] for ad in ads if "TransferError" in ad), "the plugin failed"))

    def _catalogue(self):
        files = (path for path in self.sandbox.iterdir() if path.is_file())
        return {path.name: (path.stat().st_size, path.stat().st_mtime_ns) for path in files}

    def _spawn(self, *argv):
        """The process is the daemon's caller with this run's uid. Until that is noted, the daemon would refuse it."""
        variables = {**self._bridge.environment, "LOOPBACK_UID": str(self.uid), "_CONDOR_SCRATCH_DIR": str(self._path)}
        note = 'echo "$LOOPBACK_UID" >"$LOOPBACK_FOLDER/callers/$$"; cd "$_CONDOR_SCRATCH_DIR" && exec "$@"'
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        argv = [*self._bridge.prefix, "sh", "-c", note, "-", *argv]
        self._children.append(subprocess.Popen(argv, env=variables, start_new_session=True, **pipes))
        return self._children[-1]
