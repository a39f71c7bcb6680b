"""A site's status as lines of text."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence

from condor_hooks.common.tables import table, visible
from condor_hooks.common.times import format_time
from condor_hooks.status import budget
from condor_hooks.status.diagnosis import prospect
from condor_hooks.status.records import AllocationStatus, DrainStatus, SiteStatus
from condor_hooks.status.statistics import SiteStatistics


def lines(status: SiteStatus, max_allocations: int | None) -> list[str]:
    """A reason may quote what a job has written on the supercomputer, so control characters are escaped."""
    body = [*_summary(status), *_allocations(status.allocations, max_allocations)]
    if status.links:
        body.append("  Links: " + ", ".join(f"{link.name} {link.state}" for link in status.links))
    body += [*_batches(status.statistics), *_transfers(status.statistics), *_services(status.statistics)]
    return [visible(line.replace("\n", " ")) for line in body]


def drain_in_words(drain: DrainStatus) -> str:
    whom = f"the allocation {drain.allocation}" if drain.allocation else "the site"
    times = (("no job starts from", drain.start), ("jobs are ended at", drain.deadline), ("it lapses at", drain.until))
    said = ", ".join(f"{words} {format_time(time)}" for words, time in times if time is not None)
    return f"{f'the node {drain.node} of ' if drain.node else ''}{whom}: {said}"


def _summary(status: SiteStatus) -> Iterator[str]:
    usage, disk, agents = status.statistics.usage, status.statistics.disk, status.statistics.agents
    shared = "; all share a person's link" if status.shared_link else ""
    if status.session_limit is not None:
        shared += f", on which sshd's MaxSessions is {status.session_limit}"
    yield f"{status.site}: {status.order}; {budget.headline(status)}{shared}"
    yield f"  New jobs: {status.reason}"
    yield from (f"  ALARM: {text}" for text in dict.fromkeys(status.alarms.values()))
    if status.knob_problem and not status.refusals:
        yield "  The knobs on disk are wrong: `condor-hooks check --knobs` says how."
    if status.problem:
        yield f"  What follows is {status.seconds_ago} s old."
    yield from budget.lines(status.balance)
    yield from (f"  Drain of {drain_in_words(drain)}" for drain in status.drains)
    yield "  Cores: " + ", ".join(f"{cores} {state}" for state, cores in status.cores.items())
    if usage and any(usage.jobs.values()):
        yield "  Jobs: " + ", ".join(f"{jobs} {phase}" for phase, jobs in usage.jobs.items() if jobs)
    if agents:
        yield "  Agents: " + ", ".join(f"{nodes} of version {version}" for version, nodes in sorted(agents.items()))
    if found := status.statistics.confinement:
        yield "  Confinement: " + ", ".join(f"{name} {found[name].mechanism}" for name in sorted(found))
    if disk and disk.used_bytes is not None:
        limit = f" of {disk.limit_bytes / 2**30:.1f}" if disk.limit_bytes else ""
        files = f", {disk.used_files} of {disk.limit_files} files" if disk.limit_files else ""
        yield f"  Disk: {disk.used_bytes / 2**30:.1f}{limit} GiB{files}"
    yield from (f"  {node_type.name} ({node_type.policy}): {node_type.note}" for node_type in status.node_types)


def _allocations(allocations: Sequence[AllocationStatus], limit: int | None) -> Iterator[str]:
    rows, shown = [["ALLOCATION", "TYPE", "BATCH ID", "STATE", "NODES", "JOBS", "LEFT", ""]], allocations[:limit]
    for held in shown:
        left = "" if held.seconds_left is None else "{}:{:02}".format(*divmod(held.seconds_left // 60, 60))
        nodes, jobs = f"{held.nodes_alive}/{held.nodes}", "yes" if held.busy else "no"
        rows.append(
            [held.name, held.node_type, held.batch_id, held.state, nodes, jobs, left, held.reason or prospect(held)]
        )
    yield from _table(rows)
    if others := collections.Counter(held.state for held in allocations[len(shown) :]):
        counts = ", ".join(f"{count} {state}" for state, count in others.most_common())
        yield f"  More allocations, which --all lists: {counts}"


def _batches(statistics: SiteStatistics) -> list[str]:
    rows = [
        [name, str(one.jobs), str(one.paused), one.problem or one.trouble] for name, one in statistics.batches.items()
    ]
    return _table([["BATCH", "JOBS", "AWAY", ""], *rows])


def _transfers(statistics: SiteStatistics) -> list[str]:
    rows = [["TRANSFERS", "PENDING", "ACTIVE", "DONE", "FAILED", "MB/S", "MEAN WAIT", "MEAN RUN", "OLDEST", ""]]
    for direction, queue in statistics.directions.items():
        counts, ended = (queue.pending, queue.active, queue.done, queue.failed), max(1, queue.done + queue.failed)
        seconds = queue.waiting_seconds / ended, queue.active_seconds / ended, queue.longest_wait
        rate, times = f"{queue.bytes_per_second / 1e6:.1f}", map("{:.0f} s".format, seconds)
        rows.append([direction, *map(str, counts), rate, *times, queue.trouble])
    lines = _table(rows)
    if statistics.transfers and statistics.transfers.read_problem:
        lines += table([[f"No job that reads from the storage starts: {statistics.transfers.read_problem}."]])
    return lines


def _services(statistics: SiteStatistics) -> list[str]:
    services, tunnels = [["SERVICE", "NODES", "VERSION", "AGE", ""]], [["TUNNEL", "NODES", "MB", ""]]
    if site := statistics.services:
        for name, service in site.services.items():
            age = "" if service.age is None else f"{service.age} s"
            services.append([name, f"{service.nodes_up}/{site.nodes}", service.version, age, service.problem])
        for name, tunnel in site.tunnels.items():
            tunnels.append([name, f"{tunnel.nodes_up}/{site.nodes}", f"{tunnel.bytes / 1e6:.1f}", tunnel.problem])
    return _table(services) + _table(tunnels)


def _table(rows: list[list[str]]) -> list[str]:
    """A table that has only its headings is left out."""
    return table(rows) if rows[1:] else []
