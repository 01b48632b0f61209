"""A model's configuration, reduced to what we compute with."""

import json
from dataclasses import dataclass, field, replace
from math import gcd
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from .quantization.format import WeightFormat

if TYPE_CHECKING:
    from .tensors import TensorReader


class CheckpointError(Exception):
    """A model cannot be served. The message is one line that says what to change."""

    def __init__(self, message: str) -> None:
        super().__init__(" ".join(map(str.strip, message.splitlines())))  # It may quote a library.


def refusal(name: str, feature: str) -> CheckpointError:
    return CheckpointError(
        f"{name} has {feature}, which twinpool cannot serve; docs/models.md lists what it can"
    )


class Quantization(Protocol):
    """How a checkpoint's files store its weights, if not as floats in safetensors."""

    @property
    def name(self) -> str:
        """As its users call it, such as Q4_K_M or AWQ."""
        ...

    def format_of(self, tensor: str, columns: int) -> WeightFormat | None:
        """None for a tensor that is read as floats, as those of 8 bits or more are."""
        ...

    def reader(self, files: list[Path]) -> "TensorReader": ...


@dataclass(frozen=True)
class KvSpec:
    """What one layer caches: a key and a value in each head, for each token that it can see."""

    heads: int
    head_size: int
    window: int  # The sliding window in tokens, or zero for full attention.


@dataclass(frozen=True)
class ModelConfig:
    layers: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_size: int
    vocab_size: int
    context: int
    norm_epsilon: float = 0.0
    rope_theta: float = 0.0
    tied_head: bool = False
    end_tokens: frozenset[int] = frozenset()
    family: str = "llama"  # transformers' `model_type`.
    rope_scaling: dict[str, Any] = field(default_factory=dict)  # Its `kind`, and its numbers.
    windows: tuple[int, ...] = ()  # Each layer's sliding window. Zero or none is full attention.
    nope_layers: tuple[int, ...] = ()  # Those without RoPE.
    embedding_multiplier: float = 1.0  # For Granite, this and `norm_epsilon` are not the file's.
    attention_scale: float | None = None  # Of its scores. None is 1 / sqrt(head_size).
    logits_multiplier: float = 1.0
    parameters: int = 0  # Counted only for a model that runs through transformers.
    experts: int = 1  # In each layer, each `intermediate_size` wide. A dense layer is one expert.
    top_k: int = 1  # Experts that a token uses.
    norm_topk_prob: bool = True  # Whether the routing weights of a token's experts sum to one.
    quantization: Quantization | None = None

    @property
    def is_native(self) -> bool:
        return not self.parameters

    @property
    def expert_parameters(self) -> int:
        """Of one expert, over all layers."""
        return self.layers * 3 * self.hidden_size * self.intermediate_size

    @property
    def active_parameters(self) -> int:
        """The parameters that one token is multiplied by."""
        attention = self.layers * 2 * (self.heads + self.kv_heads) * self.head_size
        dense = (attention + self.vocab_size) * self.hidden_size
        return dense + self.top_k * self.expert_parameters

    @property
    def ffn_row_bytes(self) -> int:
        """The bytes that cross to an FFN worker, each way, for one token in one layer."""
        return 4 * self.hidden_size * self.top_k

    @property
    def token_kv_numbers(self) -> int:
        """The numbers that one token adds to the KV cache, over all layers."""
        return sum(2 * kv.heads * kv.head_size for kv in map(self.kv_spec, range(self.layers)))

    @property
    def shards(self) -> int:
        """How many expert shards there are. Expert `e` of layer `l` is shard `e * layers + l`, so
        a range of shards is some layers of a dense model, and some experts of an MoE."""
        return self.experts * self.layers

    @property
    def tensor_sizes(self) -> list[int]:
        """The tensor-parallel sizes that divide the model. Several ranks may share a KV head."""
        common = gcd(self.heads, self.hidden_size, self.intermediate_size)
        sizes = (size for size in range(1, common + 1) if common % size == 0)
        return [size for size in sizes if not (self.kv_heads % size and size % self.kv_heads)]

    def per_rank(self, ranks: int) -> "ModelConfig":
        """The narrower model that each tensor-parallel rank runs."""
        heads, kv_heads = self.heads // ranks, max(1, self.kv_heads // ranks)
        intermediate_size = self.intermediate_size // ranks
        return replace(self, heads=heads, kv_heads=kv_heads, intermediate_size=intermediate_size)

    def shard(self, layer: int, expert: int) -> int:
        return expert * self.layers + layer

    def kv_spec(self, layer: int) -> KvSpec:
        return KvSpec(self.kv_heads, self.head_size, self.windows[layer] if self.windows else 0)


def read_json(path: Path) -> dict[str, Any]:
    """The object in a file, in any encoding that an editor saves JSON in; empty if no file."""
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, RecursionError) as error:
        raise CheckpointError(f"cannot read {path} as JSON ({error}); mend or replace it") from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} does not hold a JSON object; mend or replace it")
    return content


def read_text(path: Path) -> str:
    """A text file as editors save it: UTF-8 or UTF-16, with or without a mark, any line ends."""
    is_utf16 = path.read_bytes()[:2] in (b"\xff\xfe", b"\xfe\xff")
    return path.read_text("utf-16" if is_utf16 else "utf-8-sig")
