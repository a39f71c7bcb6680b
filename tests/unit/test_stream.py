"""The two ends of a stream, with a carrier between them that the test controls."""

import random

import pytest

from condor_hooks.protocol.stream import MAX_DATA, WINDOW, Packet, Stream


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def due(stream):
    return [*iter(stream.due_packet, None)]


def available(stream):
    """What can be read without waiting, and whether that is all."""
    data = bytearray()
    while stream.is_readable:
        if not (more := stream.read(1 << 20)):
            return data, True
        data += more
    return data, False


@pytest.mark.parametrize("seed", range(25))
def test_both_directions_arrive_whole_though_packets_are_lost_repeated_damaged_and_reordered(seed):
    chance, clock = random.Random(seed), Clock()
    ends = Stream(clock), Stream(clock)
    sizes = [0, 1, 100, 5000, MAX_DATA + 1]
    unwritten = [[chance.randbytes(chance.choice(sizes)) for _ in range(chance.randrange(12))] for _ in ends]
    expected, received = [b"".join(pieces) for pieces in unwritten], [b"", b""]
    under_way, has_ended = [], [False, False]
    while not all(has_ended):
        clock.now += chance.choice([0.01, 0.5, 4])
        assert clock.now < 20000
        for number, end in enumerate(ends):
            end.write(unwritten[number].pop(0)) if unwritten[number] else end.finish()
            for packet in due(end):
                copies = chance.choice([[], [packet], [packet], [packet] * 2, [packet[:-1]], [packet[:9]]])
                under_way += [(ends[1 - number], copy) for copy in copies]
            data, has_ended[number] = available(end)
            received[1 - number] += data
        chance.shuffle(under_way)
        for _ in range(chance.randint(0, len(under_way))):
            end, packet = under_way.pop()
            end.accept(packet)
    assert received == expected


def test_a_key_and_its_echo_cost_three_packets_and_then_an_idle_stream_sends_none():
    clock = Clock()
    user, shell = Stream(clock), Stream(clock)
    user.write(b"k")
    shell.accept(*due(user))
    shell.write(shell.read(9))
    user.accept(*due(shell))
    assert (user.read(9), due(user)) == (b"k", [])
    clock.now += 1
    shell.accept(*due(user))
    clock.now += 1000
    assert due(user) == due(shell) == []


def test_an_end_that_does_not_read_is_sent_one_window_and_then_little_until_it_does():
    clock = Clock()
    sender, receiver = Stream(clock), Stream(clock)
    sender.write(bytes(WINDOW + 7))
    for packet in due(sender):
        receiver.accept(packet)
    repeated = 0
    for clock.now in range(3600):
        repeated += sum(map(len, due(sender)))
    assert 0 < repeated < 1 << 20 and len(available(receiver)[0]) == WINDOW
    sender.accept(*due(receiver))
    assert [Packet.decode(packet).data for packet in due(sender)] == [bytes(7)]


def test_an_abort_does_not_look_like_the_end_of_the_data():
    stream = Stream()
    stream.accept(Packet(0, 0, False, b"part").encode())
    stream.abort("the node is gone")
    assert stream.read(9) == b"part"
    for use in (lambda: stream.read(1), lambda: stream.write(b"x")):
        with pytest.raises(ConnectionError, match="the node is gone"):
            use()
    assert [*stream.packets()] == []
