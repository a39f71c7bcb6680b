"""The knobs of an execute host with GPUs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from condor_hooks.common.errors import Error
from condor_hooks.condor import knobs
from condor_hooks.condor.knobs import PATH, WORDS, KnobType, count, duration, knob, list_of, matching
from condor_hooks.protocol.cuda_runtimes import RUNTIME
from condor_hooks.protocol.gpus import MATMUL, Trials

PREFIX = "CONDOR_HOOKS_GPU_"
OFFLINE = PREFIX + "OFFLINE"  # which the script sets in the running startd


def _benchmark(text: str) -> tuple[str, ...]:
    words = WORDS.parse(text)
    if words and words != (MATMUL,) and not words[0].startswith("/"):
        raise ValueError(text)
    return words


def _bare_count(least: int, most: int) -> KnobType[int]:
    """For a knob that the drop-in hands to HTCondor as it is written."""
    number = count(least, most)
    return KnobType(f"{number.expected}, without quotes", number.parse, verbatim=True)


_WORD = matching(r"[A-Za-z][A-Za-z0-9_]{0,30}", "a name of letters, digits and _")
ATTRIBUTE_PREFIX = KnobType(_WORD.expected, lambda text: _WORD.parse(text).rstrip("_"))
PROBES = list_of(matching(RUNTIME + r"=/\S+", ""), "a list such as 11.8=/path/one, 12.4=/path/other")
FOLDERS = list_of(matching(r"/\S*", ""), "a list of absolute paths")
BENCHMARK = KnobType(f"{MATMUL}, or an absolute path and its arguments, quoted as in a shell", _benchmark)


def trials(probes: tuple[str, ...], compat_dirs: tuple[str, ...], benchmark: tuple[str, ...]) -> Trials:
    programs = {runtime: program for runtime, _, program in (probe.partition("=") for probe in probes)}
    return Trials(programs, [*compat_dirs], [*benchmark])


@dataclass(frozen=True)
class Settings:
    script: str = knob(PATH, "/usr/local/libexec/condor-hooks/gpu_probe", "Where the script is installed.")
    prefix: str = knob(ATTRIBUTE_PREFIX, "CMS", "What precedes _CUDA_SUPPORTED_RUNTIMES and _NVIDIA_DRIVER_VERSION.")
    period: int = knob(_bare_count(1, 86400), "60", "The seconds between two runs of the script.")
    timeout: float = knob(duration(1), "20s", "A driver that has not answered after this long counts as hung.")
    reserved_cpus: int = knob(
        _bare_count(0, 4096),
        "1",
        "For each idle GPU, jobs that ask for none leave this many cores free, with their share of memory and disk.",
    )
    runtime_probes: tuple[str, ...] = knob(
        PROBES, "", "Programs that override the table of runtimes. One exits with 0 if its runtime works on the device."
    )
    compat_dirs: tuple[str, ...] = knob(
        FOLDERS, "", "Folders with a forward-compatible libcuda.so.1 that jobs know how to use."
    )
    benchmark: tuple[str, ...] = knob(BENCHMARK, "", "What gives each device its score, as the last line of output.")
    trial_timeout: float = knob(duration(1), "60s", "The time that the last three have together.")

    @property
    def trials(self) -> Trials:
        return trials(self.runtime_probes, self.compat_dirs, self.benchmark)._replace(timeout=self.trial_timeout)


def load(config: Mapping[str, str]) -> Settings:
    return knobs.load_alone(Settings, PREFIX, config, [OFFLINE])


def check(config: Mapping[str, str]) -> None:
    """Check the knobs, and that no later file has replaced the values to which the drop-in adds."""
    settings = load(config)
    parts = {
        "START": "CondorHooksHealthyGPUs",
        "STARTD_CRON_JOBLIST": "CONDOR_HOOKS_GPU",
        "MACHINE_RESOURCE_INVENTORY_GPUS": settings.script,
    }
    lost = [name for name, part in parts.items() if PREFIX + "SCRIPT" in config and part not in config.get(name, "")]
    if lost:
        advice = "has replaced the GPU drop-in's value: set it in an earlier file, or keep"
        raise Error("\n".join(f"{name} = {config.get(name, '')!r} {advice} $({name}) in it" for name in lost))
