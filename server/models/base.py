"""What the router keeps for a model of any kind."""

import logging
from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from ...bridge.messages.attempts import Failed
from ...bridge.messages.base import KvPrecision, Message, Precision
from ...bridge.messages.membership import Deployment, Heartbeat, ModelName, Tuning
from ...bridge.transport import Transport
from ...checkpoint.config import CheckpointError
from ...checkpoint.files import Checkpoint
from ...checkpoint.pooling.spec import PoolingTask
from ..errors import ApiError
from ..learning.trainer_process import TrainerSettings
from ..monitoring.metrics import LatencyLimits, Metrics
from ..routing.dispatcher import Dispatcher
from ..routing.placement import Path
from ..routing.registry import WorkerRegistry

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelSettings:
    model: str
    served_name: str
    aliases: list[str]
    task: PoolingTask | None  # None generates text.
    precision: Precision | None
    max_context: int | None
    limits: LatencyLimits
    max_queue_seconds: float
    # The rest is only for a model that generates.
    in_transformers: bool = False
    draft_model: str = "none"  # Or "ngram", or a model.
    path: Path | None = None  # None is `auto`.
    kv_precision: KvPrecision | None = None
    clamps_max_tokens: bool = False
    chat_template: str | None = None  # A file.
    tool_call_parser: str | None = None
    prefix_cache: bool = True
    tuning: Tuning = field(default_factory=Tuning)
    trainer: TrainerSettings | None = None  # With --learn-drafter.

    @property
    def names(self) -> list[str]:
        return [self.served_name, *self.aliases]


class ServedModel(ABC):
    def __init__(
        self,
        settings: ModelSettings,
        target: Checkpoint,
        drafter: Checkpoint | None,
        deployment: Deployment,
        transport: Transport,
    ) -> None:
        if settings.max_context and settings.max_context > (trained := target.config.context):
            raise CheckpointError(
                f"{target.name} was trained for {trained} tokens; lower --max-context"
            )
        self.settings, self.deployment = settings, deployment
        self.target, self.drafter = target, drafter
        identities = target.identity, drafter and drafter.identity
        self.registry = WorkerRegistry(*identities, settings.tuning)
        self.metrics = Metrics(settings.limits)
        limits = settings.max_queue_seconds, settings.path
        self.dispatcher = Dispatcher(deployment, self.registry, transport, self.metrics, *limits)

    @property
    @abstractmethod
    def can_serve(self) -> bool: ...

    @property
    @abstractmethod
    def context(self) -> int: ...

    @property
    def open_requests(self) -> int:
        return self.dispatcher.open_samples

    def hear(self, peer: str, message: Message, now: float) -> None:
        self.dispatcher.hear(peer, message, now)
        # A grammar's fault is the client's, and its reason may quote the request.
        if isinstance(message, Failed) and not message.by_grammar:
            text = "An attempt failed on %r: %s."
            log.warning(text, peer, message.reason, extra={"error": "worker_error"})
        if isinstance(message, Heartbeat) and peer in self.registry.workers:
            self.metrics.recent.add_steps(peer, message.spans, now - message.clock)
            self.metrics.recent.add_acceptance(message.acceptance, now)

    def tick(self, now: float) -> None:
        self.dispatcher.tick(now)

    def pump(self, now: float) -> bool:
        """True if there is more to do at once."""
        return self.dispatcher.pump(now)

    def fail_all(self, error: ApiError, now: float) -> None:
        self.dispatcher.fail_all(error, now)


def model_name(checkpoint: Checkpoint) -> ModelName:
    return ModelName(checkpoint.shared_name, checkpoint.revision, not checkpoint.config.is_native)
