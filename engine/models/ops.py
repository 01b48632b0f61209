"""The operations that a back end provides, and that every model is written against."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol, Self, TypeVar

if TYPE_CHECKING:
    from .layers import FeedForward

T = TypeVar("T")
Part = tuple[str, int]  # A tensor's name and rows.


@dataclass(frozen=True)
class Weight:
    """Tensors of the checkpoint that are used as one, stacked along their first axis."""

    use: Literal["table", "vector", "matrix"]
    parts: tuple[Part, ...]
    columns: int
    is_vocabulary: bool = False  # The embedding table, or the head.

    @classmethod
    def matrix(cls, prefix: str, inputs: int, **outputs: int) -> Self:
        """Linear layers with one input, fused: `matrix("mlp", 64, gate_proj=96, up_proj=96)`."""
        parts = tuple((f"{prefix}.{name}.weight", rows) for name, rows in outputs.items())
        return cls("matrix", parts, inputs)

    @classmethod
    def table(cls, name: str, rows: int, columns: int) -> Self:
        return cls("table", ((name, rows),), columns)

    @classmethod
    def vector(cls, size: int, *names: str) -> Self:
        """A row for each name."""
        return cls("vector", tuple((name, 1) for name in names), size)

    @property
    def rows(self) -> int:
        return sum(rows for _, rows in self.parts)


@dataclass(frozen=True)
class Attention:
    """The config gives its layer's heads, window, RoPE and scale, and says whose KV it reads."""

    layer: int
    bias: Weight | None = None  # A row for each head.
    qk_norm: Weight | None = (
        None  # Of a norm within each head: a row for queries, one for any keys.
    )
    has_value_norm: bool = False  # It has no weights.
    sinks: Weight | None = None  # For each head, a score that takes its share and has no value.


@dataclass(frozen=True)
class ExpertRouter:
    """Picks a row's experts. Its weights stay in floats, as rounding would change the picks."""

    norm: Weight
    gate: Weight
    bias: Weight | None = None  # Of the logits.
    input_scale: float = 1.0
    is_sigmoid: bool = False  # Of each logit, in place of a softmax over all.
    correction: Weight | None = None  # Added to those scores for picking, and not for weighting.
    expert_scales: Weight | None = None  # These two multiply the routing weights.
    output_scale: float = 1.0


class RowOps(Protocol[T]):
    """A `T` holds one row for each token of the step.

    An operation uses up its inputs, so that a back end can reuse their memory. Only the residual
    stream outlasts those that read it.
    """

    def norm(self, x: T, weight: Weight) -> T: ...
    def linear(self, x: T, matrix: Weight, add_to: T | None = None) -> T: ...
    def add_bias(self, x: T, bias: Weight) -> T: ...

    def glu(self, gate_up: T) -> T:
        """The config's gated activation, of a row's two halves."""
        ...


class Ops(RowOps[T], Protocol[T]):
    def embed(self, table: Weight, part: int = 0) -> T:
        """A table may have several consecutive rows for each token. `part` picks among those."""
        ...

    def add(self, x: T, add_to: T) -> T: ...
    def scale(self, x: T, factor: float | Weight) -> T: ...
    def softcap(self, x: T, cap: float) -> T: ...

    def post_norm(self, x: T, weight: Weight, add_to: T | None = None) -> T:
        """A norm of a branch's output."""
        ...

    def gated(self, gate: T, up: T) -> T:
        """As `glu`, of two rows."""
        ...

    def attend(self, qkv: T, attention: Attention) -> T:
        """Apply the bias, the norms and RoPE; store any keys and values; attend to the cache."""
        ...

    def feed_forward(self, x: T, ffn: "FeedForward") -> T:
        """Each row's experts' outputs, times their routing weights, summed in their order.

        If `ffn.adds_in_place`, the sum begins at `x`, and is the residual stream.
        """
        ...

    def keep_outputs(self, x: T) -> T:
        """Drop the rows whose logits nobody wants."""
        ...
