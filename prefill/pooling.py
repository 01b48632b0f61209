"""The role of a prefill worker whose model is pooled: batches in, and their vectors out."""

from functools import partial

from ..bridge.messages.attempts import Failed
from ..bridge.messages.base import Message
from ..bridge.messages.pooling import PoolBatch, Pooled
from ..engine.backends.base import Rows
from ..engine.executors.base import Task
from ..engine.pooling.pooler import Pooler
from ..engine.sequence import Sequence
from ..worker.role import Role
from ..worker.worker import ROUTER, Worker


class PoolingRole(Role):
    """The router sends only a few batches at a time, so it has no queue to bound."""

    def __init__(self, worker: Worker, pooler: Pooler) -> None:
        self._worker, self._pooler = worker, pooler

    def hear(self, peer: str, message: Message, now: float) -> None:
        if not (isinstance(message, PoolBatch) and peer == ROUTER):
            return
        sizes, capacity = [len(each.tokens) for each in message.inputs], self._pooler.capacity
        fits = max(sizes) <= capacity.context and (len(sizes) == 1 or sum(sizes) <= capacity.rows)
        highest = max(max(each.tokens) for each in message.inputs)
        if not (fits and highest < self._pooler.config.vocab_size):
            self._worker.fail(Failed(message.id, "it does not fit this worker's model"), now)
            return

        def done(vectors: Rows, seconds: float, now: float) -> None:
            self._worker.send(ROUTER, Pooled(message.id, vectors.astype("<f4").tobytes()), now)

        run = partial(self._pooler.run, message.inputs)
        self._worker.tasks.append(Task("prompt", sum(sizes), run, done, may_be_brief=False))

    def lose(self, peer: str, reason: str, now: float) -> None:
        pass

    def admitted(self, sequence: Sequence, now: float) -> None:
        pass

    def end(self, id: str, now: float) -> None:
        pass
