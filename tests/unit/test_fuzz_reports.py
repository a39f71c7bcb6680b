"""Reports, from their file on the shared filesystem to all that the bridge makes of them."""

import base64
import os
import re

import classad2
from fuzzing import fuzzed
from samples import NODE, SITE, Clock, allocate, bridge

from condor_hooks.bridge import ledger
from condor_hooks.bridge.exchange import Exchange
from condor_hooks.bridge.self_tests import self_test
from condor_hooks.bridge.state import SiteState
from condor_hooks.bridge.store import Store
from condor_hooks.bridge.uids import UidPool
from condor_hooks.common import codec
from condor_hooks.common.files import remove_tree
from condor_hooks.data.storage.mounted import MountedStorage
from condor_hooks.hook import hook_fifo
from condor_hooks.hook.calls import Reply, Request
from condor_hooks.protocol import gpu_ads, messages
from condor_hooks.protocol.capabilities import RELEASE_AGENT, SELF_TEST, AgentInfo
from condor_hooks.protocol.gpus import Device, Findings, Survey
from condor_hooks.protocol.layout import NodeId
from condor_hooks.protocol.messages import Blob, Outcome, Progress, Report, Resources, TransferRequest
from condor_hooks.slots import configuration
from condor_hooks.slots.records import SlotList
from condor_hooks.workloads.registry import WORKLOADS

BUSY, NEW, CONNECTED = NodeId("0123abcd", "cn1"), NodeId("0123abcd", "cn2"), NodeId("4567abcd", "cn3")
ATTEMPT, URL, JOB = "a" * 24, "scp://storage/data", "ap#1.0#0"
HOST = configuration.Host({}, "bridge", configuration.Path("/log"), "startd", "advertise")
EXITED = Outcome("exited", 1, "why", 5.0, Blob(1024, 7))
RUNNING = Progress(
    stdout=messages.Tail(4, base64.b64encode(b"text").decode()),
    chirps={"ChirpA": messages.Chirp("1", False)},
    stages={
        "0": TransferRequest(f"{URL}/in", "", []),
        "1": TransferRequest("", "adler32", [messages.OutputFile("out", f"{URL}/out", 1, "00010001")]),
    },
    steps={"received": 1.0, "started": 2.0},
)
CLAIM = messages.ConnectedJob(JOB, {"Owner": "alice"}, 2, 1.0, 5.0)
LOAD = messages.StartdLoad(Resources(2, 100), 0.0, True, {"1": messages.Ending(JOB, EXITED)}, {"1": CLAIM})
GPUS = Survey([Device("GPU-1", "A100", 8000, 40000, 108, 1, True, "", Findings({"12.4": True}, 12080, 1.0))], 12040)
IDLE = Report(NODE, 0, {}, age=10.0, left=3600.0, services={"frontier": ""}, agent=RELEASE_AGENT)
TESTED = IDLE._replace(agent=AgentInfo("0.2.0", [SELF_TEST], "3.6.8 at /usr/bin/python3", "/tmp"))
KEY = self_test(bridge().hpc_sites["MN"], bridge().hpc_sites["MN"].node_type("")).key
REPORTS = [
    (NEW, TESTED._replace(self_test=messages.SelfTestResult(KEY))),
    (NEW, TESTED._replace(self_test=messages.SelfTestResult(KEY, "The site's prologue failed"))),
    (CONNECTED, TESTED._replace(load=LOAD, self_test=messages.SelfTestResult(KEY, "why", conclusive=False))),
    (BUSY, IDLE._replace(attempts={ATTEMPT: RUNNING})),
    (BUSY, IDLE._replace(attempts={ATTEMPT: RUNNING._replace(outcome=EXITED)})),
    (NEW, IDLE._replace(gpus=GPUS)),
    (CONNECTED, IDLE._replace(load=LOAD)),
    (CONNECTED, IDLE._replace(load=LOAD._replace(claims={"1": CLAIM._replace(outcome=EXITED)}))),
]


