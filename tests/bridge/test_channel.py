import pytest
from hypothesis import given
from hypothesis import strategies as st

from twinpool.bridge import channel
from twinpool.bridge.channel import Broken, Channel, WrongVersion
from twinpool.bridge.messages.attempts import Abort, Stepped, Tokens
from twinpool.bridge.messages.base import Message
from twinpool.bridge.messages.drafts import Verifying
from twinpool.bridge.messages.kv import KvChunk


def chunk(size=1 << 20):
    return KvChunk("a", "float16", (0, 1), (0, 1), (0, 1), 0, memoryview(bytes(size)))


def test_bulk_waits_for_the_receiver_and_goes_on_when_it_acknowledges():
    sender, receiver, frames = Channel(), Channel(), []
    while sender.has_room:
        frames.append(sender.seal(chunk(), 0))
    assert sum(map(len, frames)) <= channel.BULK_WINDOW_BYTES + len(frames[0])
    assert receiver.open(memoryview(frames[0]), 0) == chunk()
    assert sender.open(memoryview(receiver.acknowledgement(0)), 0) is None
    assert sender.has_room


def test_a_peer_that_never_reads_is_lost_before_memory_is():
    sender = Channel()
    with pytest.raises(Broken, match="does not read"):
        for _ in range(channel.WINDOW_BYTES >> 20):
            sender.seal(chunk(), 0)


def test_an_oversize_message_is_refused_before_it_is_sent():
    with pytest.raises(Broken, match="too large"):
        Channel().seal(chunk(channel.MAX_FRAME_BYTES), 0)


@pytest.mark.parametrize("order", [[1], [0, 0], [0, 2]])
def test_a_lost_or_repeated_frame_is_noticed(order):
    sender, receiver = Channel(), Channel()
    frames = [sender.seal(Abort("a"), 0) for _ in range(3)]
    with pytest.raises(Broken, match="interrupted"):
        for index in order:
            receiver.open(memoryview(frames[index]), 0)


def test_silence_breaks_a_channel_only_while_something_is_unconfirmed():
    sender, receiver = Channel(), Channel()
    receiver.open(memoryview(sender.seal(Abort("a"), 100)), 100)
    sender.check_alive(101)
    with pytest.raises(Broken, match="did not answer"):
        sender.check_alive(110)
    assert receiver.acknowledgement(100) is None
    sender.open(memoryview(receiver.acknowledgement(101)), 101)
    sender.check_alive(1000)


def test_another_version_is_named():
    frame = Channel().seal(Abort("a"), 0)
    frame[0] = 99
    with pytest.raises(WrongVersion, match="version 99"):
        Channel().open(memoryview(frame), 0)


@pytest.mark.parametrize(
    "message", [Verifying("a", 0, [-1]), Verifying("a", -1, []), Abort("a" * 200)]
)
def test_values_out_of_range_are_malformed(message):
    with pytest.raises(Broken, match="malformed"):
        Channel().open(memoryview(Channel().seal(message, 0)), 0)


@given(st.integers(0, 40), st.binary(max_size=8))
def test_a_damaged_frame_gives_a_message_or_breaks_the_channel(at, junk):
    frame = Channel().seal(Stepped([Tokens("attempt", 3, [1, 2, 3], "stop")]), 0)
    frame[at : at + 4] = junk
    try:
        assert isinstance(Channel().open(memoryview(frame), 0), Message | None)
    except Broken as reason:
        assert str(reason)
