"""Which format each matrix has, for a precision and a checkpoint."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from ...checkpoint.config import ModelConfig
from ...checkpoint.quantization.format import WeightFormat
from ..models import build_model
from ..models.ops import Weight


class Bits(NamedTuple):
    most: int
    sensitive: int  # Of the matrices whose errors cost the most.
    head: int


QUANTIZED = {"int8": Bits(8, 8, 8), "int6": Bits(6, 8, 6), "int4": Bits(4, 6, 6)}

# A draft model is right as often as in int8. In int4 it loses what it saves.
DRAFTER_PRECISION = "int6"

_GROUP = 64


@dataclass(frozen=True)
class Segment:
    """Consecutive parts of a fused matrix that have one format."""

    weight: Weight
    format: WeightFormat


class Recipe:
    """A quantised checkpoint keeps its values in any precision. Its other tensors get 8 bits."""

    def __init__(self, config: ModelConfig, precision: str) -> None:
        self.config, self.model, self.precision = config, build_model(config), precision
        self._quantization = config.quantization
        kv = [part for attention in self.model.attentions for part in attention.qkv.parts[1:]]
        third = config.layers // 3
        outer = [*self.model.ffns[:third], *self.model.ffns[config.layers - third :]]
        downs = [mlp.down.parts[0] for ffn in outer for mlp in ffn.experts]
        self._sensitive = {*kv, *downs}

    @property
    def name(self) -> str:
        return self._quantization.name if self._quantization else self.precision

    def segments(self, weight: Weight) -> list[Segment]:
        """Empty for a weight that is held in floats."""
        keeps_table = self.precision == "int8" and not self._quantization
        if weight.use == "vector" or (weight.use == "table" and keeps_table):
            return []
        segments: list[Segment] = []
        for part in weight.parts:
            format, parts = self._format(part, weight.columns), (part,)
            if segments and segments[-1].format == format and not format.is_reordered:
                parts = *segments.pop().weight.parts, part
            segments.append(Segment(replace(weight, parts=parts), format))
        return segments

    def holder(self, weight: Weight) -> Weight:
        """The weight whose memory it uses: a quantised table is read from a head that is tied."""
        is_tied = weight.parts == self.model.head.parts
        return self.model.head if is_tied and self.segments(weight) else weight

    def holders(self, weights: Iterable[Weight]) -> list[Weight]:
        return list(dict.fromkeys(map(self.holder, weights)))

    def bits(self, weights: Iterable[Weight]) -> float:
        """The size in bits of those weights that are quantised."""
        segments = [segment for each in self.holders(weights) for segment in self.segments(each)]
        return sum(s.weight.rows * s.weight.columns * s.format.bits_per_weight for s in segments)

    def _format(self, part: tuple[str, int], columns: int) -> WeightFormat:
        if self._quantization and (stored := self._quantization.format_of(part[0], columns)):
            return stored
        most, sensitive, head = QUANTIZED["int8" if self._quantization else self.precision]
        bits = sensitive if part in self._sensitive else most
        bits = head if part in self.model.head.parts else bits
        return WeightFormat(bits, _GROUP, _GROUP, is_rotated=True)
