"""The operations that a back end provides, and that every model is written against."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol, Self, TypeVar

if TYPE_CHECKING:
    from .layers import FeedForward

T = TypeVar("T")


@dataclass(frozen=True)
class Weight:
    """Tensors of the checkpoint that are used as one, stacked along their first axis."""

    use: Literal["table", "vector", "matrix"]
    parts: tuple[tuple[str, int], ...]  # Each tensor's name and rows.
    columns: int
    is_vocabulary: bool = False  # The embedding table, or the head.

    @classmethod
    def matrix(cls, prefix: str, inputs: int, **outputs: int) -> Self:
        """Linear layers with one input, fused: `matrix("mlp", 64, gate_proj=96, up_proj=96)`."""
        parts = tuple((f"{prefix}.{name}.weight", rows) for name, rows in outputs.items())
        return cls("matrix", parts, inputs)

    @classmethod
    def vector(cls, size: int, *names: str) -> Self:
        """A row for each name."""
        return cls("vector", tuple((name, 1) for name in names), size)

    @property
    def rows(self) -> int:
        return sum(rows for _, rows in self.parts)

    def columns_per_rank(self, ranks: int) -> int:
        """The columns that a rank holds. `ModelConfig.per_rank` divides all but a vocabulary's."""
        return self.columns // ranks if self.is_vocabulary else self.columns


@dataclass(frozen=True)
class Attention:
    layer: int
    window: int  # Tokens that a query sees, its own included. Zero is all.
    bias: Weight | None = None  # A row for each head.
    qk_norm: Weight | None = None  # Of a norm within each head: a row for queries, one for keys.
    has_rope: bool = True
    scale: float | None = None  # Of its scores. None is 1 / sqrt(head_size).


class RowOps(Protocol[T]):
    """A `T` holds one row for each token of the step.

    An operation uses up its inputs, so that a back end can reuse their memory. Only `norm` leaves
    its input, the residual stream, for later.
    """

    def norm(self, x: T, weight: Weight) -> T: ...
    def linear(self, x: T, matrix: Weight, add_to: T | None = None) -> T: ...
    def swiglu(self, gate_up: T) -> T: ...


class Ops(RowOps[T], Protocol[T]):
    def embed(self, table: Weight) -> T: ...
    def scale(self, x: T, factor: float) -> T: ...

    def attend(self, qkv: T, attention: Attention) -> T:
        """Apply the bias, the norm and RoPE; store the keys and values; attend to them."""
        ...

    def feed_forward(self, x: T, ffn: "FeedForward") -> T:
        """Add to each row its experts' outputs, each times its routing weight, in their order."""
        ...

    def keep_outputs(self, x: T) -> T:
        """Drop the rows whose logits nobody wants."""
        ...
