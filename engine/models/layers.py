"""The layers that families share. They are given their weights, and know no tensor's name."""

from collections.abc import Iterator
from dataclasses import dataclass, is_dataclass
from itertools import chain

from .ops import Attention, Ops, RowOps, T, Weight


@dataclass(frozen=True)
class SelfAttention:
    norm: Weight
    qkv: Weight
    attention: Attention
    output: Weight

    def forward(self, ops: Ops[T], x: T) -> T:
        h = ops.linear(ops.norm(x, self.norm), self.qkv)
        return ops.linear(ops.attend(h, self.attention), self.output, add_to=x)


@dataclass(frozen=True)
class Mlp:
    gate_up: Weight
    down: Weight

    def forward(self, ops: RowOps[T], h: T, add_to: T | None = None) -> T:
        return ops.linear(ops.swiglu(ops.linear(h, self.gate_up)), self.down, add_to)


@dataclass(frozen=True)
class FeedForward:
    """After the norm, each row goes through the experts that the gate picks, or the only one."""

    layer: int
    norm: Weight
    gate: Weight | None  # Kept in floats: rounding it would change which experts are picked.
    experts: list[Mlp]


@dataclass(frozen=True)
class Model:
    embeddings: Weight
    attentions: list[SelfAttention]
    ffns: list[FeedForward]
    norm: Weight
    head: Weight
    embedding_multiplier: float = 1.0
    logits_multiplier: float = 1.0

    def forward(self, ops: Ops[T]) -> T:
        """The logits of a step. The `attention` path makes these same calls, in two pools."""
        x = self.embed(ops)
        for layer, ffn in enumerate(self.ffns):
            x = ops.feed_forward(self.attend(ops, layer, x), ffn)
        return self.logits(ops, x)

    def embed(self, ops: Ops[T]) -> T:
        return _scaled(ops, ops.embed(self.embeddings), self.embedding_multiplier)

    def attend(self, ops: Ops[T], layer: int, x: T) -> T:
        x = self.attentions[layer].forward(ops, x)
        # After the last layer's attention, the other rows have left all the KV that they will.
        return ops.keep_outputs(x) if layer == len(self.attentions) - 1 else x

    def logits(self, ops: Ops[T], x: T) -> T:
        return ops.linear(_scaled(ops, ops.norm(x, self.norm), self.logits_multiplier), self.head)

    def weights(self) -> list[Weight]:
        """All of them, in the order in which a step reads them."""
        layers = chain.from_iterable(zip(self.attentions, self.ffns, strict=True))
        return list(_weights_in([self.embeddings, *layers, self.norm, self.head]))

    def shard(self, shard: int) -> tuple[FeedForward, Mlp]:
        """As `ModelConfig.shard` counts."""
        expert, layer = divmod(shard, len(self.ffns))
        return self.ffns[layer], self.ffns[layer].experts[expert]

    def shard_weights(self, shards: range) -> list[Weight]:
        weights = ((ffn.norm, mlp.gate_up, mlp.down) for ffn, mlp in map(self.shard, shards))
        return list(dict.fromkeys(weight for each in weights for weight in each))


def _scaled(ops: Ops[T], x: T, factor: float) -> T:
    return x if factor == 1 else ops.scale(x, factor)


def _weights_in(part: object) -> Iterator[Weight]:
    """In the order of its fields."""
    if isinstance(part, Weight):
        yield part
    elif isinstance(part, list) or is_dataclass(part):
        for each in part if isinstance(part, list) else vars(part).values():
            yield from _weights_in(each)
