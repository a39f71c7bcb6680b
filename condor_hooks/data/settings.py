"""A site's knobs for the transfer queue."""

from __future__ import annotations

from dataclasses import dataclass

from condor_hooks.condor.knobs import PATH, WORDS, KnobType, count, duration, knob, list_of, matching, one_of, size
from condor_hooks.data import prefixes
from condor_hooks.data.storage import urls
from condor_hooks.protocol.messages import CHECKSUMS
from condor_hooks.ssh import HOST_PATTERN


@dataclass(frozen=True)
class TransferSettings:
    storage: tuple[prefixes.Prefix, ...] = knob(
        KnobType(
            "a list of scp://[user@]host[:port]/folder, each perhaps followed by read-only, shared or shared(MEMBERS)",
            prefixes.parse,
        ),
        "",
        "The folders that jobs may use. A name in a path may have one of {owner}, {user}, {vo}, {subject} and {issuer}."
        " If empty, no job with an scp:// or sftp:// URL matches.",
    )
    storage_key: str = knob(PATH, "", "The private key for those hosts, which only HTCondor's user may read.")
    storage_known_hosts: str = knob(PATH, "", "Their keys. A host with an unknown key is refused.")
    storage_options: tuple[str, ...] = knob(WORDS, "", "More options for ssh to them.")
    storage_checksum: str = knob(one_of(*CHECKSUMS), "adler32", "What is compared before a file gets its name.")
    transfer_hosts: tuple[str, ...] = knob(
        list_of(matching(HOST_PATTERN, ""), "a list of [user@]host[:port]"),
        "",
        "The supercomputer's hosts for moving data, if not LOGIN_HOSTS. They have the same credentials.",
    )
    stall_timeout: float = knob(duration(1), "2m", "A transfer in which nothing moves for this long reconnects.")
    max_stage_out: int = knob(count(1, 1000), "10", "How many transfers run at once to each storage host.")
    max_stage_in: int = knob(count(1, 1000), "5", "How many run at once from each, beside those.")
    max_backlog: int = knob(count(1, 10**6), "200", "While this many jobs wait for transfers, no new job matches.")
    min_free_space: int = knob(size("MB"), "20GB", "Nor does one while the shared filesystem has less room than this.")
    max_input_size: int = knob(size("MB", 1), "200GB", "The largest file or folder that an input URL may name.")
    keep_input: float = knob(duration(1), "1h", "How long after its last use an input stays for other jobs.")
    keep_failed_output: float = knob(
        duration(0),
        "2d",
        "How long output that could not be stored stays for rescue. Unless this is 0, it stays while its job is held.",
    )

    @property
    def endpoints(self) -> list[str]:
        return [*dict.fromkeys(urls.parse(prefix.url).host for prefix in self.storage)]
