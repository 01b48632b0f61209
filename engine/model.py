"""The one model definition, written against the few operations that a back end provides."""

from dataclasses import dataclass, field
from typing import Literal, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from ..checkpoint.config import ModelConfig

T = TypeVar("T")


@dataclass(frozen=True)
class Weight:
    """Tensors of the checkpoint that are used as one, stacked along their first axis."""

    use: Literal["table", "gain", "matrix"]
    parts: tuple[tuple[str, int], ...]  # Each tensor's name and rows.
    width: int

    @property
    def rows(self) -> int:
        return sum(rows for _, rows in self.parts)


class Ops(Protocol[T]):
    """A `T` holds one row for each token of the step.

    An operation uses up its inputs, so that a back end can reuse their memory. Only `norm` leaves
    its input, the residual stream, for later.
    """

    def embed(self, table: Weight) -> T: ...
    def norm(self, x: T, gain: Weight) -> T: ...
    def linear(self, x: T, matrix: Weight, add_to: T | None = None) -> T: ...
    def swiglu(self, gate_up: T) -> T: ...

    def attend(self, qkv: T, layer: int) -> T:
        """Apply rotary positions, cache the keys and values, and attend to the cache."""
        ...

    def keep_outputs(self, x: T) -> T:
        """Drop the rows whose logits nobody wants."""
        ...


def llama(ops: Ops[T], config: ModelConfig) -> T:
    """The logits of a step."""
    width, inner = config.width, config.inner_width
    queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size

    def gain(name: str) -> Weight:
        return Weight("gain", ((f"{name}.weight", 1),), width)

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
        x = ops.linear(ops.attend(h, layer), matrix(attention, queries, o_proj=width), add_to=x)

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
    angles = np.outer(np.arange(positions, dtype=np.float32), speeds).astype(np.float64)
    return np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32)


def weights_of(config: ModelConfig) -> list[Weight]:
    """Every weight of the model, in the order in which a step reads them."""
    inventory = _Inventory()
    llama(inventory, config)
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

    def swiglu(self, gate_up: None) -> None: ...
    def attend(self, qkv: None, layer: int) -> None: ...
    def keep_outputs(self, x: None) -> None: ...
