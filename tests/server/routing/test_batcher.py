"""The batcher against workers in memory, whose vector for an input is its first token."""

import pytest

from twinpool.bridge.messages.attempts import Failed
from twinpool.bridge.messages.membership import WorkerInfo
from twinpool.bridge.messages.pooling import Input, Pooled
from twinpool.server.errors import ApiError
from twinpool.server.routing.batcher import Batcher, PoolingRequest
from twinpool.server.routing.dispatcher import MAX_OPEN_TOKENS, RECOVERY_SECONDS
from twinpool.server.routing.registry import WorkerRegistry

INFO = WorkerInfo("prefill", 1, "", "cpu", "avx2", 1, 0, 0, 64, "int8", {}, None, max_chunk=30)


class World:
    def __init__(self, *workers):
        self.registry, self.sent, self.ends = WorkerRegistry({}, None), [], {}
        self.batcher = Batcher(self.registry, self, vector_bytes=1)
        for name in workers:
            self.registry.join(name, INFO, 0)

    def send(self, peer, message, now):
        self.sent.append((peer, message))

    def submit(self, firsts, length=10):
        inputs = [Input([first] * length) for first in firsts]
        request = PoolingRequest(inputs, lambda error: self.ends.update({request: error}), 0)
        self.batcher.submit(request, 0)
        return request

    def answer(self):
        peer, batch = self.sent.pop(0)
        self.batcher.hear(peer, Pooled(batch.id, bytes(x.tokens[0] for x in batch.inputs)), 0)
        self.batcher.pump(0)
        return batch

    def vectors(self, request):
        while self.sent:
            self.answer()
        assert self.ends[request] is None
        return [request.vectors[index][0] for index in range(len(request.inputs))]


def test_batches_are_full_and_a_query_overtakes_many_passages():
    world = World("a")
    passages, query = world.submit(range(100)), world.submit([200])
    assert [len(world.answer().inputs) for _ in range(3)] == [3] * 3
    assert [*world.ends] == [query]
    assert world.vectors(passages) == [*range(100)]


def test_an_input_longer_than_a_step_goes_alone():
    world = World("a")
    world.submit([1, 2], length=50)
    assert [len(batch.inputs) for _, batch in world.sent] == [1, 1]


def test_a_lost_workers_batches_go_to_another_and_its_late_reply_is_dropped():
    world = World("a", "b")
    request = world.submit(range(20))
    late = next(batch for peer, batch in world.sent if peer == "a")
    del world.registry.workers["a"]
    world.batcher.tick(1)
    world.sent = [each for each in world.sent if each[0] == "b"]
    world.batcher.hear("a", Pooled(late.id, b"xxx"), 1)
    assert world.vectors(request) == [*range(20)]


def test_a_request_ends_if_its_batches_keep_failing_or_no_worker_returns():
    world = World("a")
    failing = world.submit([1])
    while world.sent:
        world.batcher.hear("a", Failed(world.sent.pop()[1].id, "no"), 0)
        world.batcher.pump(0)
    waiting = world.submit([1])
    world.registry.workers.clear()
    world.batcher.tick(RECOVERY_SECONDS - 1)
    assert waiting not in world.ends
    world.batcher.tick(RECOVERY_SECONDS)
    assert [world.ends[each].code for each in (failing, waiting)] == ["worker_error", "no_worker"]


def test_an_aborted_request_sends_no_more_and_gives_its_room_back():
    world = World("a")
    large = world.submit([1] * 10, length=MAX_OPEN_TOKENS // 10)
    with pytest.raises(ApiError, match="Try again"):
        world.submit([1])
    world.batcher.abort(large)
    assert world.vectors(world.submit([7])) == [7]
    assert large not in world.ends and len(large.vectors) == 2
