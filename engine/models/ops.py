"""The operations that a back end provides, and that every model is written against."""

from dataclasses import dataclass, field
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
    # If set, each head has its own run of the rows, which reads only that head's inputs.
    heads: int = field(default=0, repr=False)
    is_router: bool = field(default=False, repr=False)  # A matrix that is never quantised.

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
class Latent:
    """The config gives its sizes, RoPE and scale."""

    layer: int
    norm: Weight
    key_up: Weight  # Transposed, so that it takes a head's query into the latent's space.
    value_up: Weight


@dataclass(frozen=True)
class DeltaRule:
    """The config gives its heads."""

    layer: int
    conv: (
        Weight  # [channel][tap], for queries, keys and values. The last tap is of the token itself.
    )
    decay: Weight  # For each value head: a row for the logarithm of its rate, and one for its bias.
    norm: Weight  # Within each value head.


@dataclass(frozen=True)
class ExpertRouter:
    """Picks a row's experts. Its weights stay in floats, as rounding would change the picks.

    A group of experts ranks by its best one, or with `is_sigmoid` by the sum of its best two.
    """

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

    def sigmoid_gate(self, x: T, gate: T) -> T:
        """`x * sigmoid(gate)`. A row of `gate` may be one number."""
        ...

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

    def post_norm(
        self, x: T, weight: Weight, add_to: T | None = None, epsilon: float | None = None
    ) -> T:
        """A norm of anything but the residual stream. With no `epsilon`, it has the config's."""
        ...

    def gated(self, gate: T, up: T) -> T:
        """As `glu`, of two rows."""
        ...

    def attend(self, qkv: T, attention: Attention) -> T:
        """Apply the bias, the norms and RoPE; store any keys and values; attend to the cache."""
        ...

    def attend_latent(self, queries: T, latents: T, latent: Latent) -> T:
        """Norm the latents, apply RoPE and store them; attend to the cache without expanding it."""
        ...

    def delta_rule(self, inputs: T, rule: DeltaRule) -> T:
        """The short convolution, the gated delta rule on the cached state, and the gated norm.

        For each token and value head, with q and k of length one:

            S *= exp(-exp(A_log) * softplus(a + dt_bias))
            S += outer(k, sigmoid(b) * (v - k @ S))
            output = norm(q @ S / sqrt(head_size)) * silu(z)
        """
        ...

    def feed_forward(self, x: T, ffn: "FeedForward") -> T:
        """Each row's experts' outputs, times their routing weights, summed in their order.

        If `ffn.adds_in_place`, the sum begins at `x`, and is the residual stream.
        """
        ...

    def keep_outputs(self, x: T) -> T:
        """Drop the rows whose logits nobody wants."""
        ...


def biased(ops: RowOps[T], x: T, bias: Weight | None) -> T:
    return ops.add_bias(x, bias) if bias else x
