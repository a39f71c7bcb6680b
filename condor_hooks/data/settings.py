"""A site's knobs for the transfer queue."""

from __future__ import annotations

import ipaddress
import re
from dataclasses import dataclass

from condor_hooks.condor.knobs import PATH, WORDS, KnobType, count, duration, knob, list_of, matching, one_of, size
from condor_hooks.data import prefixes
from condor_hooks.data.storage import urls
from condor_hooks.protocol.messages import CHECKSUMS, UNCONFINED
from condor_hooks.ssh import HOST_PATTERN

_ALWAYS = urls.PROTOCOLS.keys() - {"https"}


def _redirect(text: str) -> str:
    if "/" in text:
        return str(ipaddress.ip_network(text, strict=False))
    if not re.fullmatch(r"(\*|(\w[\w-]*)?\*\.\w[\w.-]*|\w[\w.-]*)(:\d{1,5})?", text, re.ASCII):
        raise ValueError(text)
    return text


@dataclass(frozen=True)
class TransferSettings:
    storage: tuple[prefixes.Prefix, ...] = knob(
        KnobType(
            "a list of scp://[user@]host[:port]/folder, or the like with root://, roots://, davs:// or https:// and no "
            "user, each perhaps followed by read-only, shared or shared(MEMBERS)",
            prefixes.parse,
        ),
        "",
        "The folders that jobs may use. A name in a path may have one of {owner}, {user}, {vo}, {subject} and {issuer}."
        " A job with a URL of another protocol than these does not match, unless HTCondor has its own plugin.",
    )
    storage_key: str = knob(
        PATH, "", "The private key for the SSH hosts among those, which only HTCondor's user may read."
    )
    storage_known_hosts: str = knob(PATH, "", "Their keys. A host with an unknown key is refused.")
    storage_options: tuple[str, ...] = knob(WORDS, "", "More options for ssh to them.")
    storage_token: str = knob(PATH, "", "A file with the site's token for the other hosts, for jobs that bring none.")
    storage_proxy: str = knob(PATH, "", "The same for an X.509 proxy. Only HTCondor's user may read either file.")
    storage_ca: str = knob(
        PATH, "", "The folder of their CAs. If empty, /etc/grid-security/certificates, or without that the system's."
    )
    storage_redirects: tuple[str, ...] = knob(
        list_of(KnobType("", _redirect), "a list of host[:port], *.domain, or networks such as 192.0.2.0/24"),
        "",
        "The further hosts to which those may redirect, and which then get the credential too.",
    )
    storage_checksum: str = knob(one_of(*CHECKSUMS), "adler32", "What is compared before a file gets its name.")
    transfer_hosts: tuple[str, ...] = knob(
        list_of(matching(HOST_PATTERN, ""), "a list of [user@]host[:port]"),
        "",
        "The supercomputer's hosts for moving data, if not LOGIN_HOSTS. They have the same credentials.",
    )
    stall_timeout: float = knob(duration(1), "2m", "A transfer in which nothing moves for this long reconnects.")
    max_stage_out: int = knob(count(1, 1000), "10", "How many transfers run at once to each storage host.")
    max_stage_in: int = knob(count(1, 1000), "5", "How many run at once from each, beside those.")
    bandwidth: int = knob(size("MB"), "0", "What all transfers together may move in a second. If 0, there is no limit.")
    output_share: int = knob(count(1, 99), "50", "The percentage of that which output gets while input moves too.")
    max_transfer_wait: float = knob(
        duration(1), "1d", "A job is held once its transfer has been tried for this long without progress."
    )
    max_backlog: int = knob(count(1, 10**6), "200", "While the output of this many jobs waits, no new job matches.")
    min_free_space: int = knob(size("MB"), "20GB", "Nor does one while the shared filesystem has less room than this.")
    max_read_backlog: int = knob(
        count(1, 10**6), "50", "While this many jobs, or MAX_BACKLOG, wait for input, no job that reads matches."
    )
    max_input_size: int = knob(size("MB", 1), "200GB", "The largest file or folder that an input URL may name.")
    input_cache_size: int = knob(size("GB", 1), "2TB", "The most that all inputs take up on the shared filesystem.")
    keep_input: float = knob(duration(1), "1h", "How long after its last use an input stays for other jobs.")
    keep_failed_output: float = knob(
        duration(0),
        "2d",
        "How long output that could not be stored stays for rescue. Unless this is 0, it stays while its job is held.",
    )

    @property
    def prefix_urls(self) -> list[urls.Url]:
        return [urls.parse(prefix.url) for prefix in self.storage]

    @property
    def endpoints(self) -> list[str]:
        return [*dict.fromkeys(url.endpoint for url in self.prefix_urls)]

    @property
    def ssh_hosts(self) -> list[str]:
        return [*dict.fromkeys(url.host for url in self.prefix_urls if url.protocol == urls.SSH)]

    @property
    def xrootd_servers(self) -> list[str]:
        """Those for which a node can stand in, which cannot listen on a privileged port or have another address."""
        addresses = (url.address for url in self.prefix_urls if url.protocol == urls.XROOTD)
        return sorted({f"{host}:{port}" for host, port in addresses if port >= 1024 and host.strip("0123456789.")})

    def xrootd_servers_of_node(self, with_grid: bool, confinement: str | None) -> list[str]:
        """Those for which a node can stand in. That takes a hosts file of the job's own, and so a confinement."""
        return self.xrootd_servers if with_grid and confinement != UNCONFINED else []

    def schemes(self, with_grid: bool = True) -> list[str]:
        """Those of the queue. HTCondor's own plugin keeps https://, with all the web, unless a prefix is spelled so."""
        protocols = {url.protocol for url in self.prefix_urls if with_grid or url.protocol == urls.SSH}
        spelled = {url.scheme for url in self.prefix_urls}
        return [name for name in urls.PROTOCOLS if urls.PROTOCOLS[name] in protocols and name in {*spelled, *_ALWAYS}]
