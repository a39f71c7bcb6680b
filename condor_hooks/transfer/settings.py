"""The plugin's knobs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from condor_hooks.condor import knobs
from condor_hooks.condor.knobs import PATH, WORDS, count, duration, knob, one_of
from condor_hooks.protocol.messages import CHECKSUMS

PREFIX = "CONDOR_HOOKS_SCP_"


@dataclass(frozen=True)
class Settings:
    plugin: str = knob(PATH, "/usr/local/libexec/condor-hooks/scp_plugin", "Where the plugin is installed.")
    checksum: str = knob(one_of(*CHECKSUMS), "adler32", "What both ends compare before a file gets its name.")
    streams: int = knob(count(1, 8), "4", "Sessions on the one connection. Each has at most 2 MB in flight.")
    stall_timeout: float = knob(duration(1), "2m", "A connection on which nothing moves for this long is replaced.")
    retry_time: float = knob(duration(0), "30m", "A transfer that has made no progress for this long fails.")
    ssh_options: tuple[str, ...] = knob(WORDS, "", "More options for ssh.")


def load(config: Mapping[str, str]) -> Settings:
    return knobs.load_alone(Settings, PREFIX, config)
