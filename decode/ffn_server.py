"""Runs feed-forward layers for any number of prefill workers, in order of arrival.

It knows nothing of requests: each message holds all that its answer depends on.
"""

from collections import deque
from functools import partial
from math import inf

from ..bridge import activations
from ..bridge.messages.ffn import FfnRequest
from ..bridge.transport import Transport
from ..engine.backends.base import Rows, max_ffn_rows
from ..engine.executors.base import Task
from ..worker.models import FfnModel

# Past either, a sender is told to compute the layer itself. Answers then fit a link's window too.
MOST_QUEUED_BYTES = 48 << 20
MOST_QUEUED = 1024


class FfnServer:
    def __init__(
        self, ffn_model: FfnModel | None, transport: Transport, tasks: deque[Task]
    ) -> None:
        self.heard_at = -inf
        self._ffn_model, self._transport, self._tasks = ffn_model, transport, tasks
        self._queued_bytes = 0

    def hear(self, peer: str, message: FfnRequest, now: float) -> None:
        if not self._ffn_model or (rows := self._accepted(self._ffn_model, message)) is None:
            self._transport.send(peer, activations.reply(message.ticket, 0.0, 0.0, None), now)
            return
        self.heard_at = heard_at = now
        self._queued_bytes += rows.nbytes

        def done(output: Rows, seconds: float, now: float) -> None:
            self._queued_bytes -= rows.nbytes
            waited = max(0.0, now - heard_at - seconds)
            reply = activations.reply(message.ticket, seconds, waited, output)
            self._transport.send(peer, reply, now)

        run = partial(self._ffn_model.backend.run_ffn, message.layer, message.groups, rows)
        self._tasks.append(Task("feed", len(rows), run, done))

    def _accepted(self, ffn_model: FfnModel, message: FfnRequest) -> Rows | None:
        config, count = ffn_model.config, sum(count for _, count in message.groups)
        shards = (config.shard(message.layer, expert) for expert, _ in message.groups)
        is_held = message.layer in config.expert_layers and all(
            s in ffn_model.shards for s in shards
        )
        is_full = self._queued_bytes > MOST_QUEUED_BYTES or len(self._tasks) >= MOST_QUEUED
        if not is_held or is_full or count > max_ffn_rows(config):
            return None
        return activations.rows_of(message, count, config.hidden_size)
