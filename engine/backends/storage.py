"""How a worker holds a model, and what that takes of each rank's memory."""

from dataclasses import dataclass, replace
from typing import Self

from ...bridge.messages import KvPrecision, Precision
from ...checkpoint.config import ModelConfig
from ...kernels.gpu.layout import Layout
from ...kernels.native import cpu
from ...kvcache.layout import KvFormat
from ..models import build_model
from ..models.ops import Weight
from ..quantization.packed_file import packed_bytes
from ..quantization.recipe import QUANTIZED, Recipe
from ..quantization.sharding import narrowed
from .base import MOST_SCORES, Capacity, max_ffn_rows


@dataclass(frozen=True)
class Storage:
    """How a worker holds one model. Workers agree on the checkpoint, and not on this."""

    kernels: str  # An instruction set, `cuda`, `torch` or `transformers`.
    precision: Precision
    block_tokens: int = cpu.BLOCK
    tensor_ranks: int = 1
    context_ranks: int = 1
    kv_precision: KvPrecision | None = None  # None is `dtype`.

    @property
    def ranks(self) -> int:
        return self.tensor_ranks * self.context_ranks

    @property
    def is_packed(self) -> bool:
        return self.kernels not in ("cuda", "torch", "transformers")

    def arithmetic(self, config: ModelConfig) -> str:
        """Differs wherever the same tokens could give another block of KV."""
        ranks = f" {self.tensor_ranks} {self.context_ranks}" * (self.ranks > 1)
        kv = f" {self.kv_precision} KV" if self.kv_precision else ""
        # Earlier releases rounded a card's weights another way, and their KV may be on disk.
        kernels = self.kernels + " rotated" * (self.kernels == "cuda" and self.is_quantized)
        kernels = "avx2" if kernels == "avx512" else kernels  # They give the same bits.
        precision: str = self.precision
        if self.is_quantized and precision != "int8":  # int8's KV was released without it.
            precision += f" {Recipe(config, precision).digest}"
        return f"{kernels} {precision} {self.block_tokens} {cpu.WEIGHT_FORMAT}{ranks}{kv}"

    @property
    def is_quantized(self) -> bool:
        return self.precision in QUANTIZED

    @property
    def quantized_alternatives(self) -> list[Self]:
        """The same kernels in each precision that they quantise to, from the widest."""
        if self.kernels in ("torch", "transformers"):
            return []
        return [replace(self, precision=precision) for precision in QUANTIZED]

    @property
    def dtype(self) -> str:
        """Of what is not quantised."""
        narrow = "float16" if self.is_packed else "bfloat16"
        return narrow if self.is_quantized else self.precision

    @property
    def float_bytes(self) -> int:
        return 4 if self.dtype == "float32" else 2

    def kv_format(self, config: ModelConfig) -> KvFormat:
        spec = config.kv_spec(0)  # Every layer has these heads. A window saves no memory.
        return KvFormat(self.kv_precision or self.dtype, config.layers, spec.heads, spec.head_size)


@dataclass(frozen=True)
class Footprint:
    """Bytes."""

    weights: int
    workspace: int
    block: int

    def with_blocks(self, blocks: int) -> int:
        return self.weights + self.workspace + blocks * self.block


def footprint(config: ModelConfig, storage: Storage, capacity: Capacity) -> Footprint:
    config = config.per_rank(storage.tensor_ranks)
    kv = storage.kv_format(config)
    weights = config.parameters * storage.float_bytes
    weights = weights or _bytes_of(config, build_model(config).weights(), storage)
    # A generous count of the floats in every buffer that a row passes through.
    attention, ffn = config.heads * config.head_size, config.intermediate_size * config.top_k
    row = 3 * config.hidden_size + 4 * attention + 7 * ffn // 2
    copies = 1 if storage.is_packed else 6 if storage.kernels == "cuda" else 4
    logits = config.vocab_size * copies
    rope_cache = capacity.context * config.head_size
    floats = capacity.rows * row + capacity.outputs * (row + logits) + rope_cache
    if storage.kernels in ("torch", "transformers"):
        floats += 3 * min(MOST_SCORES, config.heads * capacity.rows * capacity.context)
    elif storage.is_quantized and not storage.is_packed:
        # A prompt unpacks one matrix at a time, and has a rotated or reordered copy of its inputs.
        floats += config.hidden_size * config.intermediate_size
        floats += capacity.rows * max(config.hidden_size * config.top_k, attention, ffn) // 2
    block = kv.token_bytes * storage.block_tokens // storage.context_ranks
    return Footprint(weights, 4 * floats + _ffn_workspace(config), block)


def ffn_footprint(config: ModelConfig, storage: Storage, shards: range) -> Footprint:
    config = config.per_rank(storage.tensor_ranks)
    weights = build_model(config).shard_weights(shards)
    return Footprint(_bytes_of(config, weights, storage), _ffn_workspace(config), 0)


def largest_shard(config: ModelConfig, storage: Storage) -> range:
    """The expert shard that takes the most memory. Layers differ in their bits."""
    if not storage.is_quantized:
        return range(1)
    recipe = Recipe(config, storage.precision)
    shards = (range(shard, shard + 1) for shard in range(config.shards))
    return max(shards, key=lambda shard: recipe.bits(recipe.model.shard_weights(shard)))


def _ffn_workspace(config: ModelConfig) -> int:
    return 4 * max_ffn_rows(config) * 4 * (config.hidden_size + config.intermediate_size)


def _bytes_of(config: ModelConfig, weights: list[Weight], storage: Storage) -> int:
    if storage.is_packed:
        return packed_bytes(Recipe(config, storage.precision), weights)
    widths = {w: w.columns_per_rank(storage.tensor_ranks) for w in weights}
    if not storage.is_quantized:
        once = {weight.parts: weight.rows * width for weight, width in widths.items()}
        return sum(once.values()) * storage.float_bytes
    recipe = Recipe(config, storage.precision)
    return sum(_card_bytes(recipe, weight, widths[weight]) for weight in recipe.holders(weights))


def _card_bytes(recipe: Recipe, weight: Weight, width: int) -> int:
    layouts = [
        Layout(narrowed(segment.format, width), segment.weight.rows, width)
        for segment in recipe.segments(weight)
    ]
    return sum(4 * layout.words for layout in layouts) or 2 * weight.rows * width
