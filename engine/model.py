"""The one model definition, written against the few operations that a back end provides."""

from dataclasses import dataclass, field
from math import ceil, floor, log, tau
from typing import Any, Literal, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from ..checkpoint.config import ModelConfig

T = TypeVar("T")


@dataclass(frozen=True)
class Weight:
    """Tensors of the checkpoint that are used as one, stacked along their first axis."""

    use: Literal["table", "vector", "matrix"]
    parts: tuple[tuple[str, int], ...]  # Each tensor's name and rows.
    width: int

    @property
    def rows(self) -> int:
        return sum(rows for _, rows in self.parts)


@dataclass(frozen=True)
class Attention:
    layer: int
    window: int  # Tokens that a query sees, its own included. Zero is all.
    bias: Weight | None  # A row for each head.
    gains: Weight | None  # Of a norm within each head: a row for queries, and one for keys.


class Ops(Protocol[T]):
    """A `T` holds one row for each token of the step.

    An operation uses up its inputs, so that a back end can reuse their memory. Only `norm` leaves
    its input, the residual stream, for later.
    """

    def embed(self, table: Weight) -> T: ...
    def norm(self, x: T, gain: Weight) -> T: ...
    def linear(self, x: T, matrix: Weight, add_to: T | None = None) -> T: ...
    def swiglu(self, gate_up: T) -> T: ...

    def attend(self, qkv: T, attention: Attention) -> T:
        """Apply bias, norm and rotary positions; cache the keys and values; attend to them."""
        ...

    def keep_outputs(self, x: T) -> T:
        """Drop the rows whose logits nobody wants."""
        ...


def decoder(ops: Ops[T], config: ModelConfig) -> T:
    """The logits of a step."""
    width, inner = config.width, config.inner_width
    queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size

    def gain(name: str) -> Weight:
        return Weight("vector", ((f"{name}.weight", 1),), width)

    def attention_of(layer: int, owner: str) -> Attention:
        heads = {"q": config.heads, "k": config.kv_heads, "v": config.kv_heads}
        bias = tuple((f"{owner}{name}_proj.bias", count) for name, count in heads.items())
        gains = (f"{owner}q_norm.weight", 1), (f"{owner}k_norm.weight", 1)
        return Attention(
            layer,
            config.window(layer),
            Weight("vector", bias, config.head_size) if config.qkv_bias else None,
            Weight("vector", gains, config.head_size) if config.head_norm else None,
        )

    def matrix(owner: str, inputs: int, **outputs: int) -> Weight:
        parts = tuple((f"{owner}{name}.weight", rows) for name, rows in outputs.items())
        return Weight("matrix", parts, inputs)

    embeddings = matrix("model.", width, embed_tokens=config.vocabulary)
    head = embeddings if config.tied_head else matrix("", width, lm_head=config.vocabulary)

    x = ops.embed(Weight("table", embeddings.parts, width))
    for layer in range(config.layers):
        at = f"model.layers.{layer}."
        attention, mlp = f"{at}self_attn.", f"{at}mlp."

        h = ops.norm(x, gain(f"{at}input_layernorm"))
        h = ops.linear(h, matrix(attention, width, q_proj=queries, k_proj=keys, v_proj=keys))
        h = ops.attend(h, attention_of(layer, attention))
        x = ops.linear(h, matrix(attention, queries, o_proj=width), add_to=x)

        if layer == config.layers - 1:
            x = ops.keep_outputs(x)  # The other rows have left all the KV that they will.

        h = ops.norm(x, gain(f"{at}post_attention_layernorm"))
        h = ops.linear(h, matrix(mlp, width, gate_proj=inner, up_proj=inner))
        x = ops.linear(ops.swiglu(h), matrix(mlp, inner, down_proj=width), add_to=x)
    return ops.linear(ops.norm(x, gain("model.norm")), head)


def rotary_turns(config: ModelConfig, positions: int) -> NDArray[np.float32]:
    """[position][cosines, then sines]. The angles are rounded to float32, as in training."""
    exponents = np.arange(0, config.head_size, 2) / config.head_size
    speeds = 1 / (config.rotary_base**exponents).astype(np.float32)
    factor, length = config.rotary_scaling.get("factor", 1), 1.0
    slowed = _slowed_share(config, speeds)
    speeds = (speeds * (1 - slowed + slowed / factor)).astype(np.float32)
    if config.rotary_scaling.get("kind") == "yarn":
        length = config.rotary_scaling.get("attention_factor") or 1 + 0.1 * log(max(1, factor))
    angles = np.outer(np.arange(positions, dtype=np.float32), speeds).astype(np.float64)
    return (length * np.hstack([np.cos(angles), np.sin(angles)])).astype(np.float32)


def _slowed_share(config: ModelConfig, speeds: NDArray[Any]) -> NDArray[Any]:
    """How far scaling slows each pair: those that turned often within the first context, least."""
    scaling = config.rotary_scaling
    trained = scaling.get("original_max_position_embeddings", config.context)
    if scaling.get("kind") == "llama3":
        low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
        return np.clip((high - trained * speeds / tau) / (high - low), 0, 1)
    if scaling.get("kind") == "yarn":
        first, last = (
            len(speeds) * log(trained / (turns * tau)) / log(config.rotary_base)
            for turns in (scaling.get("beta_fast", 32), scaling.get("beta_slow", 1))
        )
        first, last = max(0, floor(first)), min(ceil(last), config.head_size - 1)
        return np.clip((np.arange(len(speeds)) - first) / ((last - first) or 1e-3), 0, 1)
    return np.ones_like(speeds)


def weights_of(config: ModelConfig) -> list[Weight]:
    """Every weight of the model, in the order in which a step reads them."""
    inventory = _Inventory()
    decoder(inventory, config)
    return inventory.weights


@dataclass
class _Inventory:
    weights: list[Weight] = field(default_factory=list)

    def embed(self, table: Weight) -> None:
        self.weights.append(table)

    def norm(self, x: None, gain: Weight) -> None:
        self.weights.append(gain)

    def linear(self, x: None, matrix: Weight, add_to: None = None) -> None:
        self.weights.append(matrix)

    def attend(self, qkv: None, attention: Attention) -> None:
        self.weights += filter(None, (attention.bias, attention.gains))

    def swiglu(self, gate_up: None) -> None: ...
    def keep_outputs(self, x: None) -> None: ...
