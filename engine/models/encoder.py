"""BERT and RoBERTa. A step has whole inputs, and gives their last hidden states."""

from dataclasses import dataclass
from typing import Protocol, cast

from ...checkpoint.config import ModelConfig
from .layers import Model, weights_in
from .ops import Attention, Ops, T, Weight


class EncoderOps(Ops[T], Protocol[T]):
    def layer_norm(self, x: T, norm: Weight) -> T:
        """Of the residual stream. `norm` has a row of weights, and one of biases."""
        ...

    def gelu(self, x: T) -> T: ...


@dataclass(frozen=True)
class Linear:
    matrix: Weight
    bias: Weight

    @classmethod
    def named(cls, name: str, inputs: int, outputs: int) -> "Linear":
        matrix = Weight("matrix", ((f"{name}.weight", outputs),), inputs)
        return cls(matrix, Weight.vector(outputs, f"{name}.bias"))

    def forward(self, ops: Ops[T], x: T, add_to: T | None = None) -> T:
        return ops.add_bias(ops.linear(x, self.matrix, add_to), self.bias)


@dataclass(frozen=True)
class EncoderLayer:
    qkv: Weight
    attention: Attention
    output: Linear
    attention_norm: Weight
    up: Linear
    down: Linear
    ffn_norm: Weight

    def forward(self, ops: EncoderOps[T], x: T) -> T:
        h = ops.attend(ops.linear(x, self.qkv), self.attention)
        x = ops.layer_norm(self.output.forward(ops, h, add_to=x), self.attention_norm)
        h = ops.gelu(self.up.forward(ops, x))
        return ops.layer_norm(self.down.forward(ops, h, add_to=x), self.ffn_norm)


@dataclass(frozen=True)
class Encoder(Model):
    layers: list[EncoderLayer]

    def forward(self, ops: Ops[T], x: T | None = None) -> T:
        """`x` has the sum of each token's embeddings from `input_tables`."""
        assert x is not None
        ops = cast(EncoderOps[T], ops)
        x = ops.layer_norm(ops.add(ops.embed(self.embeddings), x), self.norm)
        for layer in self.layers:
            x = layer.forward(ops, x)
        return x

    def weights(self) -> list[Weight]:
        return [*weights_in([self.embeddings, self.norm, self.layers])]


def input_tables(config: ModelConfig) -> tuple[Weight, Weight]:
    """Of positions, and of token types, which tell the two texts of a pair apart."""
    assert config.encoder
    spec, name = config.encoder, "embeddings.{}_embeddings.weight".format
    return (
        Weight.table(name("position"), spec.positions, config.hidden_size),
        Weight.table(name("token_type"), spec.token_types, config.hidden_size),
    )


def build(config: ModelConfig) -> Encoder:
    hidden, inner = config.hidden_size, config.intermediate_size

    def norm(at: str) -> Weight:
        return Weight.vector(hidden, f"{at}.LayerNorm.weight", f"{at}.LayerNorm.bias")

    def layer(number: int) -> EncoderLayer:
        at, sizes = f"encoder.layer.{number}", dict.fromkeys(("query", "key", "value"), hidden)
        biases = tuple((f"{at}.attention.self.{name}.bias", config.heads) for name in sizes)
        return EncoderLayer(
            qkv=Weight.matrix(f"{at}.attention.self", hidden, **sizes),
            attention=Attention(number, Weight("vector", biases, config.head_size)),
            output=Linear.named(f"{at}.attention.output.dense", hidden, hidden),
            attention_norm=norm(f"{at}.attention.output"),
            up=Linear.named(f"{at}.intermediate.dense", hidden, inner),
            down=Linear.named(f"{at}.output.dense", inner, hidden),
            ffn_norm=norm(f"{at}.output"),
        )

    words = (("embeddings.word_embeddings.weight", config.vocab_size),)
    table = Weight("table", words, hidden, is_vocabulary=True)
    layers = [*map(layer, range(config.layers))]
    return Encoder(config, table, [], [], norm("embeddings"), head=table, layers=layers)
