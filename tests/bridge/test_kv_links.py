"""Two workers' KV links on the real transports. Their other messages cross in memory."""

import gc
import logging
import os
import sys
import time
from collections import deque

import numpy as np
import psutil
import pytest

from processes import wait_for
from twinpool.bridge.kv.links import INLINE_BYTES, PULL_SECONDS, SLOTS, KvLinks
from twinpool.bridge.kv.nixl import Nixl
from twinpool.bridge.kv.shm import SharedMemory
from twinpool.bridge.messages.kv import KvChunk, KvDeclined
from twinpool.worker.kv.transports import transports_for


class End:
    def __init__(self, *transports):
        self.inbox, self.arrived, self.other = deque(), [], None
        self.links = KvLinks(self, transports, self._deliver)

    def _deliver(self, peer, chunk, now):
        self.arrived.append((chunk.id, bytes(chunk.data)))

    def send(self, peer, message, now):
        self.other.inbox.append(message)

    def has_room(self, peer):
        return True

    def bandwidth(self, peer):
        return None

    def move(self):
        while self.inbox:
            self.links.hear("peer", self.inbox.popleft(), time.monotonic())
        self.links.pump(time.monotonic())

    def try_to_send(self, id, data):
        if (buffer := self.links.buffer("peer", time.monotonic())) is None:
            return False
        (part := buffer[: len(data)])[:] = np.frombuffer(data, np.uint8)
        self.links.send("peer", KvChunk(id, "", *[(0, 1)] * 3, 0, part.data), time.monotonic())
        return True


def pair(ours, theirs):
    sender, receiver = End(*ours), End(*theirs)
    sender.other, receiver.other = receiver, sender
    return sender, receiver


def carry(sender, receiver, count=3 * SLOTS):
    """Returns the transport that it took."""
    chance, before = np.random.default_rng(0), len(receiver.arrived)
    chunks = [(str(n), chance.bytes(chance.integers(1, INLINE_BYTES))) for n in range(count)]
    left = deque(chunks)

    def has_arrived():
        while left and sender.try_to_send(*left[0]):
            left.popleft()
        receiver.move(), sender.move()
        return len(receiver.arrived) == before + count

    wait_for(has_arrived)
    assert receiver.arrived[before:] == chunks
    return sender.links.transport_to("peer")[0]


@pytest.fixture
def nixl(monkeypatch):
    if sys.platform != "linux":
        pytest.skip("NIXL is for Linux")
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    monkeypatch.setenv("UCX_TLS", "tcp,self")
    return Nixl(on_loopback=True)


@pytest.mark.parametrize("name", ["zmq", "shm", "nixl"])
def test_each_transport_carries_chunks_whole_and_leaves_nothing_behind(name, tmp_path, request):
    transports = {"zmq": [], "shm": [SharedMemory(tmp_path)]}.get(name)
    transports = [request.getfixturevalue("nixl")] if transports is None else transports
    process = psutil.Process()
    gc.collect()
    before = process.num_fds(), process.num_threads()
    sender, receiver = pair(transports, transports)
    assert carry(sender, receiver) == carry(receiver, sender) == name
    assert name == "zmq" or sender.links.transport_to("peer")[1] > 1e6
    assert not [*tmp_path.iterdir()]  # So a killed worker leaves no file.
    sender.try_to_send("late", b"x"), receiver.move()
    sender.links.lose("peer"), receiver.links.lose("peer")
    assert process.num_fds() <= before[0] and process.num_threads() <= before[1]


def test_a_sender_waits_for_a_receiver_that_does_not_pull(tmp_path):
    sender, receiver = pair(*[[SharedMemory(tmp_path)]] * 2)
    carry(sender, receiver, 1)
    sent = [sender.try_to_send(str(n), bytes([n])) for n in range(SLOTS + 1)]
    assert sent == [True] * SLOTS + [False]
    receiver.move()
    assert receiver.arrived[1:] == [(str(n), bytes([n])) for n in range(SLOTS)]


@pytest.mark.parametrize(
    ("ours", "theirs", "level", "said"),
    [
        ("a", "b", logging.INFO, "do not share"),
        ("a", None, logging.INFO, "--kv-transport"),
        ("missing", "missing", logging.WARNING, "No such file"),
    ],
)
def test_shared_memory_that_is_not_shared_falls_back_and_says_so(
    tmp_path, caplog, ours, theirs, level, said
):
    caplog.set_level(logging.INFO, "twinpool")
    for name in "ab":
        (tmp_path / name).mkdir()
    ends = pair(*([SharedMemory(tmp_path / name)] if name else [] for name in (ours, theirs)))
    assert carry(*ends) == "zmq"
    (record,) = caplog.records
    assert record.levelno == level and said in record.getMessage()
    assert not any(path.is_file() for path in tmp_path.rglob("*"))


def test_a_pull_that_stalls_is_reported_lost_and_the_next_transport_takes_over(
    nixl, tmp_path, caplog
):
    sender, receiver = pair(*[[nixl, SharedMemory(tmp_path)]] * 2)
    assert carry(sender, receiver) == "nixl"
    receiver.links._inlets["peer"].reader.pull = lambda *_: lambda: None
    sender.try_to_send("stalled", b"x"), receiver.move()
    receiver.links.pump(time.monotonic() + PULL_SECONDS + 1)
    assert receiver.arrived[-1] == ("stalled", b"")
    sender.move()
    assert carry(sender, receiver) == "shm" and "does not go by nixl" in caplog.text


def test_a_sender_gives_up_on_a_receiver_that_has_forgotten_its_buffer(tmp_path):
    sender, receiver = pair(*[[SharedMemory(tmp_path)]] * 2)
    carry(sender, receiver, 1)
    receiver.links.lose("peer")
    sender.try_to_send("lost", b"x"), receiver.move(), sender.move()
    sender.links.pump(time.monotonic() + 3 * PULL_SECONDS)
    assert carry(sender, receiver) == "zmq"


def test_a_late_answer_to_an_earlier_offer_is_ignored(tmp_path):
    sender, receiver = pair(*[[SharedMemory(tmp_path)]] * 2)
    carry(sender, receiver, 1)
    receiver.send("", KvDeclined("nixl", "late", True), 0)
    assert carry(sender, receiver) == "shm"


def test_a_buffer_that_a_killed_sender_had_offered_is_removed(tmp_path):
    for _ in range(2):
        SharedMemory(tmp_path).stage(np.zeros(10, np.uint8))
    old, new = tmp_path.iterdir()
    os.utime(old, (0, 0))
    SharedMemory(tmp_path)
    assert [*tmp_path.iterdir()] == [new]


def test_a_chunk_outside_the_buffer_harms_only_its_transfer(tmp_path):
    sender, receiver = pair(*[[SharedMemory(tmp_path)]] * 2)
    carry(sender, receiver, 1)
    sender.send("", KvChunk("bad", "", *[(0, 1)] * 3, 0, memoryview(b""), 0, (0, 2**30)), 0)
    receiver.move(), sender.move()
    assert receiver.arrived[-1] == ("bad", b"") and carry(sender, receiver) == "zmq"


def test_nixl_is_used_only_where_it_is_named_and_its_absence_is_announced(monkeypatch, caplog):
    def names(option):
        return [transport.name for transport in transports_for(option, True, None)]

    assert (names("auto"), names("shm"), names("zmq")) == (["shm"], ["shm"], [])
    monkeypatch.setitem(sys.modules, "nixl", None)
    assert names("nixl") == ["shm"] and "twinpool[nixl]" in caplog.text
