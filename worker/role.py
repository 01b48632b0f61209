"""What a worker asks of its role, which is its pool's side of each path."""

from abc import ABC, abstractmethod
from collections import abc

from ..bridge.messages.base import Message
from ..bridge.messages.membership import LinkState
from ..engine.executors.base import Executor
from ..engine.sequence import Sequence


class Role(ABC):
    executors: abc.Sequence[Executor] = ()  # They are offered a sequence before the local one.

    @abstractmethod
    def hear(self, peer: str, message: Message, now: float) -> None:
        """Any message but those that all workers treat alike. It may be for an ended attempt."""

    @abstractmethod
    def lose(self, peer: str, reason: str, now: float) -> None: ...

    @abstractmethod
    def admitted(self, sequence: Sequence, now: float) -> None:
        """It has its blocks."""

    @abstractmethod
    def end(self, id: str, now: float) -> None:
        """Let go of all that the role holds for an attempt. Idempotent."""

    def pump(self, now: float) -> None:  # noqa: B027
        """Called between messages and tasks, after the connector has sent what KV it can."""

    def holds_back(self, id: str) -> bool:
        """Whether a sequence must stay paused, even with its KV fetched."""
        return False

    def advanced(self, sequence: Sequence, now: float) -> None:  # noqa: B027
        """It has new tokens, and goes on."""

    def tick(self, now: float) -> dict[str, LinkState]:
        """Called for each heartbeat. Returns the links that this worker measures."""
        return {}

    def is_awaited(self, now: float) -> bool:
        """Whether other workers' steps wait for this one at each layer."""
        return False
