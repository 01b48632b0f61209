"""Packs the inputs of a pooled model's requests into batches for its workers. No I/O and no clock.

Requests take turns, so that a query never waits for another client's thousand passages.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count

from ...bridge.messages.attempts import Failed
from ...bridge.messages.base import Message
from ...bridge.messages.pooling import MOST_INPUTS, Input, PoolBatch, Pooled
from ...bridge.transport import Transport
from ..errors import ApiError
from .dispatcher import (
    MAX_OPEN_SAMPLES,
    MAX_OPEN_TOKENS,
    MAX_STRIKES,
    RECOVERY_SECONDS,
    STALL_SECONDS,
)
from .registry import WorkerRegistry, WorkerState

_TOKEN_BYTES = 32  # That Python takes for one.
_IN_FLIGHT = 2  # Batches for each worker, so that the next is there when one ends.


@dataclass(eq=False)
class PoolingRequest:
    inputs: list[Input]
    on_end: Callable[[ApiError | None], None]
    moved_at: float
    vectors: dict[int, bytes] = field(default_factory=dict)  # By input.
    unsent: deque[int] = field(init=False)
    strikes: int = 0  # Its batches that were lost, since the last that came back.

    def __post_init__(self) -> None:
        self.unsent = deque(range(len(self.inputs)))

    @property
    def tokens(self) -> int:
        return sum(len(each.tokens) for each in self.inputs)


@dataclass(frozen=True)
class _Batch:
    worker: WorkerState
    inputs: list[tuple[PoolingRequest, int]]


class Batcher:
    def __init__(self, registry: WorkerRegistry, transport: Transport, vector_bytes: int) -> None:
        self.open: dict[PoolingRequest, int] = {}  # With their weights. The first is next.
        self._registry, self._transport, self._vector_bytes = registry, transport, vector_bytes
        self._batches: dict[str, _Batch] = {}
        self._ids = (f"batch-{number}" for number in count())
        self._had_worker_at = -RECOVERY_SECONDS

    @property
    def workers(self) -> list[WorkerState]:
        return [worker for worker in self._registry.pool("prefill") if not worker.draining]

    def submit(self, request: PoolingRequest, now: float) -> None:
        if self._is_abandoned(now):
            raise _no_worker()
        # The numbers of its vectors are held until its end too.
        weight = request.tokens + len(request.inputs) * self._vector_bytes // _TOKEN_BYTES
        if len(self.open) >= MAX_OPEN_SAMPLES or sum(self.open.values()) + weight > MAX_OPEN_TOKENS:
            message = f"The model has {len(self.open)} requests open. Try again shortly."
            raise ApiError(429, message, code="overloaded")
        self.open[request] = weight
        self.pump(now)

    def abort(self, request: PoolingRequest) -> None:
        """Idempotent."""
        self.open.pop(request, None)

    def fail_all(self, error: ApiError) -> None:
        for request in list(self.open):
            self._end(request, error)

    def hear(self, peer: str, message: Message, now: float) -> None:
        batch = self._batches.get(message.id) if isinstance(message, Pooled | Failed) else None
        if not (batch and batch.worker.id == peer):
            return
        size = self._vector_bytes
        match message:
            case Pooled(id, vectors) if len(vectors) == size * len(batch.inputs):
                self._forget(id)
                for at, (request, index) in enumerate(batch.inputs):
                    request.vectors[index] = vectors[at * size : (at + 1) * size]
                    request.moved_at, request.strikes = now, 0
                    batch.worker.prompt_tokens += len(request.inputs[index].tokens)
                    if len(request.vectors) == len(request.inputs):
                        self._end(request, None)
            case Pooled(id) | Failed(id):
                self._retry(id, ApiError(500, "Its workers kept failing.", code="worker_error"))

    def tick(self, now: float) -> None:
        for id, batch in list(self._batches.items()):
            if batch.worker.id not in self._registry.workers:
                message = "Its workers were lost too often."
                self._retry(id, ApiError(503, message, code="worker_lost"))
        if self._is_abandoned(now):
            self.fail_all(_no_worker())
        for request in [each for each in self.open if now - each.moved_at > STALL_SECONDS]:
            message = f"The request made no progress for {STALL_SECONDS:.0f} seconds."
            self._end(request, ApiError(503, message, code="timeout"))

    def pump(self, now: float) -> None:
        while ready := [each for each in self.workers if each.load.requests < _IN_FLIGHT]:
            worker = min(ready, key=lambda each: each.load.requests)
            if not (inputs := self._take(worker.info.max_chunk)):
                return
            self._batches[id := next(self._ids)] = _Batch(worker, inputs)
            worker.load.requests += 1
            own = [request.inputs[index] for request, index in inputs]
            self._transport.send(worker.id, PoolBatch(id, own), now)

    def _take(self, room: int) -> list[tuple[PoolingRequest, int]]:
        taken: list[tuple[PoolingRequest, int]] = []
        while len(taken) < MOST_INPUTS and (request := next(filter(_has_unsent, self.open), None)):
            room -= len(request.inputs[request.unsent[0]].tokens)
            if taken and room < 0:
                break
            taken.append((request, request.unsent.popleft()))
            self.open[request] = self.open.pop(request)
        return taken

    def _retry(self, id: str, error: ApiError) -> None:
        inputs = self._forget(id).inputs
        for request, index in inputs:
            request.unsent.appendleft(index)
        for request in {request for request, _ in inputs}:
            request.strikes += 1
            if request.strikes > MAX_STRIKES * _IN_FLIGHT:
                self._end(request, error)

    def _forget(self, id: str) -> _Batch:
        batch = self._batches.pop(id)
        batch.worker.load.requests -= 1
        return batch

    def _end(self, request: PoolingRequest, error: ApiError | None) -> None:
        if self.open.pop(request, None):
            request.on_end(error)

    def _is_abandoned(self, now: float) -> bool:
        """A lost worker has a while to be replaced."""
        self._had_worker_at = now if self.workers else self._had_worker_at
        return now - self._had_worker_at >= RECOVERY_SECONDS


def _has_unsent(request: PoolingRequest) -> bool:
    return bool(request.unsent)


def _no_worker() -> ApiError:
    return ApiError(503, "This model has no worker. Start one, or wait for it.", code="no_worker")
