"""What a node sends through a stream: its files, its packets, a session's messages, and chirp requests."""

import io
import socket
from types import SimpleNamespace

from fuzzing import encoded, fuzzed, survey
from samples import Clock

from condor_hooks.bridge.streams import StreamRelay
from condor_hooks.data.storage.mounted import MountedStorage
from condor_hooks.hook.chirp_gateway import Gateway, Rights
from condor_hooks.hook.session import show_output
from condor_hooks.protocol import capabilities, chirp, layout, session
from condor_hooks.protocol.layout import NodeId
from condor_hooks.protocol.messages import Blob, Order
from condor_hooks.protocol.stream import MAX_PACKET, SHELL, WINDOW, Packet, Stream, message

OURS, OTHER = "a" * 24, "b" * 24


@fuzzed
def test_a_streams_process_gets_only_its_own_plain_files_and_no_other_stays(cases, tmp_path):
    folder, node = tmp_path / "site" / layout.STREAMS, NodeId("0123abcd", "cn1")
    folder.mkdir(parents=True)
    (tmp_path / "key").write_text("the bridge's key")
    agent, record = SimpleNamespace(capabilities=[capabilities.STREAMS]), SimpleNamespace(order=Order(Blob(1, 1)))
    attempt, record.final = SimpleNamespace(node=SimpleNamespace(id=node, agent=agent), record=record), None
    attempts = SimpleNamespace(find=lambda *_: attempt, amend=lambda *_, **__: None)
    relay = StreamRelay(SimpleNamespace(clock=Clock(), attempts=attempts), None)
    with socket.socket() as unused:
        opened = relay.open(1, OTHER, OURS, SHELL, True, unused)
    cases.words += [OURS, OTHER, ".partial"]
    for case in cases:
        for number in range(5):
            name = encoded(case.near(f"{case.choice([OURS, OTHER])}.{number}")).translate(None, b"/\0")[:200]
            path = folder / f"{name.decode(errors='replace')[:70]}{number}"
            if case.sometimes():
                path.symlink_to(tmp_path / "key")
            else:
                path.write_bytes(name[:25].ljust(case.choice([30, 30, MAX_PACKET + 1])))
        relay.tick(MountedStorage(str(tmp_path), str(folder.parent)))
        packets = opened.to_process.take()
        cases.reach(bool(packets))
        assert all(packet.startswith(OURS.encode()) and len(packet) == 30 for packet in packets)
        for path in folder.iterdir():
            assert path.name.startswith(f"{OURS}.") and path.name.count(".") > 1
            path.unlink()
    assert [content for _, content in survey(tmp_path).values() if content] == [b"the bridge's key"]
    cases.expect(True, False)


@fuzzed
def test_no_packets_make_an_end_hold_more_than_a_window_or_send_what_was_not_written(cases):
    for case in cases:
        clock = Clock()
        stream, written, offset, unread = Stream(clock), case.randbytes(case.choice([0, 9000])), 0, 0
        stream.write(written)
        for _ in range(30):
            numbers = [0, 1, offset, len(written), len(written) + 1, WINDOW, 2**64 - 1]
            data = bytes(case.choice([0, 1, 200000, 200000]))
            acknowledged, start = (case.choice(numbers) if case.sometimes() else usual for usual in (0, offset))
            packet = Packet(acknowledged, start, case.sometimes(0.1), data).encode()
            stream.accept(case.garble(packet) if case.sometimes(0.2) else packet)
            offset, clock.now = offset + len(data), clock.now + case.choice([0, 30])
            for sent in map(Packet.decode, iter(stream.due_packet, None)):
                assert sent.data == written[sent.offset : sent.offset + len(sent.data)] and not sent.is_last
        while stream.is_readable and (data := stream.read(WINDOW)):
            unread += len(data)
        cases.reach(unread > WINDOW // 2)
        assert unread <= WINDOW
    cases.expect(True, False)


@fuzzed
def test_a_session_shows_only_stdout_and_stderr_and_ends_with_a_possible_status(cases):
    for case in cases:
        kinds = [case.choice([session.STDOUT, session.STDERR]) for _ in range(3)]
        data = b"".join(message(kind, encoded(case.text())) for kind in kinds) + message(session.EXIT, b"\7")
        data, shown = case.garble(data) if case.sometimes(2) else data, []
        try:
            assert 0 <= show_output(io.BytesIO(data).read, lambda *piece, shown=shown: shown.append(piece)) < 256
            cases.reach("ended")
        except ConnectionError:
            cases.reach("refused")
        assert all(descriptor in (1, 2) and body in data for descriptor, body in shown)
    cases.expect("ended", "refused")


@fuzzed
def test_the_starter_gets_only_whole_requests_that_the_jobs_ad_allows(cases):
    known = {**chirp.FILE_REQUESTS, **chirp.JOB_REQUESTS}
    cases.words += [*known, "getfile", "putfile", "Owner", "\nset_job_attr Owner 1\n", str(2**31), "\\\n"]
    for case in cases:
        rights = Rights(case.random() < 0.7, case.random() < 0.7, ["Chirp*"], {chirp.STDOUT: "o u t"})
        asked, messages = [], [message(chirp.REQUEST, b"open file w 0\n")]
        for verb in case.choices([*known, "write", "set_job_attr"], k=20):
            words = [verb, *("ChirpA" if letter == "t" else "5" for letter in known[verb])]
            line, kind = " ".join(map(case.near, words)), chirp.REQUEST
            if case.random() < 0.2:
                line, kind = case.near("0"), case.choice([chirp.STDOUT, chirp.STDERR, 9])
            body = encoded(f"{line}\n{case.near('12345') if 's' in known[verb] else ''}")
            messages.append(message(kind, case.garble(body) if case.sometimes(0.3) else body))
        answers = []
        gateway = Gateway(lambda request, asked=asked: asked.append(request) or b"5\n", rights)
        gateway.serve(io.BytesIO(b"".join(messages)).read, answers.append)
        assert len(answers) == len(messages)
        for line, _, data in (request.partition(b"\n") for request in asked):
            verb, *arguments = words = chirp.split(line.decode(errors="surrogateescape"))
            cases.reach(verb)
            assert chirp.data_size(words) == len(data) and len(line) <= chirp.MAX_LINE and b"\0" not in line
            is_streaming = verb in ("pwrite", "close") or words[:3] == ["open", "o u t", "wc"]
            assert is_streaming or (rights.files if verb in chirp.FILE_REQUESTS else rights.updates)
            assert verb != "set_job_attr" or (arguments[0].lower().startswith("chirp") and arguments[0].isidentifier())
    cases.expect("write", "pwrite", "set_job_attr", "get_job_attr", "rename")
