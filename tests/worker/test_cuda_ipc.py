"""KV by CUDA IPC, with host memory in place of the cards'. The handles are CUDA's own type."""

import ctypes
import logging
import sys
from collections import Counter, deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from twinpool.bridge.kv.links import KvLinks
from twinpool.bridge.kv.shm import SharedMemory
from twinpool.kvcache.device import DeviceCache
from twinpool.kvcache.layout import KvFormat, converted
from twinpool.kvcache.portable import BadKv
from twinpool.worker.kv.connector import KvConnector, Outgoing
from twinpool.worker.kv.cuda_ipc import CudaIpc
from twinpool.worker.kv.transports import transports_for

runtime = pytest.importorskip("cuda.bindings.runtime")
OK, TOKENS = runtime.cudaError_t.cudaSuccess, range(5, 1000)
TABLES = [*range(32)][::-1], [*range(32)]


@pytest.fixture
def cuda(monkeypatch):
    cuda = SimpleNamespace(buffers=[], mapped=Counter())

    def malloc(size):
        cuda.buffers.append(np.zeros(size, np.uint8))
        return OK, cuda.buffers[-1].ctypes.data

    def get_handle(address):
        handle = runtime.cudaIpcMemHandle_t()
        ctypes.memmove(handle.getPtr(), address.to_bytes(64, "big"), 64)
        return OK, handle

    def open_handle(handle, flags):
        address = int.from_bytes(ctypes.string_at(handle.getPtr(), 64), "big")
        cuda.mapped[address] += 1
        return OK, address

    def copy(destination, source, size, kind, stream):
        ctypes.memmove(destination, source, size)
        return (OK,)

    for name, function in {
        "cudaMalloc": malloc,
        "cudaIpcGetMemHandle": get_handle,
        "cudaIpcOpenMemHandle": open_handle,
        "cudaIpcCloseMemHandle": lambda address: cuda.mapped.subtract([address]) or (OK,),
        "cudaMemcpyAsync": copy,
        "cudaStreamSynchronize": lambda stream: (OK,),
    }.items():
        monkeypatch.setattr(runtime, name, function)
    return cuda


class End:
    def __init__(self, dtype, folder):
        self.cache = DeviceCache(KvFormat(dtype, 12, 4, 64), 32, 32, torch.device("cpu"), "float32")
        self.inbox, self.other, self.transport = deque(), None, CudaIpc("cpu")
        self.transport.slot_bytes = 3 << 20
        transports = [self.transport, SharedMemory(folder)]
        self.links = KvLinks(self, transports, lambda _, chunk, __: self.connector.store(chunk))
        self.connector = KvConnector(self.links)

    def send(self, peer, message, now):
        self.other.inbox.append(message)

    def has_room(self, peer):
        return True

    def move(self):
        while self.inbox:
            self.links.hear("peer", self.inbox.popleft(), 0)
        self.connector.pump(0)

    def held(self, table):
        region = self.cache.format.whole(TOKENS)
        self.cache.read(table, region, portable := self.cache.format.empty(region))
        return portable


def pair(folder, ours="float16", theirs="float16"):
    sender, receiver = End(ours, folder), End(theirs, folder)
    sender.other, receiver.other = receiver, sender
    floats = torch.randn(*sender.cache.kv.shape[:-1], 64, generator=torch.manual_seed(0))
    sender.cache.kv[:] = sender.cache.encoded(floats)
    return sender, receiver


def transfer(sender, receiver, harm=lambda: None):
    """Returns the transport that it took."""
    sender.connector.send(Outgoing("id", "peer", [sender.cache], TABLES[:1], TOKENS))
    receiver.connector.expect("id", [receiver.cache], TABLES[1:], TOKENS)
    for _ in range(100):
        sender.move(), harm(), receiver.move()
    assert receiver.connector.take_complete("id") == TOKENS
    dtypes = sender.cache.format.dtype, receiver.cache.format.dtype
    assert np.array_equal(receiver.held(TABLES[1]), converted(sender.held(TABLES[0]), *dtypes))
    return sender.links.transport_to("peer")[0]


@pytest.mark.parametrize(
    "dtypes",
    [
        ("bfloat16",) * 2,
        ("int8",) * 2,
        ("bfloat16", "int8"),
        ("int8", "float32"),
        ("float32", "bfloat16"),
    ],
)
def test_kv_arrives_whole_and_a_lost_peer_leaves_nothing_mapped(cuda, tmp_path, dtypes):
    sender, receiver = pair(tmp_path, *dtypes)
    for _ in range(2):
        assert transfer(sender, receiver) == "cuda-ipc"
        sender.links.lose("peer"), receiver.links.lose("peer")
    assert len(cuda.buffers) == 1 and not +cuda.mapped


def test_words_that_changed_places_on_the_way_are_refused(cuda, tmp_path):
    sender, receiver = pair(tmp_path)
    transfer(sender, receiver)

    def swap():
        for slot in cuda.buffers[0].view(np.uint32).reshape(4, -1):
            slot[:2] = slot[1::-1].copy()

    with pytest.raises(BadKv, match="checksum"):
        transfer(sender, receiver, swap)


@pytest.mark.parametrize(
    ("fault", "said"), [("far", "different machines"), ("closed", "cudaErrorInvalidValue")]
)
def test_cards_that_cannot_reach_each_other_fall_back_and_say_so(
    cuda, tmp_path, monkeypatch, caplog, fault, said
):
    caplog.set_level(logging.INFO, "twinpool")
    sender, receiver = pair(tmp_path)
    if fault == "far":
        receiver.transport._machine = b"another"
    else:
        refusal = runtime.cudaError_t.cudaErrorInvalidValue, None
        monkeypatch.setattr(runtime, "cudaIpcOpenMemHandle", lambda *_: refusal)
    assert transfer(sender, receiver) == "shm" and said in caplog.text


def test_a_sender_whose_copy_fails_falls_back_and_loses_no_chunk(
    cuda, tmp_path, monkeypatch, caplog
):
    sender, receiver = pair(tmp_path)
    transfer(sender, receiver)
    receiver.cache.kv.zero_()
    failure = (runtime.cudaError_t.cudaErrorInvalidValue,)
    monkeypatch.setattr(runtime, "cudaMemcpyAsync", lambda *_: failure)
    assert transfer(sender, receiver) == "shm" and "cudaMemcpyAsync" in caplog.text


def test_a_receiver_pulls_nothing_while_too_many_chunks_await_a_step(cuda, tmp_path):
    sender, receiver = pair(tmp_path)
    step = SimpleNamespace(query=lambda: False)
    receiver.transport._side._lent += [step] * 8
    sender.links.open("peer", 0), receiver.move()
    assert receiver.links.is_pulling and not sender.inbox
    step.query = lambda: True
    receiver.links.pump(0)
    assert transfer(sender, receiver) == "cuda-ipc"


def test_only_a_card_whose_worker_names_shm_offers_it(monkeypatch, caplog):
    def first(option, card):
        return transports_for(option, True, card)[0].name

    assert [first("shm", "cpu"), first("shm", None), first("auto", "cpu")] == [
        "cuda-ipc",
        "shm",
        "shm",
    ]
    monkeypatch.setitem(sys.modules, "cuda.bindings.runtime", None)
    assert first("shm", "cpu") == "shm" and "does not go by cuda-ipc" in caplog.text
