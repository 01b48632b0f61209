"""What a pool says about itself, so that one shell can run either."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, Self

from ..bridge.messages.base import PoolName
from ..engine.scheduler import Limits
from ..engine.speculation.drafter import DRAFTER_LIMITS, GPU_DRAFTER_LIMITS
from .role import Role
from .worker import Worker

ModelRole = Literal["target", "drafter"]


@dataclass(frozen=True)
class Pool:
    name: PoolName
    role: Callable[[Worker], Role]
    limits: Limits
    gpu_limits: Limits
    # The models that a worker would hold, best first. It takes the first set that fits.
    holdings: tuple[tuple[ModelRole, ...], ...]
    serves_ffn: bool = False  # It runs feed-forward layers for others.
    has_free_role: bool = False  # Its workers may be given the other pool's part too.

    @property
    def needs_target(self) -> bool:
        """If not, a worker may hold only feed-forward weights."""
        return all("target" in roles for roles in self.holdings)

    @property
    def command(self) -> str:
        return "worker" if self.has_free_role else self.name

    def with_prompt_steps(self, steps: int) -> Self:
        limits, gpu_limits = (
            replace(x, prompt_steps=steps) for x in (self.limits, self.gpu_limits)
        )
        return replace(self, limits=limits, gpu_limits=gpu_limits)

    def limits_of(self, role: ModelRole, on_gpu: bool, context_ranks: int = 1) -> Limits:
        if role == "drafter":
            return GPU_DRAFTER_LIMITS if on_gpu else DRAFTER_LIMITS
        limits = self.gpu_limits if on_gpu else self.limits
        # Each chunk sends all KV round a ring of context-parallel ranks, so fewer chunks pay.
        return replace(limits, chunk=context_ranks * limits.chunk)
