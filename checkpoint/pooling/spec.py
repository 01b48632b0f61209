"""What a pooled model adds to a `ModelConfig`."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

PoolingTask = Literal["embed", "rerank"]
Mode = Literal["cls", "mean", "max", "lasttoken"]


@dataclass(frozen=True)
class EncoderSpec:
    """BERT's: learned positions, attention both ways, and a LayerNorm after each sublayer."""

    prefix: str  # That a checkpoint with a head gives its tensors' names.
    positions: int
    first_position: int  # RoBERTa's come after its padding token's id.
    token_types: int


class Dense(NamedTuple):
    """A linear layer on the pooled vector."""

    name: str  # Of its tensors, before `.weight`.
    inputs: int
    outputs: int
    has_bias: bool = True
    has_tanh: bool = False
    file: str | None = None  # If they are not among the model's weights.


@dataclass(frozen=True)
class Pooling:
    """How the last hidden states of an input become one vector. A reranker's has one number."""

    mode: Mode
    layers: tuple[Dense, ...] = ()
    normalizes: bool = False
    lowercases: bool = False
    ends_texts: bool = False  # With the end token, even if tokenizer.json does not.
    prompt: str = ""  # It goes before each text.
