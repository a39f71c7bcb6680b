"""Runs a site's probe programs, forward-compatible drivers and benchmark on each device."""

import functools
import os
import subprocess
import tempfile
import time
from typing import Callable, Dict, List

from condor_hooks.agent.gpus.child import ChildCall
from condor_hooks.common.errors import Error
from condor_hooks.protocol.gpus import MATMUL, Findings, Survey, Trials


def complete(survey: Survey, trials: Trials) -> Survey:
    """Give findings to each healthy device that has none from these trials. The devices are tried side by side."""
    devices = [device if survey.trials == trials else device._replace(findings=None) for device in survey.devices]
    ids = [device.id for device in devices if device.findings is None and not device.problem]
    deadline = time.monotonic() + trials.timeout
    problems: Dict[str, str] = {}

    def on_each_device(who: str, function: Callable[[], float]) -> Dict[str, float]:
        """The function's value by device, which is 0 where there was no answer."""
        values, calls = dict.fromkeys(ids, 0.0), {}
        left = round(max(deadline - time.monotonic(), 0), 1)
        for gpu in ids:
            try:
                calls[gpu] = ChildCall(who, float, functools.partial(_on_device, gpu, function), left)
            except Error as error:
                problems.setdefault(gpu, str(error))
        for gpu, call in calls.items():
            try:
                values[gpu] = call.result()
            except Error as error:
                problems.setdefault(gpu, str(error))
        return values

    compat = [
        on_each_device("the driver in " + path, functools.partial(_compat_version, path)) for path in trials.compat_dirs
    ]
    works = {
        name: on_each_device(program, functools.partial(_works, program)) for name, program in trials.probes.items()
    }
    scores = on_each_device(trials.benchmark[0], lambda: _score(trials.benchmark)) if trials.benchmark else {}
    findings = {
        gpu: Findings(
            verdicts={runtime: bool(values[gpu]) for runtime, values in works.items()},
            compat_version=int(max([0, *(values[gpu] for values in compat)])),
            score=scores.get(gpu, 0),
            problem=problems.get(gpu, ""),
        )
        for gpu in ids
    }
    devices = [device._replace(findings=findings.get(device.id, device.findings)) for device in devices]
    return survey._replace(devices=devices, trials=trials)


def _on_device(device: str, function: Callable[[], float]) -> float:
    os.environ["CUDA_VISIBLE_DEVICES"] = device
    return function()


def _compat_version(folder: str) -> float:
    """A forward-compatible driver starts only with the kernel modules and the devices that it supports."""
    from condor_hooks.agent.gpus.cuda import Cuda

    try:
        return Cuda(folder).version()
    except Error as error:
        raise Error("%s: %s" % (folder, error)) from None


def _works(program: str) -> float:
    return float(_run([program], subprocess.DEVNULL) == 0)


def _score(command: List[str]) -> float:
    if command == [MATMUL]:
        from condor_hooks.agent.gpus import matmul

        return matmul.gigaflops()
    with tempfile.TemporaryFile() as output:  # What the command leaves running would hold a pipe open.
        status = _run(command, output.fileno())
        output.seek(max(output.tell() - 4096, 0))
        last_line = output.read().strip().rpartition(b"\n")[2]
    if status:
        raise Error("%s exited with %d" % (command[0], status))
    try:
        if 0 < float(last_line) < 1e15:
            return float(last_line)
    except ValueError:
        pass
    raise Error("the last line that %s printed is not a number above 0" % command[0])


def _run(command: List[str], output: int) -> int:
    try:
        return subprocess.call(command, stdout=output)
    except OSError as error:
        raise Error("cannot run %s: %s" % (command[0], error.strerror)) from None
