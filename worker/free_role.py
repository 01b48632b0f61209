"""The role of a worker with no fixed pool: both pools' sides of every path.

It does whichever part it is given. So its pool is only the router's choice of what to send it, and
changing that loads nothing and disturbs no sequence.
"""

from dataclasses import replace
from functools import partial

from ..bridge.messages.attempts import Generate
from ..bridge.messages.base import Message
from ..bridge.messages.membership import LinkState
from ..engine.sequence import Sequence
from .pool import Pool
from .role import Role
from .worker import Worker


def either_pool(prefill: Pool, decode: Pool) -> Pool:
    """With the prefill pool's limits, which are the larger."""
    role = partial(FreeRole, prefill, decode)
    return replace(prefill, role=role, serves_ffn=decode.serves_ffn, has_free_role=True)


class FreeRole(Role):
    def __init__(self, prefill: Pool, decode: Pool, worker: Worker) -> None:
        self._prefill, self._decode = self._both = prefill.role(worker), decode.role(worker)
        self.executors = self._prefill.executors

    def hear(self, peer: str, message: Message, now: float) -> None:
        self._prefill.hear(peer, message, now)
        if not isinstance(message, Generate):  # Either role would begin it.
            self._decode.hear(peer, message, now)

    def lose(self, peer: str, reason: str, now: float) -> None:
        for role in self._both:
            role.lose(peer, reason, now)

    def admitted(self, sequence: Sequence, now: float) -> None:
        for role in self._both:
            role.admitted(sequence, now)

    def advanced(self, sequence: Sequence, now: float) -> None:
        for role in self._both:
            role.advanced(sequence, now)

    def end(self, id: str, now: float) -> None:
        for role in self._both:
            role.end(id, now)

    def pump(self, now: float) -> None:
        for role in self._both:
            role.pump(now)

    def tick(self, now: float) -> dict[str, LinkState]:
        return self._prefill.tick(now) | self._decode.tick(now)

    def holds_back(self, id: str) -> bool:
        return any(role.holds_back(id) for role in self._both)

    def is_awaited(self, now: float) -> bool:
        return any(role.is_awaited(now) for role in self._both)
