"""A model that embeds or reranks."""

import asyncio
import time

import numpy as np
from numpy.typing import NDArray

from ...bridge.messages.base import Message
from ...bridge.messages.membership import Deployment
from ...bridge.messages.pooling import Input
from ...bridge.transport import Transport
from ...checkpoint.pooling.reading import find_pooled
from ..errors import ApiError
from ..routing.batcher import Batcher, PoolingRequest
from ..text.inputs import InputEncoder
from .base import ModelSettings, ServedModel, model_name

_USUAL_CONTEXT = 8192  # At most. A decoder's whole one would take gigabytes of KV.


class PooledModel(ServedModel):
    def __init__(self, settings: ModelSettings, transport: Transport) -> None:
        assert settings.task
        target = find_pooled(settings.model, None, settings.task)
        context = settings.max_context or min(target.config.context, _USUAL_CONTEXT)
        deployment = Deployment(
            model_name(target), "none", settings.precision, context, task=settings.task
        )
        super().__init__(settings, target, None, deployment, transport)
        self.encoder = InputEncoder(target, context)
        self._batcher = Batcher(self.registry, transport, 4 * self.encoder.dimensions)

    @property
    def can_serve(self) -> bool:
        return bool(self._batcher.workers)

    @property
    def context(self) -> int:
        return self.encoder.context

    @property
    def open_requests(self) -> int:
        return len(self._batcher.open)

    async def pool(self, inputs: list[Input]) -> NDArray[np.float32]:
        """A vector for each input. Cancelling it aborts the request."""
        ended: asyncio.Future[ApiError | None] = asyncio.get_running_loop().create_future()

        def on_end(error: ApiError | None) -> None:
            if not ended.cancelled():
                ended.set_result(error)

        request = PoolingRequest(inputs, on_end, started := time.monotonic())
        self._batcher.submit(request, started)
        metrics, outcome = self.metrics.paths["local"], "abort"
        try:
            outcome = "error" if (error := await ended) else "stop"
        finally:
            self._batcher.abort(request)
            metrics.requests[outcome].inc()
        if error:
            raise error
        metrics.prompt_tokens.inc(request.tokens)
        metrics.phases["prefill"].observe(time.monotonic() - started)
        metrics.within_limits.inc()
        data = b"".join(request.vectors[index] for index in range(len(inputs)))
        return np.frombuffer(data, "<f4").reshape(len(inputs), -1)

    def hear(self, peer: str, message: Message, now: float) -> None:
        super().hear(peer, message, now)
        self._batcher.hear(peer, message, now)

    def tick(self, now: float) -> None:
        super().tick(now)
        self._batcher.tick(now)

    def pump(self, now: float) -> bool:
        self._batcher.pump(now)
        return False

    def fail_all(self, error: ApiError, now: float) -> None:
        self._batcher.fail_all(error)
