"""The transfer queue's order, its check of requests, and the input cache."""

import pytest
from samples import SITE, Clock, bridge, site

from condor_hooks.common.errors import Error
from condor_hooks.condor import jobad
from condor_hooks.data import prefixes
from condor_hooks.data.input_cache import InputCache
from condor_hooks.data.transfer_queue import TransferQueue
from condor_hooks.protocol.messages import OutputFile, TransferRequest, TransferResult

STORAGE = "scp://cms@a/data/cms, sftp://b:2222/"


def out(name, host="a"):
    url = f"scp://a/data/cms/{name}" if host == "a" else f"scp://b:2222/{name}"
    return TransferRequest("", "adler32", [OutputFile(name, url, 1, "sum")])


def inward(name):
    return TransferRequest(f"scp://a/data/cms/{name}", "", [])


def numbered(*requests):
    return {str(number): request for number, request in enumerate(requests)}


def taken(queue, **options):
    return [*iter(lambda: queue.take(**options), None)]


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def queue(clock):
    return TransferQueue(site(STORAGE=STORAGE, MAX_STAGE_OUT=2, MAX_STAGE_IN=3, MAX_BACKLOG=3).staging, {}, clock)


def test_each_host_and_direction_has_its_own_limit(queue):
    queue.want("greedy", numbered(*(inward(str(number)) for number in range(50))))
    assert len(taken(queue)) == 3
    for job in "xyz":
        queue.want(job, numbered(out(job), out(job, "b")))
    assert (
        sorted((transfer.endpoint, transfer.direction) for transfer in taken(queue))
        == [("b:2222", "out")] * 2 + [("cms@a", "out")] * 2
    )


def test_jobs_take_turns_and_so_do_directions_on_a_shared_link(queue):
    queue.want("many", numbered(*map(out, "abcd")))
    queue.want("few", numbered(out("e")))
    queue.want("reader", numbered(*map(inward, "fg")))
    order = []
    while running := taken(queue, alone=True):
        (transfer,) = running
        order.append(transfer.paths[0][-1])
        queue.finish(transfer, TransferResult())
    assert "".join(order) == "afegbcd"


def test_one_url_is_fetched_by_one_transfer_at_a_time(queue):
    for job, name in (("x", "same"), ("y", "./same"), ("z", "other")):
        queue.want(job, numbered(inward(name)))
    first, other = taken(queue)
    assert (first.requester, other.requester) == ("x", "z")
    queue.finish(first, TransferResult())
    assert [transfer.requester for transfer in taken(queue)] == ["y"]


def test_waiting_and_problems_never_end_a_transfer_and_are_counted(queue, clock):
    requests = numbered(out("a"))
    queue.want("job", requests)
    for _ in range(2000):
        (transfer,) = taken(queue)
        clock.now += 1
        queue.postpone(transfer, "down")
        assert not taken(queue)
        clock.now += 60
    figures = queue.statistics().directions["out"]._asdict()
    assert (figures["pending"], figures["longest_wait"], figures["trouble"]) == (1, 122000, "down")
    assert queue.want("job", requests) == {} and queue.waits("job")
    queue.finish(queue.take(), TransferResult(size=1))
    assert queue.want("job", requests) == {"0": TransferResult(size=1, waited=120000, active=2000)}
    figures = queue.statistics().directions["out"]._asdict()
    assert [figures[name] for name in ("pending", "active", "done", "failed", "waiting_seconds")] == [
        0,
        0,
        1,
        0,
        120000,
    ]


def test_what_is_no_longer_asked_for_is_dropped(queue, clock):
    queue.want("job", numbered(*map(out, "abc")))
    queue.want("plugin", numbered(inward("a")), lease=30)
    clock.now += 31
    running = taken(queue)
    queue.want("job", {})
    assert [transfer.wanted for transfer in queue.in_use()] == [False, False]
    for transfer in running:
        queue.postpone(transfer, "stopped")
    clock.now += 100
    assert not taken(queue) and not queue.in_use()


def test_the_limit_on_waiting_counts_jobs_and_not_files(queue):
    queue.want("w", numbered(inward("a")))
    queue.want("x", numbered(*map(out, "abcdefg")))
    queue.want("y", numbered(out("a")))
    assert not queue.problem
    queue.want("z", numbered(out("b")))
    assert queue.problem == "at least 3 jobs wait in the transfer queue"


@pytest.mark.parametrize(
    "requests",
    [
        {"../1": out("a")},
        {"0": out("\ud800")},
        {"0": TransferRequest("", "adler32", [OutputFile("x", "scp://a/data/cms/\ud800/x", 1, "sum")])},
        {"0": TransferRequest("", "adler32", [OutputFile("x", "scp://a/data/cms", 1, "sum")])},
        {"0": TransferRequest("", "md5", out("a").parcels)},
        {"0": TransferRequest("", "adler32", [])},
        {"0": TransferRequest("", "adler32", [*out("a").parcels, *out("a", "b").parcels])},
        {"0": TransferRequest("", "adler32", [OutputFile("../../key", "scp://a/data/cms/x", 1, "sum")])},
    ],
)
def test_a_forged_request_fails_without_a_transfer(queue, requests):
    (result,) = queue.want("job", requests).values()
    assert result.error and not taken(queue)


@pytest.mark.parametrize(
    ("url", "host", "path"),
    [
        ("scp://a/data/cms/x y", "cms@a", "/data/cms/x y"),
        ("SFTP://cms@A:22//data/./cms/%2e%2e", "cms@a", "/data/cms/%2e%2e"),
        ("scp://b:2222/~/x", "b:2222", "/~/x"),
    ],
)
def test_a_url_within_a_prefix_is_admitted(url, host, path):
    assert prefixes.admit(url, site(STORAGE=STORAGE).staging.storage)[1:] == (host, path)


@pytest.mark.parametrize(
    "rest", ["a/data/cms2", "a/data/cms/../x", "a/data", "root@a/data/cms/x", "a:23/data/cms", "b/x"]
)
def test_any_other_is_refused(rest):
    with pytest.raises(Error, match="is not in this site's storage, which is scp://cms@a/data/cms, "):
        prefixes.admit(f"scp://{rest}", site(STORAGE=STORAGE).staging.storage)


@pytest.mark.parametrize(
    "text", ["a:/data", "scp://a", "scp://a/~/data", "scp://a/data/../x", "http://a/data", "root://me@a//data"]
)
def test_a_wrong_prefix_is_refused(text):
    with pytest.raises(Error, match=f"{SITE}STORAGE = .*expected a list of scp://"):
        bridge(STORAGE=text)


def test_an_input_stays_while_it_is_used_and_failed_output_for_its_time(clock):
    cache = InputCache(site(KEEP_INPUT=100, KEEP_FAILED_OUTPUT=1000).staging, {}, clock)
    used, unused = cache.put("used", 1).folder, cache.put("unused", 1).folder
    cache.keep_output("job.0")
    clock.now += 99
    assert cache.folders(["used"]) == {used, unused, "job.0"}
    clock.now += 99
    assert cache.folders([]) == {used, "job.0"} and cache.find("unused") is None
    clock.now += 900
    assert cache.folders([]) == {*cache.expired_outputs()} == {"job.0"}


def test_remaps_are_read_as_htcondor_reads_them():
    ad = jobad.Ad(rb'TransferOutputRemaps = " a b = x=y ; c\=d=e\;f;a b = later; no sign; g\h =;"')
    assert jobad.remaps(ad) == {"a b": "x=y", "c=d": "e;f", "g\\h": ""}
