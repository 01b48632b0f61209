"""The layers that families share. They are given their weights, and know no tensor's name."""

from dataclasses import dataclass, field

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
    experts: list[Mlp]
    gate: Weight | None = None  # Kept in floats: rounding it would change which are picked.


@dataclass(frozen=True)
class Model:
    embeddings: Weight
    attentions: list[SelfAttention]
    ffns: list[FeedForward]
    norm: Weight
    head: Weight

    def forward(self, ops: Ops[T]) -> T:
        """The logits of a step. The `attention` path makes these same calls, in two pools."""
        x = ops.embed(self.embeddings)
        for layer, ffn in enumerate(self.ffns):
            x = ops.feed_forward(self.attend(ops, layer, x), ffn)
        return self.logits(ops, x)

    def attend(self, ops: Ops[T], layer: int, x: T) -> T:
        x = self.attentions[layer].forward(ops, x)
        # After the last layer's attention, the other rows have left all the KV that they will.
        return ops.keep_outputs(x) if layer == len(self.attentions) - 1 else x

    def logits(self, ops: Ops[T], x: T) -> T:
        return ops.linear(ops.norm(x, self.norm), self.head)

    def weights(self) -> list[Weight]:
        """All of them, in the order in which a step reads them."""
        self.forward(inventory := _Inventory())
        return inventory.weights

    def shard(self, shard: int) -> tuple[FeedForward, Mlp]:
        """As `ModelConfig.shard` counts."""
        expert, layer = divmod(shard, len(self.ffns))
        return self.ffns[layer], self.ffns[layer].experts[expert]

    def shard_weights(self, shards: range) -> list[Weight]:
        weights = ((ffn.norm, mlp.gate_up, mlp.down) for ffn, mlp in map(self.shard, shards))
        return list(dict.fromkeys(weight for each in weights for weight in each))


@dataclass
class _Inventory:
    weights: list[Weight] = field(default_factory=list)

    def embed(self, table: Weight) -> None:
        self.weights.append(table)

    def norm(self, x: None, weight: Weight) -> None:
        self.weights.append(weight)

    def linear(self, x: None, matrix: Weight, add_to: None = None) -> None:
        self.weights.append(matrix)

    def attend(self, qkv: None, attention: Attention) -> None:
        self.weights += filter(None, (attention.bias, attention.qk_norm))

    def feed_forward(self, x: None, ffn: FeedForward) -> None:
        self.weights += filter(None, (ffn.norm, ffn.gate))
        for expert in ffn.experts:
            expert.forward(self, None)

    def swiglu(self, gate_up: None) -> None: ...
    def keep_outputs(self, x: None) -> None: ...
