"""What a worker has loaded."""

from dataclasses import astuple, dataclass
from typing import Literal

from ..bridge.messages.membership import Speed
from ..checkpoint.config import ModelConfig
from ..costs.model import CostModel, Roofline
from ..engine.backends.base import FfnBackend, Running
from ..engine.grammar import GrammarPool
from ..engine.loop import Engine
from ..engine.pooling.pooler import Pooler
from ..engine.speculation.suffixes import SuffixIndex


@dataclass(frozen=True)
class FfnModel:
    """Feed-forward weights, for other workers' steps."""

    config: ModelConfig
    backend: FfnBackend
    shards: range
    costs: CostModel  # As if it held the whole model.


@dataclass(frozen=True)
class Models:
    target: Engine | None
    drafter: Engine | None
    suffixes: SuffixIndex | None = None
    grammars: GrammarPool | None = None
    ffn_model: FfnModel | None = None
    pooler: Pooler | None = None

    @property
    def engines(self) -> list[Engine]:
        return [engine for engine in (self.target, self.drafter) if engine]

    @property
    def backends(self) -> list[Running]:
        holders = *self.engines, self.ffn_model, self.pooler
        return [holder.backend for holder in holders if holder]

    @property
    def speed(self) -> Speed:
        if self.pooler:  # No choice of the router's depends on it.
            return Speed()
        costs = self.ffn_model.costs if self.ffn_model else self.engines[0].slo.costs
        return Speed(*astuple(costs.assured()))

    @property
    def other_speeds(self) -> dict[Literal["borrowing", "drafter"], Speed]:
        rooflines: dict[Literal["borrowing", "drafter"], Roofline | None] = {
            "borrowing": self.target and self.target.slo.costs.borrowing(),
            "drafter": self.drafter and self.drafter.slo.costs.assured(),
        }
        return {name: Speed(*astuple(each)) for name, each in rooflines.items() if each}