class Site:
    """It has a split node with a job whose hook listens, room for another, and room for a connected node."""

    def __init__(self, folder, knobs):
        self.folder, self.knobs, self.clock = folder, knobs, Clock()
        self.clock.now = 1.8e9
        for name in ("shared/reports", *(f"shared/{node.orders}" for node in (BUSY, NEW, CONNECTED))):
            (folder / name).mkdir(parents=True)
        state = self.state = self.load()
        allocate(state, BUSY.allocation, nodes=2)
        allocate(state, CONNECTED.allocation, connected=True)
        state.nodes.apply_report(BUSY, IDLE)
        self.uid = state.nodes.by_name[str(BUSY)].record.first_uid
        state.attempts.begin(str(BUSY), self.uid, Request("begin", ATTEMPT, JOB, share=Resources(1, 100)))
        state.attempts.announce(self.uid, ATTEMPT, 0, Blob(1, 2))
        self.attempt = state.attempts.find(self.uid, ATTEMPT)
        fifo = hook_fifo.hook_folder(knobs.slots_dir, BUSY, self.uid) / "bell"
        fifo.parent.mkdir(parents=True)
        os.mkfifo(fifo)
        self.hook = open(os.open(fifo, os.O_RDWR | os.O_NONBLOCK), "rb")  # noqa: SIM115
        self.exchange = Exchange(state, MountedStorage(str(folder), str(folder / "shared")))

    def load(self):
        knobs, store, clock = self.knobs, Store(self.folder / "state"), self.clock
        return SiteState(knobs, knobs.hpc_sites["MN"], store, UidPool(knobs.job_uids), WORKLOADS, 1, clock, clock)


@fuzzed
def test_no_report_harms_the_daemon_its_records_its_slots_or_its_hooks(cases, tmp_path):
    cases.words += [ATTEMPT, URL, JOB, "GPU-2", "12.4", "x86_64", "Owner", *messages.KINDS, *messages.NODE_STEPS]
    knobs = bridge({"CONDOR_HOOKS_STATE_DIR": str(tmp_path / "case"), SITE + "STORAGE": URL})
    for case in cases:
        remove_tree(str(tmp_path / "case"))
        site = Site(tmp_path / "case", knobs)
        with site.hook:
            for serial in range(8):
                node, report = case.choice(REPORTS)
                (site.folder / "shared" / node.report(serial)).write_bytes(case.sealed(report))
                site.clock.now += case.choice([0, 1, 100])
                site.exchange.tick()
                site.state.nodes.tend(0)
                site.state.usage.flush()
                check_what_others_are_told(site)
        if site.attempt.progress.outcome:
            cases.reach("result")
        site.state.attempts.end(site.uid, ATTEMPT)
        for name, node in site.state.nodes.by_name.items():
            cases.reach(name)
            cases.reach("unfit" if node.self_test.failure else "tested" if node.record.tested else "untested")
        check_what_is_stored(site)
    cases.expect("result", "unfit", "tested", str(NEW), str(CONNECTED))


def check_what_others_are_told(site):
    state = site.state
    assert all((summary.failure or "").isprintable() for summary in state.nodes.summaries().values())
    codec.dumps(state.job_usage())
    for slot in codec.unseal(SlotList, codec.seal(SlotList(state.nodes.slots()))).slots:
        text = configuration.render(site.knobs, HOST, slot)
        assert text.isascii() and len(text) < 200000 and not re.search(r"(?m)^INJECTED|\$\(INJECTED", text)
        assert slot.problem.isprintable() and len(slot.problem) < 1000
        if slot.gpus:
            for attributes in (gpu_ads.node(slot.gpus, "CMS"), gpu_ads.resource(slot.gpus)):
                assert {*classad2.ClassAd(f"[{';'.join(gpu_ads.lines(attributes))}]").keys()} == {*attributes}
    for orders in site.folder.glob("shared/*/*.orders/*"):
        codec.read(messages.Orders, orders)
        assert re.fullmatch("[0-9]{1,18}", orders.name)
        orders.unlink()
    codec.loads(Reply, codec.dumps(Reply(progress=site.attempt.progress)))
    assert re.fullmatch(rb"(wake\n|(ad|out|err) [\\0-9A-Za-z]+\n)*", site.hook.read() or b"")
    for transfer in state.transfers.in_use():
        assert all(re.match("/data(/|$)", path) and ".." not in path.split("/") for path in transfer.paths)


def check_what_is_stored(site):
    again = site.load()
    assert {*again.nodes.by_name} == {*site.state.nodes.by_name}
    for entry in ledger.Ledger(site.folder / ledger.FILE).between(0, 2**33):
        assert 0 <= entry.cpu_seconds <= entry.claimed + 1e-6 and entry.ended <= site.clock.now
        assert (entry.job + entry.ending).isprintable()
