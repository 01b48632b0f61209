"""The layers that families share. They are given their weights, and know no tensor's name."""

from collections.abc import Iterator
from dataclasses import dataclass, is_dataclass, replace

from ...checkpoint.config import ModelConfig
from .mixers import Mixer
from .ops import ExpertRouter, Ops, Part, RowOps, T, Weight, biased


@dataclass(frozen=True)
class Mlp:
    gate_up: Weight
    down: Weight
    gate_up_bias: Weight | None = None
    down_bias: Weight | None = None

    def forward(self, ops: RowOps[T], h: T, add_to: T | None = None, gate: T | None = None) -> T:
        h = ops.glu(biased(ops, ops.linear(h, self.gate_up), self.gate_up_bias))
        h = h if gate is None else ops.sigmoid_gate(h, gate)
        return biased(ops, ops.linear(h, self.down, add_to), self.down_bias)


@dataclass(frozen=True)
class FeedForward:
    """After the norm, each row goes through the experts that the router picks, or the only one.

    That is `Ops.feed_forward`, which another worker may run. `finish` is the rest of the layer.
    """

    layer: int
    norm: Weight
    router: ExpertRouter | None
    experts: list[Mlp]  # In a dense layer of an MoE, none.
    shared: Mlp | None = None  # An expert that every row goes through.
    shared_gate: Weight | None = None  # It gives a row one number, whose sigmoid weights that.

    @property
    def adds_in_place(self) -> bool:
        return not (self.shared and self.experts)

    def finish(self, ops: Ops[T], x: T, mixed: T) -> T:
        if not self.shared:
            return mixed
        gate = self.shared_gate and ops.linear(ops.norm(x, self.norm), self.shared_gate)
        h = ops.norm(x, self.norm)
        return self.shared.forward(ops, h, ops.add(mixed, x) if self.experts else x, gate)


@dataclass(frozen=True)
class Model:
    config: ModelConfig
    embeddings: Weight
    attentions: list[Mixer]
    ffns: list[FeedForward]
    norm: Weight
    head: Weight

    def forward(self, ops: Ops[T], x: T | None = None) -> T:
        """The logits of a step. The `attention` path makes these same calls, in two pools.

        In a pipeline, each stage passes the residual stream to the next, as `x`.
        """
        x = self.embed(ops) if x is None else x
        for layer in self.config.own_layers:
            x, ffn = self.attend(ops, layer, x), self.ffns[layer]
            x = ffn.finish(ops, x, ops.feed_forward(x, ffn))
        return self.logits(ops, x) if self.config.is_last_stage else x

    def embed(self, ops: Ops[T]) -> T:
        return _scaled(ops, ops.embed(self.embeddings), self.config.embedding_multiplier)

    def attend(self, ops: Ops[T], layer: int, x: T) -> T:
        x = self.attentions[layer].forward(ops, x)
        # After the last layer's attention, the other rows have left all the KV that they will.
        return ops.keep_outputs(x) if layer == len(self.attentions) - 1 else x

    def logits(self, ops: Ops[T], x: T) -> T:
        if self.config.pooling:
            return ops.norm(x, self.norm)
        h = _scaled(ops, ops.norm(x, self.norm), self.config.logits_multiplier)
        logits, cap = ops.linear(h, self.head), self.config.logits_softcap
        return ops.softcap(logits, cap) if cap else logits

    def weights(self) -> list[Weight]:
        """Those that the config says are held, in about the order in which a step reads them."""
        config = self.config
        parts: list[object] = [self.embeddings] if config.is_first_stage else []
        for layer in config.own_layers:
            ffn = self.ffns[layer]
            parts += (
                self.attentions[layer],
                ffn if config.holds_experts else replace(ffn, experts=[]),
            )
        if config.is_last_stage:
            parts += self.norm, None if config.pooling else self.head
        return list(dict.fromkeys(weights_in(parts)))

    def mlps(self) -> Iterator[tuple[FeedForward, Mlp]]:
        return ((ffn, mlp) for ffn in self.ffns for mlp in (*ffn.experts, ffn.shared) if mlp)

    def kv_parts(self) -> list[Part]:
        return [part for attention in self.attentions for part in attention.cached_parts]

    def gate_parts(self) -> list[Part]:
        return [mlp.gate_up.parts[0] for _, mlp in self.mlps()]

    def down_parts(self) -> dict[Part, int]:
        """With each one's layer."""
        return {mlp.down.parts[0]: ffn.layer for ffn, mlp in self.mlps()}

    def shard(self, shard: int) -> tuple[FeedForward, Mlp]:
        layer, expert = self.config.layer_and_expert(shard)
        return self.ffns[layer], self.ffns[layer].experts[expert]

    def shard_weights(self, shards: range) -> list[Weight]:
        parts = [[ffn.norm, mlp] for ffn, mlp in map(self.shard, shards)]
        return list(dict.fromkeys(weights_in(parts)))


def _scaled(ops: Ops[T], x: T, factor: float) -> T:
    return x if factor == 1 else ops.scale(x, factor)


def weights_in(part: object) -> Iterator[Weight]:
    """In the order of its fields."""
    if isinstance(part, Weight):
        yield part
    elif isinstance(part, list) or is_dataclass(part):
        for each in part if isinstance(part, list) else vars(part).values():
            yield from weights_in(each)
