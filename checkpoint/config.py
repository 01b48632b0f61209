"""A model's configuration, reduced to what we compute with."""

import json
from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import gcd, inf
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from .caches import KvGroup, KvSpec, LatentSpec, StateSpec
from .pooling.spec import EncoderSpec, Pooling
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
class Glu:
    """`gate * sigmoid(slope * gate + cubic * gate ** 3) * (up + shift)`. The default is SwiGLU."""

    slope: float = 1.0
    cubic: float = 0.0
    limit: float = inf  # First, `gate` is clamped to it from above, and `up` from both sides.
    shift: float = 0.0


@dataclass(frozen=True)
class Variant:
    """What differs among the models of one family, and means nothing to any other."""

    has_qkv_bias: bool = False  # These three are GLM's.
    has_qk_norm: bool = False
    routed_scale: float = 1.0
    keys_are_values: bool = False  # In Gemma 4's layers with no window, before their norms.


class ListedTensor(NamedTuple):
    name: str  # In transformers' modules.
    use: Literal["table", "vector", "matrix"]
    rows: int
    columns: int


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
    family: str = "llama"  # transformers' `model_type`, of the text model.
    rope_scaling: dict[str, Any] = field(default_factory=dict)  # Its `kind`, and its numbers.
    rotary_share: float = 1.0  # Of each head, from its start.
    local_rope_theta: float = 0.0  # If set, layers with a window have this one, and no scaling.
    windows: tuple[int, ...] = ()  # Each layer's sliding window. Zero or none is full attention.
    global_kv: KvSpec | None = None  # Of the layers with no window, if their heads differ.
    shared_kv_layers: int = 0  # So many last layers read the KV of the last one before, like them.
    latent: LatentSpec | None = None  # With it, there is one KV head, of the latent's size.
    state: StateSpec | None = None
    state_layers: tuple[int, ...] = ()  # Those that are a gated delta net, in place of attention.
    nope_layers: tuple[int, ...] = ()  # Those without RoPE.
    embedding_multiplier: float = 1.0  # For Granite, this and `norm_epsilon` are not the file's.
    attention_scale: float | None = None  # Of its scores. None is 1 / sqrt(head_size).
    attention_softcap: float = 0.0
    logits_multiplier: float = 1.0
    logits_softcap: float = 0.0
    glu: Glu = Glu()
    parameters: int = 0  # Counted only for a model that runs through transformers.
    tensors: tuple[ListedTensor, ...] = field(default=(), repr=False)  # Likewise, listed.
    experts: int = 1  # In each layer, each `intermediate_size` wide. A dense layer is one expert.
    top_k: int = 1  # Experts that a token uses.
    expert_groups: int = 1  # The experts are so many equal runs,
    top_groups: int = 1  # and a token picks among those of its best so many.
    norm_topk_prob: bool = True  # Whether the routing weights of a token's experts sum to one.
    shared_sizes: tuple[int, ...] = ()  # In an MoE: the width of each layer's shared expert.
    dense_layers: tuple[int, ...] = ()  # In an MoE: those that have only a shared expert.
    wide_layers: int = 0  # In a dense model, so many last layers have twice `intermediate_size`.
    per_layer_size: int = 0  # Of the embedding that each layer has for a token.
    variant: Variant = Variant()
    encoder: EncoderSpec | None = None
    pooling: Pooling | None = None  # Then it has no head, and a step gives hidden states.
    quantization: Quantization | None = None
    # The rest says which part of the model one process holds.
    stage: range | None = None  # The layers of a pipeline's stage.
    tensor_rank: int = 0
    tensor_ranks: int = 1
    holds_experts: bool = True  # If not, only FFN workers can run them.

    @property
    def is_native(self) -> bool:
        return not self.parameters

    @property
    def is_whole(self) -> bool:
        return self.stage is None and self.tensor_ranks == 1 and self.holds_experts

    @property
    def own_layers(self) -> range:
        return self.stage or range(self.layers)

    @property
    def is_first_stage(self) -> bool:
        return 0 in self.own_layers

    @property
    def is_last_stage(self) -> bool:
        return self.layers - 1 in self.own_layers

    @property
    def stage_edges(self) -> list[int]:
        """Where a stage may begin or end. A layer stays with the one whose KV it reads."""
        sharers = self.kv_places[self.layers - self.shared_kv_layers :]
        sources = (self.kv_groups[group].layers[place] for group, place in sharers)
        return [*range(1 + min(sources, default=self.layers - 1)), self.layers]

    @property
    def short_context(self) -> int:
        """With LongRoPE, a longer sequence has other angles from its first token on. Else zero."""
        is_longrope = self.rope_scaling.get("kind") == "longrope"
        return self.rope_scaling["original_max_position_embeddings"] if is_longrope else 0

    @cached_property
    def expert_layers(self) -> list[int]:
        return [layer for layer in range(self.layers) if layer not in self.dense_layers]

    @property
    def expert_parameters(self) -> int:
        """Of one expert, over all layers."""
        return 3 * self.hidden_size * sum(map(self.expert_size, self.expert_layers))

    def layer_parameters(self, layer: int) -> int:
        """Those of a layer that one token is multiplied by."""
        shared = self.shared_sizes[layer] if self.shared_sizes else 0
        routed = self.top_k * self.expert_size(layer) * (layer not in self.dense_layers)
        ffn = 3 * self.hidden_size * (routed + shared + self.per_layer_size)
        return self._mixer_parameters(layer) + ffn

    def _mixer_parameters(self, layer: int) -> int:
        hidden, heads, spec = self.hidden_size, self.heads, self.kv_spec(layer)
        if isinstance(spec, StateSpec):
            return hidden * (sum(spec.widths.values()) + spec.widths["v"])
        if latent := self.latent:
            queries, rank = heads * latent.query_size, latent.query_rank
            up = heads * latent.rank * (latent.nope_size + latent.value_size)
            down_and_out = hidden * (spec.head_size + heads * latent.value_size)
            return (rank * (hidden + queries) or hidden * queries) + up + down_and_out
        gates = heads * bool(self.state)
        return hidden * spec.head_size * (gates + 2 * (heads + spec.heads * self.stores_kv(layer)))

    @property
    def active_parameters(self) -> int:
        """The parameters that one token is multiplied by."""
        head = self.vocab_size * self.hidden_size * self.is_last_stage
        return head + sum(map(self.layer_parameters, self.own_layers))

    @property
    def ffn_row_bytes(self) -> int:
        """The bytes that cross to an FFN worker, each way, for one token in one layer."""
        return 4 * self.hidden_size * self.top_k

    @property
    def token_kv_numbers(self) -> int:
        """The numbers that one token adds to the KV cache, over all layers."""
        return sum(
            (1 + spec.has_values) * len(group.layers) * spec.heads * spec.head_size
            for group in self.kv_groups
            if isinstance(spec := group.spec, KvSpec)
        )

    @property
    def attention_products(self) -> int:
        """The multiplications for one token to attend to one other, over all layers."""
        return 2 * (self.layers - len(self.state_layers)) * self.heads * self.head_size

    @property
    def shards(self) -> int:
        """How many expert shards there are. They count through `expert_layers` for each expert, so
        a range of shards is some layers of a dense model, and some experts of an MoE."""
        return self.experts * len(self.expert_layers)

    @property
    def own_shards(self) -> range:
        """Those that its back end can run apart from a step."""
        return range(self.shards if self.holds_experts and not (self.stage or self.pooling) else 0)

    @property
    def tensor_sizes(self) -> list[int]:
        """The tensor-parallel sizes that divide the model. Several ranks may share a KV head."""
        heads = gcd(self.heads, self.state.heads if self.state else 0)
        common = gcd(heads, self.hidden_size, self.intermediate_size, *self.shared_sizes)
        sizes = (size for size in range(1, common + 1) if common % size == 0)
        kv_heads = [group.spec.heads for group in self.kv_groups]
        return [size for size in sizes if not any(n % size and size % n for n in kv_heads)]

    def per_rank(self, ranks: int, rank: int = 0) -> "ModelConfig":
        """The narrower model that each tensor-parallel rank runs."""
        kv, state = self.global_kv, self.state
        return replace(
            self,
            tensor_rank=rank,
            tensor_ranks=ranks,
            heads=self.heads // ranks,
            kv_heads=max(1, self.kv_heads // ranks),
            global_kv=kv and replace(kv, heads=max(1, kv.heads // ranks)),
            state=state and replace(state, heads=state.heads // ranks),
            intermediate_size=self.intermediate_size // ranks,
            shared_sizes=tuple(size // ranks for size in self.shared_sizes),
        )

    def expert_size(self, layer: int) -> int:
        return self.intermediate_size * (2 if layer >= self.layers - self.wide_layers else 1)

    def shard(self, layer: int, expert: int) -> int:
        return expert * len(self.expert_layers) + bisect_left(self.expert_layers, layer)

    def layer_and_expert(self, shard: int) -> tuple[int, int]:
        expert, place = divmod(shard, len(self.expert_layers))
        return self.expert_layers[place], expert

    def kv_spec(self, layer: int) -> KvSpec | StateSpec:
        if self.state and layer in self.state_layers:
            return self.state
        window = self.windows[layer] if self.windows else 0
        usual = KvSpec(self.kv_heads, self.head_size, window, has_values=not self.latent)
        return (not window and self.global_kv) or usual

    def rope_size(self, layer: int) -> int:
        """How many numbers of each head RoPE turns."""
        if layer in self.nope_layers or layer in self.state_layers:
            return 0
        if self.latent:
            return self.latent.rope_size
        return int(self.kv_spec(layer).head_size * self.rotary_share)

    def stores_kv(self, layer: int) -> bool:
        return layer < self.layers - self.shared_kv_layers

    @cached_property
    def kv_groups(self) -> list[KvGroup]:
        """Full attention comes first. A stage has every group, and some may have no layers."""
        specs = [self.kv_spec(layer) for layer in range(self.layers) if self.stores_kv(layer)]
        return [
            KvGroup(spec, tuple(n for n in self.own_layers if specs[n : n + 1] == [spec]))
            for spec in sorted(set(specs), key=lambda spec: spec.window)
        ]

    @cached_property
    def kv_places(self) -> list[tuple[int, int]]:
        """For each layer: the group whose KV it reads, and which of that group's layers."""
        numbers = {group.spec: number for number, group in enumerate(self.kv_groups)}
        groups = (numbers[self.kv_spec(layer)] for layer in range(self.layers))
        return [
            (group, bisect_right(self.kv_groups[group].layers, layer) - 1)
            for layer, group in enumerate(groups)
        ]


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
